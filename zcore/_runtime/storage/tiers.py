"""Puts shards in the tiers where their units belong, and moves them from one to another."""

import weakref
from collections.abc import Collection, Iterator

import attrs
import torch

from zcore._kernel.observer import Events
from zcore._kernel.tiers import Slot, SlotInfo, Tier
from zcore._runtime.control.observers import Observers
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.pinned import Staging
from zcore._runtime.storage.slots import MemorySlot, ShardSlot, size_of_slot
from zcore._runtime.storage.units import Unit
from zcore._runtime.storage.wrapping import Wrappers

_ROLE_OF = {"weights": "weights", "gradients": "gradients", "masters": "optimizer", "states": "optimizer"}


class Tiers:
    """Where a shard lies concerns only its own rank, so nothing here is collective."""

    def __init__(self, capacities: Capacities, staging: Staging, wrappers: Wrappers, observers: Observers) -> None:
        self._capacities, self._staging, self._tiers = capacities, staging, capacities.tiers
        self._wrappers, self._observers = wrappers, observers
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

    def put(self, unit: Unit, info: SlotInfo, values: torch.Tensor | None, factor: float = 1.0) -> ShardSlot:
        """With no values, it holds zeros. Making room for a shard may evict the very role that it is for."""
        role = _ROLE_OF[info.kind]
        shard, tier = ShardSlot(None, factor, info=info), unit.tiers[role]
        try:
            self._fill(shard, info, tier, values)
        except torch.OutOfMemoryError:
            if unit.tiers[role] == tier:
                raise
            return self.put(unit, info, values, factor)
        unit.shards[role].add(shard)
        if unit.tiers[role] != tier:
            self._move_shard(shard, unit.tiers[role])
        return shard

    def put_early(self, name: str, values: torch.Tensor, is_borrowed: bool) -> ShardSlot:
        """For a shard with no placement yet: where it is, unless the host is half full and there is an added tier.

        Borrowed values are copied only if they stay in memory, since a large tensor may not fit twice.
        """
        half = self._capacities.by_tier["host"] // 2
        if self.added and values.is_cpu and not self._capacities.has_room(values.nbytes + half):
            return ShardSlot(self._tiers[next(iter(self.added))].new_slot(describe("weights", name, values), values))
        return ShardSlot(MemorySlot(values.clone() if is_borrowed else values))

    def move(self, unit: Unit, role: str, tier: str) -> None:
        unit.tiers[role] = tier
        with self._observers.during("transfer", unit.name):
            for shard in list(unit.shards[role]):
                self._move_shard(shard, unit.tiers[role])  # which making room for the last one may have changed

    def free_idle_buffers(self) -> None:
        self._staging.pool.empty_out()

    def _move_shard(self, shard: ShardSlot, tier: str) -> None:
        if shard.slot is not None and self._tiers[shard.tier] is not self._tiers[tier]:
            assert shard.info is not None
            self._fill(shard, shard.info, tier, None, moves=True)

    def _fill(
        self, shard: ShardSlot, info: SlotInfo, tier: str, values: torch.Tensor | None, moves: bool = False
    ) -> None:
        """The new slot is complete before it takes an old one's place, so a failure or another thread sees no half.

        A shard that `moves` keeps the values that it has.
        """
        inner: list[tuple[Slot, int]] = []

        def in_the_tier(part: SlotInfo) -> Slot:
            made = self._slot(tier, part, None, moves)
            inner.append((made, size_of_slot(made, part.nbytes)))
            return made

        slot = self._wrappers.wrap(info, in_the_tier)
        is_compact = moves and slot is not None and _takes_compact(slot.resolve(), shard.resolve())
        if moves:
            values = shard.resolve().read_compact() if is_compact else shard.read()
        if slot is None:
            slot = self._slot(tier, info, values, moves)
        elif is_compact and values is not None:
            slot.resolve().write_compact(values)
        else:
            slot.write(torch.zeros(info.numel, dtype=info.dtype, device="cpu") if values is None else values)
        if values is not None:
            size = values.nbytes if moves else info.nbytes
            self._observers.copied(values.device, self._tiers[tier].device, size, info.parameter)
        shard.nbytes = size_of_slot(slot, sum(size for _, size in inner) if inner else info.nbytes)
        shard.wrapped = [weakref.ref(made) for made, _ in inner if isinstance(made, MemorySlot) and made is not slot]
        shard.replace(slot, tier)

    def _slot(self, tier: str, info: SlotInfo, values: torch.Tensor | None, wait: bool) -> Slot:
        if tier in self.added:
            with self._observers.during("disk", info.parameter):
                own = self._tiers[tier].new_slot(info, values)
            slot = _ObservedSlot(own, size_of_slot(own, info.nbytes), tier, info.parameter, self._observers)
            self._observers.moved(f"to {tier}", 0 if values is None else slot.nbytes, info.parameter)
            return slot
        # The optimizer's shards are updated where they lie, so they need not be pinned.
        if tier != "host" or values is None or _ROLE_OF[info.kind] == "optimizer":
            return self._tiers[tier].new_slot(info, values)
        pinned = self._staging.pin(values)
        if wait:
            pinned.read()
        return pinned


def _takes_compact(new: Slot, old: Slot) -> bool:
    """Decoding and encoding take several times a shard's room, just when that is short."""
    can_write = type(new).write_compact is not Slot.write_compact
    return can_write and old.compact_form is not None and new.compact_form == old.compact_form


def describe(
    kind: str, parameter: str, values: torch.Tensor, key: str | None = None, optimizer: type | None = None
) -> SlotInfo:
    return SlotInfo(
        kind=kind, parameter=parameter, key=key, optimizer=optimizer, numel=values.numel(), dtype=values.dtype
    )


@attrs.define(eq=False)
class _ObservedSlot(Slot):
    """A slot of an added tier, whose reads and writes the observers are told of."""

    _slot: Slot
    nbytes: int
    _tier: str
    _name: str
    _events: Events

    def read(self) -> torch.Tensor:
        self._events.moved(f"from {self._tier}", self.nbytes, self._name)
        with self._events.during("disk", self._name):
            return self._slot.read()

    def write(self, values: torch.Tensor) -> None:
        self._events.moved(f"to {self._tier}", self.nbytes, self._name)
        with self._events.during("disk", self._name):
            self._slot.write(values)

    def read_pieces(self) -> Iterator[torch.Tensor]:
        return self._slot.read_pieces()

    def read_ahead(self) -> None:
        self._slot.read_ahead()

    def resolve(self) -> Slot:
        return self._slot.resolve()


class StateTier(Tier):
    """The tier of a parameter's optimizer state, as an offload is given it. What is put there can still be moved."""

    def __init__(self, tiers: Tiers, unit: Unit, parameter: str, optimizer: type) -> None:
        self._tiers, self._unit, self._parameter, self._optimizer = tiers, unit, parameter, optimizer
        placed = tiers[unit.placement.optimizer]
        self.device, self.capacity = placed.device, placed.capacity

    def new_slot(self, info: SlotInfo, values: torch.Tensor | None) -> Slot:
        return self._tiers.put(self._unit, attrs.evolve(info, optimizer=self._optimizer), values)

    def put(self, values: torch.Tensor) -> Slot:
        return self.new_slot(describe("states", self._parameter, values), values)

    def zeros(self, numel: int, dtype: torch.dtype) -> Slot:
        return self.new_slot(SlotInfo(kind="states", parameter=self._parameter, numel=numel, dtype=dtype), None)
