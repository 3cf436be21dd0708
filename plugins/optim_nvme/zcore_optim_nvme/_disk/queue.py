"""Threads that do a file's I/O, and the buffers that it goes through."""

import contextlib
import ctypes
import mmap
import os
import queue
import threading
from concurrent.futures import Future

import torch

from zcore import LIMITS, ZcoreError
from zcore_optim_nvme._disk.file import ScratchFile, aligned
from zcore_optim_nvme._disk.memory import aligned_memory

BLOCK = 4 << 20
SMALL = 1 << 16
_BUFFERS = LIMITS.staging_bytes // BLOCK
_THREADS = 4
_MOST_WRITES = BLOCK // SMALL  # that are under way, so that the small ones hold no more than one buffer does

_Request = tuple[torch.Tensor, int, bool, Future[None]]


class Queue:
    """Reads and writes have threads of their own, so that neither kind waits behind the other."""

    def __init__(self, file: ScratchFile) -> None:
        self.file, self._process = file, os.getpid()
        self.bytes_read = self.bytes_written = 0
        self._pages = mmap.mmap(-1, _BUFFERS * BLOCK, flags=mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):  # a direct transfer pins each page, so fewer is faster
            self._pages.madvise(mmap.MADV_HUGEPAGE)
        self._idle = list(torch.frombuffer(self._pages, dtype=torch.uint8).split(BLOCK))
        self._writing: dict[Future[None], bool] = {}  # whether each has one of the buffers
        self._changed = threading.Condition()
        self._requests: dict[bool, queue.SimpleQueue[_Request | None]] = {w: queue.SimpleQueue() for w in (False, True)}
        # Not an executor, which stops when the interpreter starts to exit: a rank serves the others after that.
        self._threads = [
            threading.Thread(target=_work, args=(file, requests), name="zcore", daemon=True)
            for requests in list(self._requests.values()) * _THREADS
        ]
        for thread in self._threads:
            thread.start()

    def touch_buffers(self) -> None:
        """Make them resident now, so that a memory budget counts them from the start."""
        for buffer in self._idle:
            buffer.zero_()

    def spare_buffers(self) -> int:
        """Those that are idle, or will be once they are written."""
        return len(self._idle) + sum(list(self._writing.values()))

    def take_buffer(self, size: int = BLOCK) -> torch.Tensor:
        """A small transfer gets memory of its own, so that it does not keep a large one waiting."""
        if size <= SMALL:
            with self._changed:
                self._changed.wait_for(lambda: len(self._writing) < _MOST_WRITES)
            return aligned_memory(size)
        with self._changed:
            self._changed.wait_for(lambda: self._idle or not self._writing)
            if self._idle:
                return self._idle.pop()
        return torch.frombuffer(mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)

    def give_back(self, buffer: torch.Tensor) -> None:
        with self._changed:
            if len(buffer) == BLOCK and len(self._idle) < _BUFFERS:
                self._idle.append(buffer)
            self._changed.notify_all()

    def read(self, into: torch.Tensor, offset: int, size: int) -> Future[None]:
        """`into` is bytes at an aligned address, with room for `size` rounded up."""
        with self._changed:
            self.bytes_read += aligned(size)
        return self._submit(into[: aligned(size)], offset, False)

    def write(self, buffer: torch.Tensor, offset: int, size: int) -> Future[None]:
        """The buffer is given back once it is written."""
        held = [buffer]  # a future keeps its callbacks

        def finish(done: Future[None]) -> None:
            with self._changed:
                self._writing.pop(done, None)
                self.give_back(held.pop())

        with self._changed:
            self.bytes_written += aligned(size)
            done = self._submit(buffer[: aligned(size)], offset, True)
            self._writing[done] = len(buffer) == BLOCK
            done.add_done_callback(finish)
        return done

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._writing)
        self.file.check()

    def close(self) -> None:
        threads, self._threads = self._threads, []
        for requests in list(self._requests.values()) * _THREADS:
            requests.put(None)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join()
        self._idle.clear()
        del self._pages
        self.file.close()

    def _submit(self, memory: torch.Tensor, offset: int, write: bool) -> Future[None]:
        self.file.check()
        if os.getpid() != self._process:
            raise ZcoreError(f"A forked process cannot use the offloaded state in {self.file.folder}.")
        done: Future[None] = Future()
        self._requests[write].put((memory, offset, write, done))
        return done


def _work(file: ScratchFile, requests: "queue.SimpleQueue[_Request | None]") -> None:
    while (request := requests.get()) is not None:
        done, succeeded = request[-1], _transfer(file, *request[:-1])
        del request  # whoever waits may count on its tensor being free
        if succeeded:
            done.set_result(None)
        else:
            done.set_exception(ZcoreError(file.failure))


def _transfer(file: ScratchFile, memory: torch.Tensor, offset: int, write: bool) -> bool:
    try:
        file.transfer(memoryview((ctypes.c_ubyte * len(memory)).from_address(memory.data_ptr())), offset, write)
    except Exception as error:
        file.failure = file.failure or f"The offload file in {file.folder} failed: {error!r}"
        return False
    return True
