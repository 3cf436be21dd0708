"""Lets plugins put slots of their own around those that hold master weights and optimizer state."""

from collections.abc import Callable, Sequence

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import MakeSlot, Slot, SlotInfo
from zcore._runtime.storage.slots import MemorySlot, size_of_slot

Wrapper = Callable[[SlotInfo, MakeSlot], Slot | None]
"""The `wrap_slot` of a transform or of the offload."""

SizeOf = Callable[[str, str, int, torch.dtype], int]
"""`Wrappers.size_of`."""

_WRAPPED = ("masters", "states")


class Wrappers:
    """They stack: what the first makes is offered to the second, and so on down to the tier."""

    def __init__(self, wrappers: Sequence[Wrapper] = ()) -> None:
        self._wrappers = wrappers
        self._sizes: dict[SlotInfo, int] = {}

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def wrap(self, info: SlotInfo, in_the_tier: MakeSlot) -> Slot | None:
        """A plugin's slot, which has no values yet. None if no plugin wants this one."""
        return _wrap(self._wrappers, info, in_the_tier) if self._wrappers and info.kind in _WRAPPED else None

    def size_of(self, kind: str, parameter: str, numel: int, dtype: torch.dtype) -> int:
        """The bytes that a slot will take. The plugins are asked for one, on the meta device."""
        if not self._wrappers:
            return numel * dtype.itemsize
        info = SlotInfo(kind=kind, parameter=parameter, numel=numel, dtype=dtype)
        if info not in self._sizes:
            sizes: list[int] = []

            def on_meta(inner: SlotInfo) -> Slot:
                sizes.append(inner.nbytes)
                return MemorySlot(torch.empty(inner.numel, dtype=inner.dtype, device="meta"))

            slot = self.wrap(info, on_meta)
            self._sizes[info] = info.nbytes if slot is None else size_of_slot(slot, sum(sizes or [info.nbytes]))
        return self._sizes[info]


def optimizer_sizes(size_of: SizeOf, parameter: str, numel: int, dtype: torch.dtype) -> tuple[int, int]:
    """Of a shard's master, and of each tensor of its state."""
    return size_of("masters", parameter, numel, dtype), size_of("states", parameter, numel, dtype)


def _wrap(wrappers: Sequence[Wrapper], info: SlotInfo, in_the_tier: MakeSlot) -> Slot | None:
    if not wrappers:
        return None

    def make(inner: SlotInfo) -> Slot:
        slot = _wrap(wrappers[1:], inner, in_the_tier)
        if slot is None:
            return in_the_tier(inner)
        slot.write(torch.zeros(inner.numel, dtype=inner.dtype, device="cpu"))
        return slot

    slot = wrappers[0](info, make)
    if not isinstance(slot, Slot | None):
        raise ZcoreError(f"A plugin's wrap_slot returned {slot!r}. It must return a zcore.Slot, or None.")
    return _wrap(wrappers[1:], info, in_the_tier) if slot is None else slot
