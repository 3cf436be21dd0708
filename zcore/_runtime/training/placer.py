"""Asks the placement strategy where things go, and has all ranks adopt one answer."""

import weakref
from collections.abc import Mapping, Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import OffloadStrategy
from zcore._kernel.placement import Budget, PlacementStrategy, Stage, UnitInfo, UnitPlacement, Watcher
from zcore._kernel.sharding import ShardingStrategy
from zcore._runtime.control.observers import Observers
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.units import ROLES, Inventory, Unit
from zcore._runtime.storage.wrapping import NO_STATE, ExpectedState, SizeOf, Wrappers
from zcore._runtime.training.activations import Activations
from zcore._runtime.training.fit import require_fit, spare_room
from zcore._runtime.training.interceptor import Interceptor
from zcore._runtime.training.memory import EngineMemory
from zcore._runtime.training.rebalancer import Rebalancer
from zcore._torch.autograd import in_backward


class Placer:
    """It is asked at each prepare, and before a step if the strategy has a watcher."""

    def __init__(
        self,
        sync: Sync,
        inventory: Inventory,
        history: History,
        capacities: Capacities,
        memory: EngineMemory,
        rebalancer: Rebalancer,
        strategy: PlacementStrategy,
        activations: Activations,
        offload: OffloadStrategy,
        stage: Stage,
        sharding: ShardingStrategy,
        wrappers: Wrappers,
        observers: Observers,
    ) -> None:
        self._sync, self._inventory, self._capacities, self._memory = sync, inventory, capacities, memory
        self._rebalancer, self._strategy, self._offload, self._stage = rebalancer, strategy, offload, stage
        self.size_of, self._history, self._observers = wrappers.size_of, history, observers
        self._transfers_copy = sharding.copies_when_alone or sync.size > 1
        # The strategy is kept until the engine has closed, so it must not be what keeps a dropped engine alive.
        self.watcher = activations.setup(weakref.proxy(memory), strategy.watch(weakref.proxy(memory)))
        self.activations = activations
        self.interceptor = Interceptor(self.watcher)
        self.counts_memory = self.watcher is not None or capacities.are_stated
        """Whether there is a budget, or a placement that watches."""
        self.spare = 0
        """The bytes of the device that the last placement left over, on the rank that has least."""

    def place(self, new: Sequence[UnitInfo] = (), incoming: int = 0) -> list[UnitPlacement]:
        """Move the engine's units to where they now belong, and return the places of the new ones. Collective.

        `incoming` is the bytes on the host that sharding the new ones will free.
        """
        existing = self._inventory.units
        self._memory.incoming = incoming
        try:
            placements = self._decide([*(unit.info for unit in existing), *new])
            if existing:
                with self._sync.change("placement"):
                    self._rebalancer.adopt(placements[: len(existing)])
        finally:
            self._memory.incoming = 0
        self.interceptor.update()
        return placements[len(existing) :]

    def expect(self, states: Mapping[torch.Tensor, ExpectedState]) -> None:
        """Count the state of an optimizer that comes after its model. A load may fill it before any step."""
        for unit in self._inventory.units if self.watcher is not None else ():
            late = [each for each in unit.weights if states.get(each.parameter, NO_STATE).tensors > each.states.tensors]
            for weight in late:
                weight.states = states[weight.parameter]
            if late:
                unit.info = _measured(unit, self.size_of)

    def before_step(self, subject: str) -> None:
        """Place again, if any rank's watcher wants that or the units' sizes have changed."""
        if self.watcher is None or in_backward():
            return
        changed = False
        with self._sync.all_or_none(subject):
            for unit in self._inventory.units:
                before, unit.info = unit.info, _measured(unit, self.size_of)
                changed |= before != unit.info
            changed |= self.watcher.before_step()
        if self._sync.agree(subject, value=changed or None):
            self.place()

    def _decide(self, units: Sequence[UnitInfo]) -> list[UnitPlacement]:
        """Rank 0's answer, for the least room and the largest units that any rank has."""
        sync = self._sync
        self._rebalancer.free_idle_buffers()
        self._capacities.measure_the_device()
        mine = self._budget(self._capacities.by_tier, self.watcher.reserved() if self.watcher else {})
        reports = sync.agree("placement", value={t: [size, mine.room(t)] for t, size in mine.capacities.items()})
        capacities = {tier: min(report[tier][0] for report in reports) for tier in mine.capacities}
        reserved = {tier: size - min(report[tier][1] for report in reports) for tier, size in capacities.items()}
        # An optimizer that works tensor by tensor keeps each one's state on one rank.
        states = zip(*sync.agree("placement", value=[unit.states for unit in units]), strict=True)
        largest = [attrs.evolve(unit, states=max(sizes)) for unit, sizes in zip(units, states, strict=True)]
        least = self._budget(capacities, reserved)
        with sync.all_or_none("placement"):
            placements = self._ask(largest, least)
        proposal = [attrs.asdict(placement) for placement in placements] if sync.rank == 0 else None
        placements = [UnitPlacement(**fields) for fields in sync.agree("placement", value=proposal)[0]]
        with sync.all_or_none("placement"):
            require_fit(units, placements, mine, self._capacities)
            if isinstance(self.watcher, Watcher):  # one that was written for 0.1 need not inherit from it
                self.watcher.note_placements(largest, placements, least)
        self.spare = spare_room(largest, placements, least)
        self._observers.tell("placed", units, placements, mine)
        return placements

    def _budget(self, capacities: Mapping[str, int], reserved: Mapping[str, int]) -> Budget:
        return Budget(
            stage=self._stage,
            capacities=capacities,
            reserved=reserved,
            device_is_host=self._capacities.device_is_host,
            state_tier=self._offload.state_tier,
            micro_batches=self._history.micro_batches,
            transfers_copy=self._transfers_copy,
        )

    def _ask(self, units: Sequence[UnitInfo], budget: Budget) -> list[UnitPlacement]:
        strategy = self._strategy
        placements, culprit = strategy.place(units, budget), f"The placement {type(strategy).__name__}"
        if len(placements) != len(units):
            raise ZcoreError(f"{culprit} placed {len(placements)} units, but there are {len(units)}.")
        for placement in placements:
            for tier in {getattr(placement, role) for role in ROLES} - budget.capacities.keys():
                raise ZcoreError(
                    f'{culprit} chose the tier "{tier}", but the tiers are {", ".join(budget.capacities)}.'
                )
        fixed = budget.state_tiers(units)
        return [attrs.evolve(each, optimizer=fixed.get(index, each.optimizer)) for index, each in enumerate(placements)]


def _measured(unit: Unit, size_of: SizeOf) -> UnitInfo:
    """Weights may have been frozen or thawed, and an optimizer may keep more than was thought."""
    gradients = masters = states = 0
    for weight in unit.weights:
        shard = weight.name, weight.data.shard_numel, weight.exact_dtype
        master, state = size_of("masters", *shard, None), size_of("states", *shard, weight.states.optimizer)
        trained = weight.parameter.requires_grad
        gradients += size_of("gradients", *shard, None) * trained
        masters += master * (weight.data.master is not None or (trained and weight.data.dtype != weight.exact_dtype))
        states += state * trained * weight.states.tensors
    kept = sum(shard.nbytes for shard in unit.shards["optimizer"]) - masters
    return attrs.evolve(unit.info, gradients=gradients, masters=masters, states=max(states, kept))
