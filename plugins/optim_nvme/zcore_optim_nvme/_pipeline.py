"""Updates tensors piece by piece: while one is updated, the next are on their way to the host, and the last back.

A tensor may be in host memory, on disk or on a device.
"""

import itertools
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, wait

import attrs
import torch

from zcore import LIMITS
from zcore_optim_nvme._disk.queue import BLOCK, Queue
from zcore_optim_nvme._disk.tier import DiskSlot
from zcore_optim_nvme._staging import Staging, Tensors, wait_for

Source = DiskSlot | torch.Tensor
_KEPT_FOR_WRITES = 6  # buffers
_READ_AHEAD = 32  # pieces
_DOWNLOADED = 2  # pieces: the one that is updated, and the next
_ENCODED_BYTES = 2  # the most that an encoded value takes
_STAGED_BLOCK = LIMITS.staging_bytes // 8  # three pieces are in pinned memory at a time, each of two tensors


@attrs.define(eq=False, kw_only=True)
class Job:
    """Flat tensors that each have as many values."""

    numel: int
    sources: dict[str, Source]
    update: Callable[[Tensors, bool], Tensors]
    """Takes a piece of each, and whether they are the last. Returns the new values of those that it changed."""
    overwritten: Collection[str] = ()
    """Those that it does not read."""
    create: Callable[[str, torch.dtype], Source] | None = None
    """Makes a place for a result under a new name."""
    finish: Callable[[], None] = lambda: None
    extents: Mapping[str, Callable[[int], int]] = attrs.Factory(dict)
    """For those that are encoded: the elements that a number of values take."""
    targets: Mapping[str, DiskSlot] = attrs.Factory(dict)
    """Where the new values of these go instead. Their sources stay as they are."""

    def span(self, name: str, start: int, stop: int) -> tuple[int, int]:
        """The elements that hold these values."""
        return (start, stop) if (extent := self.extents.get(name)) is None else (extent(start), extent(stop))


@attrs.define(eq=False)
class _Piece:
    """A run of one job's elements, on its way to the host and back."""

    job: Job
    start: int
    stop: int
    in_memory: Tensors
    on_disk: dict[str, DiskSlot]
    on_device: Tensors
    buffers: Tensors = attrs.Factory(dict)
    """The disk queue's, as bytes."""
    reads: list[Future[None]] = attrs.Factory(list)
    pinned: Tensors = attrs.Factory(dict)
    copied: torch.Event | None = None
    """Follows its download, and later its upload."""

    def span(self, name: str) -> tuple[int, int]:
        return self.job.span(name, self.start, self.stop)

    def view(self, name: str, slot: DiskSlot) -> torch.Tensor:
        """Its part of a slot, in that one's buffer."""
        start, stop = self.span(name)
        return self.buffers[name].view(slot.dtype)[: stop - start]


