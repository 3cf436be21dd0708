"""Work on an update that starts in backward, before `optimizer.step()` is called.

Note: anticipating a step
Until the step, the script may still clip, add another batch, change the learning rate or drop the gradients. So what an
offload does ahead of it is only a guess: it reads slots, and keeps its results to itself. At the step it uses a result
only if the shard's version and options are as they were. A wrong guess costs time, and never the result.

The work runs on a thread, one unit at a time. Whatever writes, moves or drops a shard stops it first. That drops the
units that have not begun, and waits for the one that has. So no slot is read during a write, and an eviction or
`zero_grad` really frees memory.
"""

import contextlib
import logging
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from zcore._runtime.control.threads import engine_thread
from zcore._runtime.storage.units import Weight

_log = logging.getLogger("zcore")


class Forecaster(Protocol):
    """Knows the last step of one optimizer."""

    def note_sums(self, weights: Sequence[Weight]) -> None:
        """In backward, a reduction has just been added to the gradients of these weights."""


class _Task(NamedTuple):
    """One call of the offload's `anticipate`."""

    work: Callable[[], None]
    ready: torch.Event | None
    """Follows the device's work on the gradients."""


class Anticipation:
    """Runs that work. While it is idle, it refers to nothing that keeps the engine alive."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.forecasters: weakref.WeakSet[Forecaster] = weakref.WeakSet()
        self._tasks: deque[_Task] = deque()
        self._wake = queue.SimpleQueue[bool]()  # True for each task, and False at the end
        self._thread: threading.Thread | None = None
        self._working = threading.RLock()  # a finalizer that stops the work may run on its thread
        self._reading: set[int] = set()  # the index of each weight that has had a task since the last stop
        self._has_failed = False

    def note_sums(self, weights: Sequence[Weight]) -> None:
        for forecaster in () if self._has_failed else self.forecasters:
            forecaster.note_sums(weights)

    def start(self, weights: Sequence[Weight], work: Callable[[], None]) -> None:
        """`work` reads the slots of these weights."""
        if self._thread is None:
            thread = engine_thread(self._device, self._run, wake := queue.SimpleQueue[bool]())
            thread.start()
            self._wake, self._thread = wake, thread
        self._reading.update(weight.index for weight in weights)
        ready = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device).record_event()
        self._tasks.append(_Task(work, ready))
        self._wake.put(True)

    def stop(self) -> None:
        """Afterwards no slot is being read, or kept alive."""
        if self._reading and self._thread is not None and self._thread.is_alive():  # a forked child has no thread
            self._tasks.clear()
            with self._working:
                self._reading.clear()

    def stop_if_reading(self, weight: Weight) -> None:
        if weight.index in self._reading:
            self.stop()

    def close(self) -> None:
        self.stop()
        self._wake.put(False)

    def _run(self, wake: "queue.SimpleQueue[bool]") -> None:
        while wake.get():
            with self._working, contextlib.suppress(IndexError):  # a stop has dropped the task
                self._attempt(self._tasks.popleft())

    def _attempt(self, task: _Task) -> None:
        """The step can do without it. A fault that matters, such as a disk's, comes again there."""
        if self._has_failed:
            return
        try:
            if task.ready is not None:
                task.ready.synchronize()
            with torch.no_grad():
                task.work()
        except Exception as error:
            self._has_failed = True
            _log.warning("The offload raised %s in anticipate(). Updates start at the step from now on.", repr(error))
