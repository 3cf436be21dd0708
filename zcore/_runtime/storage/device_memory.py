"""How much of an accelerator's memory a rank may use, and the limit on its allocator."""

import functools
import sys
from typing import NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.settings import Share, in_bytes

_LARGEST_MARGIN = 1 << 30  # bytes
_MARGIN_SHARE = 16  # and at most one part in this many of the device


class _Reading(NamedTuple):
    """A device's bytes at one moment."""

    total: int
    free: int
    reserved: int
    """By this process's allocator."""

    @property
    def outside(self) -> int:
        """What contexts, kernels, communicators and other processes have taken."""
        return self.total - self.free - self.reserved


class _Limits:
    """The limits on one device's allocator, which is the whole process's. That of the newest engine holds."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._by_engine: dict[object, float] = {}
        self._users = 1.0

    def users(self) -> float:
        """The fraction that the user has set, as opposed to an engine."""
        if not self._by_engine and hasattr(self._module, "get_per_process_memory_fraction"):
            self._users = self._module.get_per_process_memory_fraction(self._device)
        return self._users

    def set(self, engine: object, fraction: float) -> None:
        self.users()
        self._by_engine[engine] = fraction
        self._apply()

    def lift(self, engine: object) -> None:
        if self._by_engine.pop(engine, None) is not None:
            self._apply()

    def _apply(self) -> None:
        self._module.set_per_process_memory_fraction([self._users, *self._by_engine.values()][-1], self._device)


_limits_of = functools.cache(_Limits)


class DeviceMemory:
    """The capacity is the stated budget, or else this rank's share of what is free."""

    def __init__(self, device: torch.device, stated: int | Share | None, ranks_here: int) -> None:
        self._device, self._ranks_here = device, ranks_here
        module, self._limits = torch.get_device_module(device), _limits_of(device)
        self.enforced = all(hasattr(module, name) for name in ("set_per_process_memory_fraction", "mem_get_info"))
        """Whether the allocator can be made to refuse what is beyond the capacity."""
        self._keeps_margin = False
        self._reading = self._read()
        if self._reading is None and isinstance(stated, Share):
            raise ZcoreError(
                f"device_memory cannot be a percentage: {device} does not say how much it has. Give a size."
            )
        self.stated = in_bytes(stated, self._reading.total // ranks_here if self._reading else 0)
        self._set_capacity()

    def keep_margin(self) -> None:
        """Leave room for what libraries will take outside the allocator. A stated budget is the user's own margin."""
        self._keeps_margin = True
        self._set_capacity()

    def measure_again(self) -> None:
        """Libraries take their memory at first use. On a shared device, that cannot be told from tensors."""
        if self._ranks_here == 1 and self.stated is None:
            self._reading = self._read()
            self._set_capacity()

    def close(self) -> None:
        self._limits.lift(self)

    def _set_capacity(self) -> None:
        reading = self._reading
        if reading is None:
            self.capacity = sys.maxsize if self.stated is None else self.stated
            return
        self.capacity = self._share(reading) if self.stated is None else self.stated
        if self.enforced and (self.stated is not None or self._keeps_margin):
            self._limits.set(self, min(self.capacity / reading.total, 1.0))

    def _share(self, reading: _Reading) -> int:
        # What is outside the allocator already is the best sign of how much more there may be.
        margin = min(reading.outside, _LARGEST_MARGIN, reading.total // _MARGIN_SHARE) if self._keeps_margin else 0
        share = reading.reserved + (reading.free - margin) // self._ranks_here
        return max(min(share, int(self._limits.users() * reading.total)), 0)

    def _read(self) -> _Reading | None:
        try:
            free, total = torch.accelerator.get_memory_info(self._device)
            return _Reading(total, free, torch.accelerator.memory_reserved(self._device))
        except (RuntimeError, NotImplementedError):  # not every backend says
            return None
