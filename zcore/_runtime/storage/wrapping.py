"""Lets plugins put slots of their own around those that hold master weights and optimizer state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import MakeSlot, Slot, SlotInfo
from zcore._runtime.messages import plugin_raised
from zcore._runtime.storage.slots import MemorySlot, size_of_slot

SizeOf = Callable[[str, str, int, torch.dtype, type | None], int]
"""`Wrappers.size_of`."""

_KEYS: dict[str, list[str | None]] = {"masters": [None], "states": [None, "exp_avg", "exp_avg_sq", "momentum_buffer"]}
"""The kinds of slot that may be wrapped, each with the keys that it is likely to have."""


class ExpectedState(NamedTuple):
    """What an optimizer is known to keep for one weight."""

    tensors: int
    """Of the weight's size."""
    optimizer: type | None


NO_STATE = ExpectedState(0, None)


class Wrapper(NamedTuple):
    """A transform or an offload that has a `wrap_slot`."""

    label: str
    wrap_slot: Callable[[SlotInfo, MakeSlot], Slot | None]

    def call(self, name: str, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return method(*args)
        except (torch.OutOfMemoryError, ZcoreError):
            raise  # it comes from the tier, and says what is wrong
        except Exception as error:
            raise plugin_raised(self.label, name, error) from error


class Wrappers:
    """They stack: what the first makes is offered to the second, and so on down to the tier."""

    def __init__(self, wrappers: Sequence[Wrapper] = ()) -> None:
        self._wrappers = wrappers
        self._sizes: dict[SlotInfo, int] = {}

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def wrap(self, info: SlotInfo, in_the_tier: MakeSlot) -> Slot | None:
        """A plugin's slot, which has no values yet. None if no plugin wants this one."""
        return _wrap(self._wrappers, info, in_the_tier) if self._wrappers and info.kind in _KEYS else None

    def size_of(self, kind: str, parameter: str, numel: int, dtype: torch.dtype, optimizer: type | None) -> int:
        """The most that a slot will take, whatever its key."""
        if not self._wrappers or kind not in _KEYS:
            return numel * dtype.itemsize
        info = SlotInfo(kind=kind, parameter=parameter, optimizer=optimizer, numel=numel, dtype=dtype)
        return max(self._size_on_meta(attrs.evolve(info, key=key)) for key in _KEYS[kind])

    def _size_on_meta(self, info: SlotInfo) -> int:
        if info not in self._sizes:
            sizes: list[int] = []

            def on_meta(inner: SlotInfo) -> Slot:
                sizes.append(inner.nbytes)
                return MemorySlot(torch.empty(inner.numel, dtype=inner.dtype, device="meta"))

            slot = self.wrap(info, on_meta)
            self._sizes[info] = info.nbytes if slot is None else size_of_slot(slot, sum(sizes or [info.nbytes]))
        return self._sizes[info]


class _PluginsSlot(Slot):
    """Names the plugin if its slot raises, or gives back something else than it was made for."""

    def __init__(self, slot: Slot, info: SlotInfo, wrapper: Wrapper) -> None:
        self._slot, self._info, self._wrapper = slot, info, wrapper
        if hasattr(slot, "nbytes"):
            self.nbytes = slot.nbytes

    def read(self) -> torch.Tensor:
        values = self._wrapper.call("its slot's read", self._slot.read)
        _require_like(self._info, values.shape, values.dtype, self._wrapper)
        return values

    def write(self, values: torch.Tensor) -> None:
        self._wrapper.call("its slot's write", self._slot.write, values)

    def resolve(self) -> Slot:
        return self._slot.resolve()


def _wrap(wrappers: Sequence[Wrapper], info: SlotInfo, in_the_tier: MakeSlot) -> Slot | None:
    if not wrappers:
        return None
    first, rest = wrappers[0], wrappers[1:]
    made: dict[int, SlotInfo] = {}  # by the id of each slot

    def make(inner: SlotInfo) -> Slot:
        if (slot := _wrap(rest, inner, in_the_tier)) is None:
            slot = in_the_tier(inner)
        else:
            slot.write(torch.zeros(inner.numel, dtype=inner.dtype, device="cpu"))
        made[id(slot)] = inner
        return slot

    slot = first.call("wrap_slot", first.wrap_slot, info, make)
    if slot is None:
        return _wrap(rest, info, in_the_tier)
    if not isinstance(slot, Slot):
        raise ZcoreError(f"The {first.label} returned {slot!r} from wrap_slot(). Return a zcore.Slot, or None.")
    if bare := made.get(id(slot)):
        _require_like(info, (bare.numel,), bare.dtype, first)
    return _PluginsSlot(slot, info, first)


def _require_like(info: SlotInfo, shape: Sequence[int], dtype: torch.dtype, wrapper: Wrapper) -> None:
    if (*shape, dtype) != (info.numel, info.dtype):
        raise ZcoreError(
            f"The {wrapper.label} gives {list(shape)} {dtype} from its slot for the {info.kind} of {info.parameter}, "
            f"which is for [{info.numel}] {info.dtype}. Convert the values in a slot of your own, in read()."
        )
