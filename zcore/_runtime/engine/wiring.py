"""Builds an engine's objects from the lowest layer up, and gives each the ones that it uses.

Note: lifetimes
The handle and every paged tensor hold the backing, and through it all that is built here. The threads that serve other
ranks hold only `Peers`, the catalog, the publication and the served path, none of which leads back to a model. So once
the user has dropped the handle and the models, the rest is collected, and those four serve on until no rank needs them.
"""

import functools
import weakref
from collections.abc import Callable, MutableMapping

import torch

from zcore._kernel.axes import Axis
from zcore._kernel.placement import Stage
from zcore._kernel.settings import DTYPES, Settings
from zcore._kernel.sharding import fresh
from zcore._runtime.control.gate import Gate
from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.subgroups import SubgroupMeetings
from zcore._runtime.divided.install import install_divided_tensors
from zcore._runtime.engine.arrangement import Arrangement, lay_out
from zcore._runtime.engine.background_saves import BackgroundSaves
from zcore._runtime.engine.checkpoints import Checkpoints
from zcore._runtime.engine.handle import Engine
from zcore._runtime.engine.plugins import Plugins
from zcore._runtime.engine.recipe import Recipe, RecipeKeeper
from zcore._runtime.engine.teardown import Closer, Dropper, Releaser, leave_unasked
from zcore._runtime.engine.training_state import EngineState, OwnState, WeightLoader
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.background import Background
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.gathers import Gathers
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.norms import Norms
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.private import PrivateWeights
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.reduction import Reduction
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.schedule import Transport
from zcore._runtime.exchange.served import ServedPath
from zcore._runtime.exchange.sweeps import Sweeps
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import Warnings
from zcore._runtime.model.graph_hooks import GraphHooks
from zcore._runtime.model.late_precision import LatePrecision
from zcore._runtime.model.looping import LoopingMethods
from zcore._runtime.model.models import PreparedModel, PreparedModels
from zcore._runtime.model.prepare import Preparer
from zcore._runtime.model.sharder import Sharder
from zcore._runtime.model.state_dict import StateDicts
from zcore._runtime.optimizer.agreement import Overflow, StepAgreement
from zcore._runtime.optimizer.binding import Binding
from zcore._runtime.optimizer.elementwise import ElementwiseUpdater
from zcore._runtime.optimizer.joint import JointUpdate
from zcore._runtime.optimizer.kinds import Update
from zcore._runtime.optimizer.members import Members
from zcore._runtime.optimizer.optimizers import Optimizers
from zcore._runtime.optimizer.owners import Owners
from zcore._runtime.optimizer.per_tensor import PerTensorUpdater
from zcore._runtime.optimizer.updater import Updater
from zcore._runtime.optimizer.whole import WholeUpdater
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.pinned import Staging
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.snapshot import Snapshot
from zcore._runtime.storage.streams import TrainingStream
from zcore._runtime.storage.tiers import Tiers
from zcore._runtime.storage.units import Inventory
from zcore._runtime.tables import from_table
from zcore._runtime.tensor.install import install_paged_tensors
from zcore._runtime.training.activations import Activations
from zcore._runtime.training.assignments import Assignments
from zcore._runtime.training.backing import EngineBacking
from zcore._runtime.training.batches import SharedBatches
from zcore._runtime.training.clipping import Clipper
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.handed_out import HandedOut
from zcore._runtime.training.initializer import Initializer
from zcore._runtime.training.loss_scale import LossScale, Scaling
from zcore._runtime.training.memory import EngineMemory
from zcore._runtime.training.pager import Pager, ReadChecks
from zcore._runtime.training.periods import Periods
from zcore._runtime.training.placer import Placer
from zcore._runtime.training.rebalancer import Rebalancer
from zcore._runtime.training.recovery import Recovery
from zcore._runtime.training.rescaling import Rescaler
from zcore._runtime.training.responder import Responder
from zcore._runtime.training.stash import EngineStash
from zcore._runtime.training.teams import EngineTeam
from zcore._runtime.training.world import EngineWorld
from zcore._runtime.training.writer import Writer
from zcore._torch.patches import keep_interrupts


