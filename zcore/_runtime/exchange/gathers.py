"""Starts the all-gather of a unit's weights, from wherever their shards lie."""

from collections.abc import Callable, Sequence

import attrs
import torch

from zcore._kernel.sharded import ShardedTensor, in_transit
from zcore._kernel.sharding import ShardingStrategy, Wait
from zcore._runtime.control.observers import Observers
from zcore._runtime.storage.pinned import PinnedSlot, Staging
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Unit, UnitStore

Gathered = Callable[[], list[torch.Tensor]]
"""Finishes a gather, and gives the whole tensors, flat."""


@attrs.define(eq=False)
class Gathers:
    """Brings shards to the device, and hands them to the sharding strategy."""

    _device: torch.device
    _sharding: ShardingStrategy
    _staging: Staging
    _pool: Pool
    _observers: Observers
    _held: dict[object, list[torch.Tensor]] = attrs.field(factory=dict, init=False)
    """The buffers of each gather that uses the upload stream. An interrupt must not free them with its frames."""

    def start(self, stores: Sequence[UnitStore]) -> Gathered:
        """Gather stores of one unit. Collective."""
        return self.start_for(stores[0].unit, stores)

    def start_for(self, unit: Unit, stores: Sequence[Store]) -> Gathered:
        """Likewise, where some may be its masters."""
        observers, name, others = self._observers, unit.name, len(stores[0].mesh.row) - 1
        if unit.is_updated_late:
            self._await_update(unit)
        with observers.during("gather", name):
            observers.moved("gather", others * sum(store.shard.nbytes for store in stores), name)
            tensors, wait = self._start(unit, stores)

        def finish() -> list[torch.Tensor]:
            with observers.during("gather", name):
                wait()
            return [tensor.payload for tensor in tensors]

        return finish

    def read_ahead(self, unit: Unit) -> None:
        """Its gather is the next to start."""
        if unit.placement.prefetch:
            _start_reading(unit, unit.stores)

    def _await_update(self, unit: Unit) -> None:
        """No meeting has come since the other ranks' shards changed, so the strategy is told of that."""
        unit.is_updated_late = False
        for store in unit.stores:
            store.shard.open()
        self._sharding.written(unit.mesh.part.group)

    def _start(self, unit: Unit, stores: Sequence[Store]) -> tuple[list[ShardedTensor], Wait]:
        up, group, empty = self._staging.up, stores[0].mesh.group, unit.allocator(self._pool)
        _start_reading(unit, stores)
        pinned = {store: slot for store in stores if type(slot := store.shard.slot) is PinnedSlot}
        shards = {store: self._on_the_device(unit, store) for store in stores if store not in pinned}
        if up is None or not pinned:
            tensors = [in_transit(shard, store.numel, is_sharded=True) for store, shard in shards.items()]
            return tensors, self._sharding.start_gather(tensors, group, empty)

        # The collective must follow the copies without the computation doing so, so it starts on their stream.
        # Memory belongs to the computation's stream, and is held until that has waited for theirs.
        computing, key = torch.accelerator.current_stream(self._device), object()
        held = self._held[key] = []

        def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
            torch.accelerator.set_stream(computing)
            try:
                held.append(empty(numel, dtype, device))
            finally:
                torch.accelerator.set_stream(up)
            return held[-1]

        shards |= {store: empty(len(slot.tensor), store.dtype, self._device) for store, slot in pinned.items()}
        held += shards.values()
        up.wait_stream(computing)
        name = unit.name
        self._observers.moved("to device", sum(slot.tensor.nbytes for slot in pinned.values()), name)
        with self._observers.during("transfer", name), up:
            for store, slot in pinned.items():
                if slot.written is not None:
                    up.wait_event(slot.written)
                shards[store].copy_(slot.tensor, non_blocking=True)
            copied = up.record_event()
            for slot in pinned.values():
                slot.uploaded = copied
        with up:
            tensors = [in_transit(shards[store], store.numel, is_sharded=True) for store in stores]
            arrived = self._sharding.start_gather(tensors, group, allocate)
        started = up.record_event()

        def wait() -> None:
            torch.accelerator.current_stream(self._device).wait_event(started)
            try:
                arrived()
            except torch.OutOfMemoryError:  # which a pass survives, if it has no use for this gather
                self._held.pop(key, []).clear()
                raise
            self._held.pop(key, []).clear()

        return tensors, wait

    def recover(self) -> None:
        """After an interrupt, once the device is idle."""
        self._held.clear()

    def _on_the_device(self, unit: Unit, store: Store) -> torch.Tensor:
        shard = store.shard.values()
        if shard.device == self._device:
            return shard
        with self._observers.during("transfer", unit.name):
            self._observers.copied(shard.device, self._device, shard.nbytes, store.name)
            return shard.to(self._device)


def _start_reading(unit: Unit, stores: Sequence[Store]) -> None:
    """A disk is asked for all of them at once, so that it does not idle between one and the next."""
    if unit.tiers["weights"] not in ("device", "host"):
        for store in stores:
            store.shard.read_ahead()
