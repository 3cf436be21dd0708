"""Pinned host memory, which an accelerator copies to and from by itself, each direction on a stream of its own."""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import HOST
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.slots import MemorySlot, moved


@attrs.define(eq=False)
class PinnedSlot(MemorySlot):
    """The host neither touches nor frees it while a copy is under way."""

    down: torch.Stream
    written: torch.Event | None = None
    uploaded: torch.Event | None = None
    """This may lie behind a collective, so a thread that serves another rank must not wait for it."""

    def look(self) -> torch.Tensor:
        if (written := self.written) is not None:
            written.synchronize()
        return self.tensor

    def read(self) -> torch.Tensor:
        for event in filter(None, (self.written, self.uploaded)):
            event.synchronize()
        self.written = self.uploaded = None
        return self.tensor

    def start_adding(self, values: torch.Tensor, alpha: float) -> bool:
        """By way of the device, since the host would have to wait for the values."""
        if values.is_cpu:
            return False
        total = torch.empty(len(values), dtype=self.tensor.dtype, device=values.device)
        with self.downloading(values, total):
            total.copy_(self.tensor, non_blocking=True).add_(values, alpha=alpha)
            self.tensor.copy_(total, non_blocking=True)
        return True

    @contextlib.contextmanager
    def downloading(self, *used: torch.Tensor) -> Iterator[None]:
        self.down.wait_stream(torch.accelerator.current_stream(used[0].device))
        with self.down:
            yield
        for tensor in used:
            tensor.record_stream(self.down)
        self.written = self.down.record_event()

    def write(self, values: torch.Tensor) -> None:
        if values is not self.read():
            self.tensor.copy_(values)

    def __del__(self) -> None:
        self.read()


class Staging:
    """The streams and the pinned memory between the host and one device. The CPU has no streams."""

    def __init__(self, device: torch.device) -> None:
        self.pool = Pool(functools.partial(_pinned, device))
        self.up: torch.Stream | None = None
        self._down: torch.Stream | None = None
        if device.type != "cpu":
            up, down = torch.Stream(device), torch.Stream(device)
            if up.stream_id != down.stream_id:  # a backend without streams gives its only one
                self.up, self._down = up, down

    def pin(self, values: torch.Tensor) -> MemorySlot:
        """Put values in host memory that the device can read and write by itself."""
        if self._down is None:
            return MemorySlot(values.to(HOST))
        slot = PinnedSlot(self.pool.empty(len(values), values.dtype, HOST), self._down)
        if values.is_cpu:
            slot.tensor.copy_(values)
            return slot
        with slot.downloading(values):
            slot.tensor.copy_(values, non_blocking=True)
        return slot


def sent(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A few values on the device, with no wait for it. torch keeps their pinned copy for as long as that takes."""
    if values.device == device or not values.is_cpu:
        return moved(values, device)
    return values.pin_memory().to(device, non_blocking=True)


def _pinned(device: torch.device, size: int) -> torch.Tensor:
    """torch's allocator for CUDA rounds up to a power of two, so there pages of our own are registered."""
    if device.type != "cuda" or size < mmap.PAGESIZE:
        return torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=True)
    pages, runtime = mmap.mmap(-1, size), torch.cuda.cudart()
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    portable = 1
    if error := int(runtime.cudaHostRegister(address, size, portable)):
        raise ZcoreError(f"{size} more bytes of host memory cannot be pinned (CUDA error {error}). Offload less.")
    lease = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(lease, _unpin, runtime, address, pages).atexit = False
    return torch.frombuffer(lease, dtype=torch.uint8)


def _unpin(runtime: Any, address: int, pages: mmap.mmap) -> None:
    runtime.cudaHostUnregister(address)
    pages.close()
