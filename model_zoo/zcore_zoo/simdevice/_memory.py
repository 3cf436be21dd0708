"""The device's capacity and counters, in exact bytes."""

from typing import Any

import torch

from zcore import ZcoreError

_UNLIMITED = 2**63 - 1


def set_capacity(nbytes: int | None) -> None:
    """Make allocations beyond `nbytes` in all raise `torch.OutOfMemoryError`. `None` lifts the limit."""
    if nbytes is not None and not (isinstance(nbytes, int) and 0 <= nbytes <= _UNLIMITED):
        raise ZcoreError(f"the capacity is a whole number of bytes or None, not {nbytes!r}.")
    _native().set_capacity(_UNLIMITED if nbytes is None else nbytes)


def used() -> int:
    """The bytes that live tensors hold."""
    return _native().used()


def peak() -> int:
    """The highest `used()` since `install()` or `reset_peak()`."""
    return _native().peak()


def reset_peak() -> None:
    """Start `peak()` again from `used()`."""
    _native().reset_peak()


def _native() -> Any:
    if not hasattr(torch, "sim"):
        raise ZcoreError("the simulated device is not installed in this process. Call simdevice.install() first.")
    return torch.ops.sim