class Pipeline:
    """For one run. With no `staging`, a job's `update` is given pieces on whichever device they are."""

    def __init__(self, queue: Queue | None, staging: Staging | None = None) -> None:
        self._queue, self._staging = queue, staging
        self._coming: deque[_Piece] = deque()
        self._leaving: deque[_Piece] = deque()

    def run(self, jobs: Iterable[Job], flush: bool = True) -> None:
        """Everything has reached the device when this returns, and with `flush` the disk."""
        for _ in self.finish_each(jobs, flush):
            pass

    def finish_each(self, jobs: Iterable[Job], flush: bool = True) -> Iterator[Job]:
        """Gives the jobs as they are finished, in their order. They are taken only as they are needed."""
        coming = self._coming
        try:
            for piece in itertools.chain.from_iterable(map(self._pieces, jobs)):
                while coming and not self._has_room_for(piece):
                    yield from self._advance()
                coming.append(piece)
                self._start_reading(piece)
                while coming and not (coming[0].on_disk or coming[0].on_device):
                    yield from self._advance()
            while coming:
                yield from self._advance()
            yield from self._land(keeping=0)
        finally:
            for piece in [*coming, *self._leaving]:
                wait(piece.reads)
                wait_for(piece.copied)
                self._give_back(piece)
        if self._queue is not None and flush:
            self._queue.flush()

    @property
    def _disk(self) -> Queue:
        assert self._queue is not None
        return self._queue

    def _pieces(self, job: Job) -> Iterator[_Piece]:
        in_memory: Tensors = {}
        on_device: Tensors = {}
        on_disk: dict[str, DiskSlot] = {}
        for name, source in job.sources.items():
            if isinstance(source, torch.Tensor):
                (in_memory if source.is_cpu or self._staging is None else on_device)[name] = source
            else:
                source.settle()
                on_disk[name] = source
        for target in job.targets.values():
            target.settle()
        if self._queue is None and not on_device:
            yield _Piece(job, 0, job.numel, in_memory, {}, {})
            return
        block = _STAGED_BLOCK if self._queue is None else BLOCK
        length = block // max([4, *(source.dtype.itemsize for source in job.sources.values())])
        if job.extents and not on_device and {*on_disk, *job.targets} <= job.extents.keys():
            length = block // _ENCODED_BYTES  # only small moments travel, and a disk prefers long requests
        for start in range(0, job.numel or 1, length):
            stop = min(start + length, job.numel)
            yield _Piece(
                job, start, stop, _cut(job, in_memory, start, stop), on_disk, _cut(job, on_device, start, stop)
            )

    def _has_room_for(self, piece: _Piece) -> bool:
        if self._queue is None:
            return len(self._coming) < _DOWNLOADED
        has_buffers = self._queue.spare_buffers() >= len(piece.on_disk) + _KEPT_FOR_WRITES
        return has_buffers and len(self._coming) <= _READ_AHEAD

    def _start_reading(self, piece: _Piece) -> None:
        for name, slot in piece.on_disk.items():
            view = self._take_buffer(piece, name, slot)
            if slot.blank:
                view.zero_()
            elif name not in piece.job.overwritten:
                piece.reads.append(slot.start_read(piece.buffers[name], *piece.span(name)))

    def _take_buffer(self, piece: _Piece, name: str, slot: DiskSlot) -> torch.Tensor:
        """Returns the piece's view of it."""
        start, stop = piece.span(name)
        piece.buffers[name] = self._disk.take_buffer((stop - start) * slot.dtype.itemsize)
        return piece.view(name, slot)

    def _start_downloads(self, staging: Staging) -> None:
        for piece in itertools.islice(self._coming, _DOWNLOADED):
            if piece.on_device and not piece.pinned:
                piece.pinned = {name: staging.buffer_for(tensor) for name, tensor in piece.on_device.items()}
                needed = {name: tensor for name, tensor in piece.on_device.items() if name not in piece.job.overwritten}
                piece.copied = staging.download(needed, piece.pinned)

    def _advance(self) -> Iterator[Job]:
        if self._staging is not None:
            self._start_downloads(self._staging)
        piece = self._coming[0]
        self._update(piece)
        self._leaving.append(self._coming.popleft())
        return self._land(keeping=int(bool(piece.on_device)))

    def _land(self, keeping: int) -> Iterator[Job]:
        """An upload has the time of the next piece's update."""
        while len(self._leaving) > keeping:
            wait_for(self._leaving[0].copied)
            piece = self._leaving.popleft()
            piece.pinned.clear()
            if piece.stop == piece.job.numel:
                piece.job.finish()
                yield piece.job

    def _update(self, piece: _Piece) -> None:
        for done in piece.reads:
            done.result()
        wait_for(piece.copied)
        given = piece.in_memory | piece.pinned
        for name, slot in piece.on_disk.items():
            given[name] = piece.view(name, slot)
        for name, target in piece.job.targets.items():
            if name not in piece.on_disk:
                given[name] = self._take_buffer(piece, name, target).copy_(given[name])
        results = piece.job.update(given, piece.stop == piece.job.numel)
        for name, values in results.items():
            if values is not given.get(name):
                self._room_for(piece, name, values.dtype).copy_(values)
        self._send_back(piece, results)  # only now, since one result may have been a view of another's buffer

    def _room_for(self, piece: _Piece, name: str, dtype: torch.dtype) -> torch.Tensor:
        job = piece.job
        if name not in job.sources:
            assert job.create is not None
            job.sources[name] = job.create(name, dtype)
        if isinstance(target := job.sources[name], torch.Tensor):
            return piece.pinned[name] if name in piece.pinned else target[slice(*piece.span(name))]
        if name not in piece.buffers:
            piece.buffers[name] = self._disk.take_buffer()
        return piece.view(name, target)

    def _send_back(self, piece: _Piece, names: Collection[str]) -> None:
        job = piece.job
        if self._staging is not None and piece.on_device:
            changed = {name: piece.pinned[name] for name in names if name in piece.pinned and name not in job.targets}
            piece.copied = self._staging.upload(changed, piece.on_device)
        for name in names if piece.buffers and job.numel else ():
            if isinstance(target := job.targets.get(name, job.sources[name]), DiskSlot):
                target.start_write(piece.buffers.pop(name), *piece.span(name))
        self._give_back(piece)

    def _give_back(self, piece: _Piece) -> None:
        while piece.buffers:
            self._disk.give_back(piece.buffers.popitem()[1])


def _cut(job: Job, tensors: Tensors, start: int, stop: int) -> Tensors:
    return {name: tensor[slice(*job.span(name, start, stop))] for name, tensor in tensors.items()}