def build_engine(
    settings: Settings,
    plugins: Plugins,
    peers: Peers,
    groups: ProcessGroups,
    capacities: Capacities,
    settings_as_text: MutableMapping[str, str],
    states_precision: bool,
) -> Engine:
    install_paged_tensors()
    keep_interrupts()
    device, health, sharding, stage = peers.device, peers.health, plugins.sharding, Stage(settings.stage)
    gate, warnings = Gate(), Warnings()
    loss_scale = LossScale(settings.scales_loss, from_table(Scaling, "loss_scale", settings.loss_scale))
    axes = plugins.topology.named_axes(peers.cluster.hosts)
    grid = lay_out(axes, plugins.device_mesh, groups.job_ranks)
    data_rank, data_size = grid.share_of(peers.rank)
    recipe = RecipeKeeper(from_table(Recipe, "recipe", settings.recipe), data_size)
    observers, wrappers = peers.observers, plugins.wrappers()

    # Storage
    inventory, catalog, pool, staging = Inventory(), Catalog(peers), Pool(), Staging(device)
    meshes = Meshes(peers.rank, peers.size, groups, sharding)
    tiers = Tiers(capacities, staging, wrappers, observers)
    stores = StoreFactory(tiers, catalog, meshes)
    snapshot = Snapshot(capacities, device, observers)

    # Exchange
    publication = Publication(peers.rank, device, peers.timeout)
    served = ServedPath(peers, catalog, publication)
    residency = Residency(gate, inventory)
    gathers = Gathers(device, sharding, staging, pool, observers)
    editor = ShardEditor(residency, gathers, sharding, snapshot)
    travel_dtype, divisor = DTYPES[settings.reduce_dtype], lambda: peers.size * loss_scale.value
    anticipation = Anticipation(device)
    reduction = Reduction(
        inventory, stores, residency, served, anticipation, sharding, pool, device, travel_dtype, divisor, observers
    )
    transferring = functools.partial(health.joint_work, transient=True)
    transport = Transport(
        start_gather=gathers.start,
        start_reduce=reduction.start_reduce,
        deliver=reduction.deliver,
        joint_work=transferring,
        finish_reduces=reduction.finish,
        read_ahead=gathers.read_ahead,
        hurry_reduces=reduction.hurry,
        deliver_held=reduction.deliver_held,
    )
    history = History(inventory, stage)
    passes = Passes(gate, peers, inventory, residency, history, transport, stage)
    private = PrivateWeights(residency)
    background = Background(device, health, publication, observers)
    sync = Sync(peers, passes, residency, publication, private, background, anticipation)
    sweeps = Sweeps(gate, peers, sync, inventory, passes, residency, gathers)
    norms = Norms(peers, catalog, meshes, sweeps)

    # Training: reading and writing
    handed_out = HandedOut()
    gradients = Gradients(gate, peers, sync, passes, reduction, loss_scale)
    rescaler = Rescaler(sync, gradients, loss_scale)
    checks = ReadChecks(peers, groups, inventory, passes, residency, publication, gradients, handed_out)
    pager = Pager(gate, checks, passes, residency, sweeps, served, pool, is_lossy=bool(sharding.tolerance))
    writer = Writer(gate, sync, pager, editor, residency, stores, meshes, gradients, history, private)
    assignments = Assignments(gate, sync, writer, editor, stores, meshes, gradients, anticipation, inventory)
    initializer = Initializer(gate, health, sync, writer, stores)
    clipper = Clipper(gate, sync, gradients, checks, editor, norms, device)
    backing = EngineBacking(health, passes, pager, writer, assignments, gradients, clipper, initializer, warnings)

    # Training: placement
    by_model: dict[torch.nn.Module, PreparedModel] = {}
    rebalancer = Rebalancer(
        gate, inventory, tiers, residency, editor, reduction, anticipation,
        history, passes, pool, snapshot, stage, observers,
    )  # fmt: skip
    memory = EngineMemory(gate, capacities, tiers, inventory, residency, rebalancer, by_model)
    stash = EngineStash(capacities, staging, weakref.proxy(memory), observers)
    activations = Activations(plugins.activations, stash, shares_batches=bool(grid.shared))
    placer = Placer(
        sync, inventory, history, capacities, memory, rebalancer,
        plugins.placement, activations, plugins.offload, stage, plugins.sharding, wrappers, observers,
    )  # fmt: skip
    periods = Periods(gate, health, inventory, residency, pager, placer)
    watched = placer.watcher is not None

    # Training: the axes, and the ranks that share a batch
    meetings, asked = SubgroupMeetings(peers), {axis.name: axis for axis in axes}
    teams = {
        name: EngineTeam(asked.get(name, Axis(name)), grid, peers, groups, passes, meetings) for name in grid.sizes
    }
    sharing = grid.group_of(peers.rank, grid.shared)
    batches = SharedBatches(sharing, [teams[name] for name in grid.shared], peers, sync, meetings)
    if grid.shared:
        install_divided_tensors()

    # Models
    state_dicts = StateDicts(gate, capacities, handed_out)
    graph_hooks = GraphHooks(passes, gradients, pool, plugins.transforms, placer.counts_memory)
    precision = LatePrecision(settings, states_precision, rescaler, by_model, settings_as_text)
    looping = LoopingMethods(pager, placer, plugins.transforms)
    models = PreparedModels(
        gate, passes, history, pager, periods, teams, batches, activations, graph_hooks, state_dicts,
        precision, looping, warnings, by_model,
    )  # fmt: skip
    sharder = Sharder(inventory, meshes, tiers, stores, editor, gradients, sharding, stage, backing)
    preparer = Preparer(
        sync, passes, placer, sharder, writer, plugins.topology, grid, plugins.transforms, precision, models
    )

    # Optimizers
    overflow = Overflow(sync, loss_scale, gradients)
    agreement = StepAgreement(sync, passes, history, residency, editor, stores, gradients, handed_out, placer, overflow)
    joint = JointUpdate(gate, sync, agreement, publication, editor, observers, may_fail_alone=bool(tiers.added))

    def elementwise(members: Members) -> Updater:
        return ElementwiseUpdater(
            members, joint, plugins.offload, inventory, tiers, stores, meshes,
            residency, history, background, anticipation, observers,
        )  # fmt: skip

    def per_tensor(members: Members) -> Updater:
        owners = Owners(members.name, served, plugins.checkpoints.codec(members.optimizer))
        return PerTensorUpdater(members, joint, owners, tiers, observers, always_parks=watched or bool(wrappers))

    def whole(members: Members) -> Updater:
        return WholeUpdater(members, gate, sync, agreement, passes, stores, meshes, gradients, observers)

    def binding(members: Members, updater: Updater, check_saving: Callable[[], None]) -> Binding:
        return Binding(members, updater, gate, sync, publication, handed_out, state_dicts, observers, check_saving)

    updaters = {Update.ELEMENTWISE: elementwise, Update.PER_TENSOR: per_tensor, Update.WHOLE: whole}
    optimizers = Optimizers(
        inventory, updaters, binding, recipe.check_optimizer, plugins.checkpoints, warnings, peers.rank
    )

    # Checkpoints, and giving memory back
    loader = WeightLoader(editor, residency, stores, handed_out)
    placement, shared_axes = type(plugins.placement).__name__, {name: grid.sizes[name] for name in grid.shared}
    own_state = OwnState(inventory, history, rescaler, stage, peers.size, placement, shared_axes)
    saves = BackgroundSaves(gate, peers, snapshot)
    state = EngineState(
        gate, sync, publication, backing, models, optimizers, loader, own_state, saves, device, peers.timeout
    )
    checkpoints = Checkpoints(gate, plugins.checkpoints, state, publication, handed_out, peers.tasks, saves, batches)
    dropper = Dropper(residency, handed_out, optimizers)
    releaser = Releaser(sync, peers.tasks, inventory, history, gradients, rebalancer, placer, sharding, models, dropper)
    closer = Closer(peers, placer.interceptor, activations, inventory, dropper)

    # What the lowest layer calls back, and holds only weakly
    stream = TrainingStream(inventory, device)
    responder = Responder(
        peers, groups, catalog, publication, sync, passes, sweeps, norms, reduction, gradients, stream
    )
    recovery = Recovery(peers, catalog, residency, passes, gathers, reduction, checks)
    backing.keep_alive(responder, recovery, optimizers, models)
    peers.participant = weakref.ref(responder)
    gate.after_an_interrupt(recovery.after)
    peers.on_close += [pool.close, staging.pool.close, catalog.close, served.close, observers.close]
    peers.on_close += [anticipation.close, background.finish]
    if groups.queue_collectives():
        health.on_stop.insert(0, publication.finish_published)
    weakref.finalize(responder, leave_unasked, peers, publication, placer.interceptor, activations).atexit = False

    plugins.topology.setup(EngineWorld(peers, groups, passes, meetings, teams, fresh if watched else pool.empty))
    arrangement = Arrangement(grid, sync, groups, device, data_rank, data_size)
    observers.start(plugins.observers, settings_as_text, weakref.proxy(memory))
    return Engine(
        gate, peers, sync, private, plugins, arrangement, backing, rescaler, initializer, pager, clipper,
        precision, recipe, preparer, optimizers, checkpoints, releaser, closer,
    )  # fmt: skip
