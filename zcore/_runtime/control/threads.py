"""The engine's threads. Each has a current device of its own, which is index 0 until it chooses another."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import torch


def using_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a device this thread's current one meanwhile."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def engine_thread(device: torch.device, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon thread, not yet started, that works on this rank's device."""

    def run() -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        target(*args)

    return threading.Thread(target=run, name="zcore", daemon=True)


class Errand:
    """Runs one piece of work at a time on an engine's thread, for a caller that may be interrupted.

    A bare thread will not do. After an interrupt in `start` it may or may not run. After one in `join`, Python before
    3.13 takes it to have ended, and never waits for it again.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._process = device, os.getpid()
        self._thread: threading.Thread | None = None
        self._unfinished = threading.Lock()

    def start(self, work: Callable[[], object]) -> None:
        """After an interrupt in here, the work has either begun or never will."""
        waiting, unfinished = [work], threading.Lock()
        unfinished.acquire()

        def run() -> None:
            if (mine := _take(waiting)) is not None:
                try:
                    mine()
                finally:
                    unfinished.release()

        try:
            self._thread, self._unfinished = engine_thread(self._device, run), unfinished
            self._thread.start()
        except BaseException:
            if _take(waiting) is not None:
                unfinished.release()
            raise

    def is_running(self) -> bool:
        """Never in a forked child, which has no such thread."""
        return self._unfinished.locked() and os.getpid() == self._process

    def is_this_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def wait(self) -> None:
        """Until the work has ended, unless it is the work that asks."""
        if self._thread is None or self.is_this_thread():
            return
        if self.is_running():
            with self._unfinished:
                pass
        if self._thread.is_alive():
            self._thread.join()


def _take(waiting: list[Callable[[], object]]) -> Callable[[], object] | None:
    """Only one of two threads gets it."""
    try:
        return waiting.pop()
    except IndexError:
        return None
