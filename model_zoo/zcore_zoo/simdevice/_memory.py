"""The device's capacity and counters. Sizes are exact bytes."""

from typing import NamedTuple

import torch

from zcore import ZcoreError
from zcore_zoo.simdevice._install import is_installed


class Counts(NamedTuple):
    """What costs time on a real device, summed over the process's threads and devices."""

    operators: int
    """Kernels, including copies that convert or reorder."""
    blocking_copies: int
    """Copies between host and device that the host waits for."""
    waits: int
    """The host's other waits: `synchronize()`, `item()`, and operators whose shape depends on values."""
    collectives: int

    def since(self, earlier: "Counts") -> "Counts":
        return Counts(*(now - then for now, then in zip(self, earlier, strict=True)))


def set_capacity(nbytes: int | None) -> None:
    """Make allocations beyond `nbytes` on one device raise `torch.OutOfMemoryError`. `None` lifts the limit."""
    if nbytes is not None and not (isinstance(nbytes, int) and 0 <= nbytes < 2**63):
        raise ZcoreError(f"the capacity is a whole number of bytes or None, not {nbytes!r}.")
    _require_device()
    torch.ops.sim.set_capacity(nbytes)


def set_link_rate(bytes_per_second: int | None) -> None:
    """Slow copies between host and device down to this rate. With `None` they run at the speed of memory."""
    if bytes_per_second is not None and not (isinstance(bytes_per_second, int) and 0 < bytes_per_second < 2**63):
        raise ZcoreError(f"the link's rate is a positive whole number of bytes or None, not {bytes_per_second!r}.")
    _require_device()
    torch.ops.sim.set_link_rate(bytes_per_second)


def set_overheads(*, segment: int = 1, communicator: int = 0) -> None:
    """Have the allocator reserve whole segments for each tensor, and each new communicator take memory outside it."""
    if not (isinstance(segment, int) and isinstance(communicator, int) and segment > 0 and communicator >= 0):
        raise ZcoreError(f"segment={segment!r} must be 1 byte or more, and communicator={communicator!r} 0 or more.")
    _require_device()
    torch.ops.sim.set_overheads(segment, communicator)


def occupy(nbytes: int) -> None:
    """Take memory of the current device outside the allocator, as a library does. A negative size gives it back."""
    _require_device()
    torch.ops.sim.occupy(nbytes)


def used() -> int:
    """The bytes that live tensors hold on the current device."""
    _require_device()
    return torch.accelerator.memory_allocated()


def peak() -> int:
    """The highest `used()` since `install()` or `reset_peak()`."""
    _require_device()
    return torch.accelerator.max_memory_allocated()


def reset_peak() -> None:
    """Start `peak()` again from `used()`."""
    _require_device()
    torch.accelerator.reset_peak_memory_stats()


def moved() -> int:
    """The bytes that have been copied between the host and the device, in both directions, since `install()`."""
    _require_device()
    return torch.ops.sim.moved()


def counts() -> Counts:
    """Since `install()`."""
    _require_device()
    return Counts(*torch.ops.sim.counts())


def _require_device() -> None:
    if not is_installed():
        raise ZcoreError("the simulated device is not installed in this process. Call simdevice.install() first.")
