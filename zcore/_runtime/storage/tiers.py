"""Puts shards in the tiers where their units belong, and moves them from one to another."""

from collections.abc import Callable, Collection

import torch

from zcore._kernel.tiers import Slot, Tier
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.pinned import Staging
from zcore._runtime.storage.slots import MemorySlot, ShardSlot
from zcore._runtime.storage.units import Unit


class Tiers:
    """Where a shard lies concerns only its own rank, so nothing here is collective."""

    def __init__(self, capacities: Capacities, staging: Staging) -> None:
        self._capacities, self._staging, self._tiers = capacities, staging, capacities.tiers
        self.device = self._tiers["device"].device

    def __getitem__(self, name: str) -> Tier:
        return self._tiers[name]

    def __contains__(self, name: str) -> bool:
        return name in self._tiers

    @property
    def added(self) -> Collection[str]:
        """The names of the offload strategy's own tiers, such as a disk."""
        return self._capacities.added.keys()

    def depth(self, name: str) -> int:
        """How far a tier is from the device."""
        return list(self._tiers.values()).index(self._tiers[name])

    def put(self, unit: Unit, role: str, values: torch.Tensor, factor: float = 1.0) -> ShardSlot:
        shard = self._add(unit, role, lambda tier: self._slot(tier, role, values), values.numel(), values.dtype)
        shard.factor = factor
        return shard

    def zeros(self, unit: Unit, role: str, numel: int, dtype: torch.dtype) -> ShardSlot:
        return self._add(unit, role, lambda tier: self._tiers[tier].zeros(numel, dtype), numel, dtype)

    def put_early(self, values: torch.Tensor) -> ShardSlot:
        """For a shard with no placement yet: where it is, unless the host is half full and there is an added tier."""
        half = self._capacities.by_tier["host"] // 2
        if self.added and values.is_cpu and not self._capacities.has_room(values.nbytes + half):
            return ShardSlot(self._tiers[next(iter(self.added))].put(values))
        return ShardSlot(MemorySlot(values))

    def move(self, unit: Unit, role: str, tier: str) -> None:
        unit.tiers[role] = tier
        for shard in list(unit.shards[role]):
            self._move_shard(shard, role, unit.tiers[role])  # which making room for the last one may have changed

    def free_idle_buffers(self) -> None:
        self._staging.pool.empty_out()

    def _add(self, unit: Unit, role: str, make: Callable[[str], Slot], numel: int, dtype: torch.dtype) -> ShardSlot:
        """Making room for a shard may evict the very role that it is for."""
        tier = unit.tiers[role]
        try:
            shard = ShardSlot(make(tier), tier=tier, nbytes=numel * dtype.itemsize, dtype=dtype)
        except torch.OutOfMemoryError:
            if unit.tiers[role] == tier:
                raise
            return self._add(unit, role, make, numel, dtype)
        unit.shards[role].add(shard)
        if unit.tiers[role] != tier:
            self._move_shard(shard, role, unit.tiers[role])
        return shard

    def _move_shard(self, shard: ShardSlot, role: str, tier: str) -> None:
        """The copy is complete before it takes the old slot's place, so a failure or another thread sees no half."""
        if shard.slot is not None and self._tiers[shard.tier] is not self._tiers[tier]:
            slot = self._slot(tier, role, shard.read(), wait=True)
            shard.slot, shard.tier = slot, tier

    def _slot(self, tier: str, role: str, values: torch.Tensor, wait: bool = False) -> Slot:
        if tier != "host" or role == "optimizer":  # that is updated where it lies, so it need not be pinned
            return self._tiers[tier].put(values)
        slot = self._staging.pin(values)
        if wait:
            slot.read()
        return slot


class StateTier(Tier):
    """The tier of a unit's optimizer state, as an offload is given it. What is put there can still be moved."""

    def __init__(self, tiers: Tiers, unit: Unit) -> None:
        self._tiers, self._unit = tiers, unit
        self.device, self.capacity = tiers[unit.placement.optimizer].device, tiers[unit.placement.optimizer].capacity

    def put(self, values: torch.Tensor) -> Slot:
        return self._tiers.put(self._unit, "optimizer", values)

    def zeros(self, numel: int, dtype: torch.dtype) -> Slot:
        return self._tiers.zeros(self._unit, "optimizer", numel, dtype)
