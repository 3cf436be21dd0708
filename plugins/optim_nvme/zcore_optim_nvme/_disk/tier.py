"""The disk as one of an engine's tiers."""

import os
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import torch

from zcore import Slot, Tier
from zcore_optim_nvme._disk.file import ALIGNMENT, ScratchFile, aligned
from zcore_optim_nvme._disk.memory import aligned_memory
from zcore_optim_nvme._disk.queue import BLOCK, Queue


class Shape(NamedTuple):
    """That of a slot or of a flat tensor."""

    numel: int
    dtype: torch.dtype


def shape_of(source: "DiskSlot | torch.Tensor") -> Shape:
    return Shape(source.numel if isinstance(source, DiskSlot) else len(source), source.dtype)


class DiskTier(Tier):
    """Keeps shards in one scratch file."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.file = ScratchFile(folder)
        self.queue = Queue(self.file)
        self.capacity = self.file.free_space()
        self.supply = self.file.disk_name()
        self.close = weakref.finalize(self, self.queue.close)
        self.close.atexit = False
        self._reserved = 0
        self._spares: weakref.WeakSet[DiskSlot] = weakref.WeakSet()

    def reserve(self, size: int, tensors: int) -> None:
        self._reserved = size + tensors * ALIGNMENT * bool(size)
        self.reserve_spares([])

    def reserve_spares(self, shapes: Iterable[Shape]) -> None:
        """Make room for these too, beyond what the engine has reserved. Or make none, and raise a ZcoreError."""
        sizes = [slot.size for slot in self._spares] + [numel * dtype.itemsize for numel, dtype in shapes]
        self.file.reserve(self._reserved + sum(map(aligned, sizes)))

    def spare(self, shape: Shape) -> "DiskSlot":
        """A slot that the engine does not know of."""
        self._spares.add(slot := DiskSlot(self, *shape))
        return slot

    def zeros(self, numel: int, dtype: torch.dtype) -> "DiskSlot":
        return DiskSlot(self, numel, dtype)

    def put(self, values: torch.Tensor) -> "DiskSlot":
        slot = DiskSlot(self, len(values), values.dtype)
        slot.write(values)
        return slot


class _Reading(NamedTuple):
    """All of a slot, on its way from the disk."""

    values: torch.Tensor
    blocks: list[Future[None]]


class _Room:
    """A run of the file, which is given back when this is dropped."""

    def __init__(self, file: ScratchFile, size: int) -> None:
        self.offset = file.allocate(size) if size else 0
        self.writes: list[Future[None]] = []
        if size:
            weakref.finalize(self, _release, file, self.offset, size, self.writes).atexit = False


class DiskSlot(Slot):
    """A write returns once its last block is queued. Whatever uses the slot next waits for it."""

    def __init__(self, tier: DiskTier, numel: int, dtype: torch.dtype) -> None:
        self.numel, self.dtype = numel, dtype
        self.blank = True  # all zeros, which need neither writing nor reading
        self._tier, self._queue = tier, tier.queue
        self._ahead: dict[None, _Reading] = {}  # at most one, which any thread can take in a single operation
        self.size = numel * dtype.itemsize
        self._room = _Room(tier.file, self.size)

    def read(self) -> torch.Tensor:
        self.settle()
        if self.blank or not self.size:
            return torch.zeros(self.numel, dtype=self.dtype, device="cpu")
        reading = self._ahead.pop(None, None) or self._start_reading()
        for done in reading.blocks:
            done.result()
        return reading.values

    def read_pieces(self) -> Iterator[torch.Tensor]:
        self.settle()
        for start, stop in self._blocks():
            if self.blank:
                yield torch.zeros(stop - start, dtype=self.dtype, device="cpu")
            else:
                memory = aligned_memory(size := (stop - start) * self.dtype.itemsize)
                self.start_read(memory, start, stop).result()
                yield memory[:size].view(self.dtype)

    def read_ahead(self) -> None:
        if self.size and not (self.blank or self._ahead) and all(done.done() for done in self._room.writes):
            self._ahead[None] = self._start_reading()

    def write(self, values: torch.Tensor) -> None:
        self.settle()
        for start, stop in self._blocks():
            buffer = self._queue.take_buffer()
            buffer.view(self.dtype)[: stop - start].copy_(values.detach()[start:stop])
            self.start_write(buffer, start, stop)

    def exchange(self, other: "DiskSlot") -> None:
        """Swap values with a slot of the same size, by swapping their places in the file."""
        self._ahead.clear()
        other._ahead.clear()
        self._room, other._room = other._room, self._room
        self.blank, other.blank = other.blank, self.blank

    def start_read(self, into: torch.Tensor, start: int, stop: int) -> Future[None]:
        return self._queue.read(into, *self._span(start, stop))

    def start_write(self, buffer: torch.Tensor, start: int, stop: int) -> None:
        """Pieces are written in order, and every one of them."""
        self._ahead.clear()
        self._room.writes.append(self._queue.write(buffer, *self._span(start, stop)))
        self.blank &= stop < self.numel

    def settle(self) -> None:
        for done in list(self._room.writes):
            done.result()
        self._room.writes.clear()
        self._tier.file.check()

    def _start_reading(self) -> _Reading:
        memory = aligned_memory(self.size)
        blocks = [self.start_read(memory[start * self.dtype.itemsize :], start, stop) for start, stop in self._blocks()]
        return _Reading(memory[: self.size].view(self.dtype), blocks)

    def _span(self, start: int, stop: int) -> tuple[int, int]:
        return self._room.offset + start * self.dtype.itemsize, (stop - start) * self.dtype.itemsize

    def _blocks(self) -> Iterator[tuple[int, int]]:
        length = BLOCK // self.dtype.itemsize
        return ((start, min(start + length, self.numel)) for start in range(0, self.numel, length))


def _release(file: ScratchFile, offset: int, size: int, writes: list[Future[None]]) -> None:
    """Room is reused only after the writes to it. This may run in any thread, so it must not wait."""
    if writes:
        writes.pop().add_done_callback(lambda _: _release(file, offset, size, writes))
    else:
        file.release(offset, size)
