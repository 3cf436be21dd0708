"""Updates tensors piece by piece: the next pieces are being read, and the last written, while one is updated."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, wait

import attrs
import torch

from zcore_optim_nvme._disk.queue import BLOCK, Queue
from zcore_optim_nvme._disk.tier import DiskSlot

Tensors = dict[str, torch.Tensor]
_KEPT_FOR_WRITES = 6  # buffers
_AHEAD = 32  # pieces


@attrs.define(eq=False, kw_only=True)
class Job:
    """Flat tensors of one length, on disk or in memory."""

    numel: int
    sources: dict[str, DiskSlot | torch.Tensor]
    update: Callable[[Tensors, bool], Tensors]
    """Takes a piece of each, and whether they are the last. Returns the new values of those that it changed."""
    overwritten: Collection[str] = ()
    """Those that it does not read."""
    create: Callable[[str, torch.dtype], DiskSlot | torch.Tensor] | None = None
    """Makes a place for a result under a new name."""
    finish: Callable[[], None] = lambda: None


@attrs.define(eq=False)
class _Piece:
    """A run of one job's elements, on its way from the disk and back."""

    job: Job
    start: int
    stop: int
    slots: dict[str, DiskSlot]
    memory: Tensors
    buffers: Tensors = attrs.Factory(dict)
    reads: list[Future[None]] = attrs.Factory(list)


def run(queue: Queue, jobs: Iterable[Job]) -> None:
    """Everything has reached the disk when this returns. Jobs are taken from the iterable only as they are needed."""
    ahead: deque[_Piece] = deque()
    try:
        for piece in (piece for job in jobs for piece in _pieces(job)):
            while ahead and (
                queue.spare_buffers() < len(piece.slots) + _KEPT_FOR_WRITES or not ahead[0].slots or len(ahead) > _AHEAD
            ):
                _update(queue, ahead.popleft())
            ahead.append(piece)
            _start(queue, piece)
        while ahead:
            _update(queue, ahead.popleft())
    finally:
        for piece in ahead:
            wait(piece.reads)
            for buffer in piece.buffers.values():
                queue.give_back(buffer)
    queue.flush()


def _pieces(job: Job) -> Iterator[_Piece]:
    slots = {name: source for name, source in job.sources.items() if isinstance(source, DiskSlot)}
    memory = {name: source for name, source in job.sources.items() if isinstance(source, torch.Tensor)}
    for slot in slots.values():
        slot.settle()
    length = BLOCK // max(4, *(source.dtype.itemsize for source in job.sources.values()))
    for start in range(0, job.numel or 1, length):
        stop = min(start + length, job.numel)
        yield _Piece(job, start, stop, slots, {name: tensor[start:stop] for name, tensor in memory.items()})


def _start(queue: Queue, piece: _Piece) -> None:
    for name, slot in piece.slots.items():
        buffer = piece.buffers[name] = queue.take_buffer((piece.stop - piece.start) * slot.dtype.itemsize)
        if slot.blank:
            _view(buffer, slot, piece).zero_()
        elif name not in piece.job.overwritten:
            piece.reads.append(slot.start_read(buffer, piece.start, piece.stop))


def _update(queue: Queue, piece: _Piece) -> None:
    job, buffers = piece.job, piece.buffers
    try:
        wait(piece.reads)
        for done in piece.reads:
            done.result()
        given = piece.memory | {name: _view(buffers[name], slot, piece) for name, slot in piece.slots.items()}
        results = job.update(given, piece.stop == job.numel)
        for name, values in results.items():
            if name not in job.sources:
                assert job.create is not None
                job.sources[name] = job.create(name, values.dtype)
            target = job.sources[name]
            if values is not given.get(name):
                if isinstance(target, DiskSlot):
                    buffers[name] = buffers[name] if name in buffers else queue.take_buffer()
                    _view(buffers[name], target, piece).copy_(values)
                else:
                    target[piece.start : piece.stop].copy_(values)
        for name in results:  # only now, since one result may have been a view of another's buffer
            if isinstance(target := job.sources[name], DiskSlot) and job.numel:
                target.start_write(buffers.pop(name), piece.start, piece.stop)
    finally:
        for buffer in buffers.values():
            queue.give_back(buffer)
    if piece.stop == job.numel:
        job.finish()


def _view(buffer: torch.Tensor, slot: DiskSlot, piece: _Piece) -> torch.Tensor:
    return buffer.view(slot.dtype)[: piece.stop - piece.start]
