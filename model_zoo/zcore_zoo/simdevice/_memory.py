"""The device's capacity and counters, in exact bytes."""

import torch

from zcore import ZcoreError
from zcore_zoo.simdevice._install import is_installed


def set_capacity(nbytes: int | None) -> None:
    """Make allocations beyond `nbytes` in all raise `torch.OutOfMemoryError`. `None` lifts the limit."""
    if nbytes is not None and not (isinstance(nbytes, int) and 0 <= nbytes < 2**63):
        raise ZcoreError(f"the capacity is a whole number of bytes or None, not {nbytes!r}.")
    _require_device()
    torch.ops.sim.set_capacity(nbytes)


def used() -> int:
    """The bytes that live tensors hold."""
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


def _require_device() -> None:
    if not is_installed():
        raise ZcoreError("the simulated device is not installed in this process. Call simdevice.install() first.")
