"""How many bytes a device holds: by its allocator's figures, or by counting live tensors."""

import functools
import weakref
from typing import Any, Protocol

import torch

from zcore_gemini import _torch_private as private


class Meter(Protocol):
    """Counts the bytes in use in one tier, and their peak."""

    def used(self) -> int: ...

    def peak(self) -> int: ...

    def reset_peak(self) -> None: ...


def meter_for(device: torch.device) -> Meter:
    """The allocator's, unless the backend keeps no figures."""
    if device.type != "cpu":
        try:
            torch.accelerator.reset_peak_memory_stats(device)
            return AllocatorMeter(device)
        except RuntimeError:
            pass
    return LiveBytes(device)


class AllocatorMeter:
    """What the allocator has reserved and cannot give back, since that is what it holds against its limit.

    This is more than the tensors take. Sizes are rounded up, a block that another stream has used is held back, and a
    segment cannot be returned while any part of it is in use. Segments that are wholly free do not count.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def used(self) -> int:
        return self._held("current")

    def peak(self) -> int:
        return self._held("peak")

    def _held(self, moment: str) -> int:
        stats = private.allocator_stats(self._device)

        def figure(kind: str, moment: str) -> int:
            return stats[kind]["all"][moment] if kind in stats else 0

        in_use = max(figure("allocated_bytes", moment), figure("active_bytes", moment))
        # The stranded parts of segments have a peak of their own, but it comes when few tensors are alive.
        stranded = figure("inactive_split_bytes", "current")
        return min(in_use + stranded, max(figure("reserved_bytes", moment), in_use))

    def reset_peak(self) -> None:
        torch.accelerator.reset_peak_memory_stats(self._device)


class LiveBytes:
    """The exact bytes of the storages that it has been shown, for as long as each lives."""

    def __init__(self, device: torch.device) -> None:
        self._type = device.type
        self._used = self._peak = 0
        self._storages: dict[int, tuple[weakref.ref[Any], int, int]] = {}  # with the size and address of each
        self._addresses: set[int] = set()

    def used(self) -> int:
        return self._used

    def peak(self) -> int:
        return self._peak

    def reset_peak(self) -> None:
        self._peak = self._used

    def note_result(self, op: Any, result: Any) -> None:
        """Count what an operator has allocated. A view of an older tensor is no new memory."""
        if isinstance(result, torch.Tensor):
            # What torch.from_numpy wraps was there already, and may be a mapped file.
            borrowed = op is torch.ops.aten.lift_fresh.default and not result.untyped_storage().resizable()
            self.note(result, only_if_known=borrowed or returns_an_operand(op))
        elif isinstance(result, list | tuple):
            for each in result:
                self.note_result(op, each)

    def note(self, tensor: torch.Tensor, only_if_known: bool = False) -> None:
        if tensor.device.type != self._type or tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        key, size = id(storage), storage.nbytes()
        known = self._storages.get(key)
        if only_if_known if known is None else known[1] == size:
            return
        try:
            address = key if storage.device.type == "meta" else storage.data_ptr()
        except RuntimeError:  # a wrapper with no memory of its own
            return
        self._forget(key)
        if address and address not in self._addresses:  # a pool lends one block through storages of its own
            self._storages[key] = weakref.ref(storage, lambda _: self._forget(key)), size, address
            self._addresses.add(address)
            self._used += size
            self._peak = max(self._peak, self._used)

    def _forget(self, key: int) -> None:
        _, size, address = self._storages.pop(key, (None, 0, 0))
        self._addresses.discard(address)
        self._used -= size


@functools.cache
def returns_an_operand(op: Any) -> bool:
    schema = private.schema_of(op)
    aliases = schema is not None and any(result.alias_info is not None for result in schema.returns)
    return aliases and op is not torch.ops.aten.lift_fresh.default
