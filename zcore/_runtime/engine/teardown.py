"""Gives memory back: one model's at `engine.release`, and all of it at `engine.close`."""

import math
from collections.abc import Collection

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sharding import ShardingStrategy
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.tasks import JointTasks
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import CLOSED, RELEASED
from zcore._runtime.model.calls import units_of
from zcore._runtime.model.models import PreparedModels
from zcore._runtime.optimizer.optimizers import Optimizers
from zcore._runtime.storage.host_memory import trim_heap
from zcore._runtime.storage.slots import MemorySlot
from zcore._runtime.storage.units import Inventory, Unit, Weight
from zcore._runtime.training.activations import Activations
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.handed_out import HandedOut
from zcore._runtime.training.interceptor import Interceptor
from zcore._runtime.training.placer import Placer
from zcore._runtime.training.rebalancer import Rebalancer


@attrs.define(eq=False)
class Releaser:
    """Takes one model out of an engine that goes on."""

    _sync: Sync
    _tasks: JointTasks
    _inventory: Inventory
    _history: History
    _gradients: Gradients
    _rebalancer: Rebalancer
    _placer: Placer
    _sharding: ShardingStrategy
    _models: PreparedModels
    _drop: "Dropper"

    def release(self, model: torch.nn.Module) -> None:
        self._tasks.wait()  # a save may be reading the shards
        with self._sync.all_or_none("release"):
            if not isinstance(model, torch.nn.Module) or model not in self._models:
                raise ZcoreError("release() takes a model that this engine has prepared, and has not released yet.")
        self._gradients.settle()
        shared = {unit for other in self._models.by_model if other is not model for unit in units_of(other)}
        unused = set(units_of(model)) - shared
        facts = {"the model": self._models.by_model[model].name}
        with self._sync.change("release", facts, "Release the same on every rank."):
            self._models.forget(model)
            self._drop.all_but_shards({weight for unit in unused for weight in unit.weights}, RELEASED)
            for unit in [unit for unit in self._inventory.units if unit in unused]:
                self._free_shards(unit)
            self._inventory.remove(unused)
            self._history.forget()
            self._rebalancer.free_idle_buffers()
        trim_heap()
        self._placer.place()  # the other models may use the room

    def _free_shards(self, unit: Unit) -> None:
        slots = [store.shard.slot for store in unit.stores]
        self._sharding.free([slot.tensor for slot in slots if isinstance(slot, MemorySlot)], unit.mesh.part.group)
        for shard in [shard for shards in unit.shards.values() for shard in shards]:
            shard.release()


@attrs.define(eq=False)
class Dropper:
    """Lets go of what hangs on weights."""

    _residency: Residency
    _handed_out: HandedOut
    _optimizers: Optimizers

    def all_but_shards(self, weights: Collection[Weight], why: str) -> None:
        """Their whole values, gradients and optimizer state."""
        self._residency.clear()
        self._handed_out.copies.clear()
        self._optimizers.forget(weights, why)
        for weight in weights:
            weight.drop_memory()


@attrs.define(eq=False)
class Closer:
    """Ends an engine. The shards go when `Peers` has left, since other ranks may read them until then."""

    _peers: Peers
    _interceptor: Interceptor
    _activations: Activations
    _inventory: Inventory
    _drop: Dropper

    def close(self) -> None:
        self._interceptor.close()
        self._activations.close()
        self._peers.start_leaving()
        self._peers.finish_leaving()
        self._peers.stop.close()
        self._drop.all_but_shards(set(self._inventory.weights), CLOSED)

    def raise_failures(self) -> None:
        """Those of plugins and of a save, that have not been raised yet."""
        self._peers.tasks.raise_failure()
        self._peers.observers.raise_failure()
        if self._peers.close_errors:
            raise self._peers.close_errors.pop(0)


def leave_unasked(peers: Peers, publication: Publication, interceptor: Interceptor, activations: Activations) -> None:
    """For an engine that has been dropped, with all of its models."""
    interceptor.close()
    activations.close()
    publication.publish(math.inf)
    peers.start_leaving()
