"""Reuses host buffers, because a fresh one costs more in page faults than the copy into it."""

import ctypes
import weakref
from collections import defaultdict, deque
from collections.abc import Callable

import torch

from zcore._kernel.limits import LIMITS

_SMALL = 1 << 17  # bytes below which malloc reuses memory itself


def _pageable(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu")


class Pool:
    """A block returns when the last view of it dies. Accelerators have such an allocator of their own."""

    def __init__(self, allocate: Callable[[int], torch.Tensor] = _pageable) -> None:
        self._allocate = allocate
        self._returned: deque[torch.Tensor] = deque()  # any thread may append
        self._idle: defaultdict[int, list[torch.Tensor]] = defaultdict(list)
        self._lent_bytes = self._idle_bytes = self._peak = self._largest = 0

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = numel * dtype.itemsize
        if device.type != "cpu" or size < (_SMALL if self._allocate is _pageable else 1):
            return torch.empty(numel, dtype=dtype, device=device)
        block = self._take(size)
        lease = (ctypes.c_ubyte * size).from_address(block.data_ptr())
        weakref.finalize(lease, self._returned.append, block).atexit = False
        return torch.frombuffer(lease, dtype=dtype)

    def has_idle(self, size: int) -> bool:
        """Whether a block of that size would take no more memory."""
        self._collect()
        return bool(self._idle.get(size))

    def empty_out(self) -> None:
        """Free the idle blocks."""
        self._collect()
        self._idle.clear()
        self._idle_bytes, self._peak = 0, self._lent_bytes

    def close(self) -> None:
        self._returned.clear()
        self._returned = deque(maxlen=0)
        self._idle.clear()

    def _collect(self) -> None:
        while self._returned:
            block = self._returned.popleft()
            self._idle[len(block)].append(block)
            self._lent_bytes -= len(block)
            self._idle_bytes += len(block)

    def _take(self, size: int) -> torch.Tensor:
        self._collect()
        self._lent_bytes += size
        self._peak, self._largest = max(self._peak, self._lent_bytes), max(self._largest, size)
        if self._idle[size]:
            self._idle_bytes -= size
            return self._idle[size].pop()
        # Idle blocks may raise the peak by a few of the largest at most, whatever mix of sizes a model has.
        most = self._peak + LIMITS.idle_buffers * self._largest
        for blocks in self._idle.values():
            while blocks and self._lent_bytes + self._idle_bytes > most:
                self._idle_bytes -= len(blocks.pop())
        return self._allocate(size)
