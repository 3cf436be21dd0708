"""The one way into the engine's state: a thread at a time, no call in the middle of another, and no torn state.

Note: re-entry and interrupts
Python runs a signal's handler between any two bytecodes, and raises Ctrl-C there. So the engine may be called, or left,
in the middle of anything. Each place where the user's code reaches the engine's state is therefore marked with one of
the three decorators below.

A call that arrives while the state is in flux is refused, since it can neither wait nor go on. An interrupt is not
guarded against line by line. It is caught on its way out, and the engine then throws away all that is transient: the
open pass, and what is paged in. Shards are changed only under `Health.joint_work`, which stops the engine instead. So
does any interrupt when there are other ranks, whose collectives it may have left unmatched.
"""

import enum
import functools
import itertools
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from zcore._runtime.messages import is_interrupt, reentry

_F = TypeVar("_F", bound=Callable[..., Any])


class Phase(enum.IntEnum):
    """How much of the engine's own work is on the stack of the thread that is inside."""

    FREE = 0
    OPERATION = 1  # a long one, such as a save, between whose steps the user's code may use the model
    BUSY = 2


class Gate:
    """Each object that has a decorated method keeps the engine's gate as `_gate`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.phase, self.doing = Phase.FREE, ""
        self._unfinished: str | None = None
        self._on_interrupt: Callable[[], Callable[[BaseException], None] | None] = lambda: None

    def after_an_interrupt(self, method: Callable[[BaseException], None]) -> None:
        """Have a method called when an interrupt leaves the engine's code. Its object is held weakly."""
        self._on_interrupt = weakref.WeakMethod(method)

    def run(self, doing: str, phase: Phase, within: Phase, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Do some work in a phase, unless this thread is already in a later one than `within`."""
        with self.lock:
            outer, outer_doing = self.phase, self.doing
            if outer > within:
                raise reentry(doing, outer_doing)
            try:  # with no `finally`, whose own lines an interrupt could skip
                self.phase, self.doing = phase, doing
                result = work(*args, **kwargs)
                self.phase, self.doing = outer, outer_doing
                return result
            except BaseException as error:
                self.phase, self.doing = outer, outer_doing
                if outer is Phase.FREE and is_interrupt(error) and (on_interrupt := self._on_interrupt()):
                    close_open_blocks(error)
                    on_interrupt(error)
                raise

    def run_if_free(self, work: Callable[[], None]) -> bool:
        """Do some work under the lock, unless another thread has that. Returns whether it was done.

        `with` would wait. So taking and releasing are each noted in the same native call, which no interrupt can split.
        """
        taken: list[bool] = []
        # Its first `next` releases the lock if that was taken, and any later one does nothing.
        release_once = itertools.starmap(self.lock.release, itertools.compress([()], taken))
        try:
            taken.extend(map(self.lock.acquire, [False]))  # without blocking
            if taken[0]:
                work()
            next(release_once, None)
        except BaseException:
            next(release_once, None)
            raise
        return taken[0]

    def is_busy_here(self) -> bool:
        """Whether this thread has come from the middle of the engine's own work."""
        if self.phase is not Phase.BUSY:
            return False
        with self.lock:  # another thread's work has ended by the time that it is ours
            return self.phase is Phase.BUSY

    def run_in_many_calls(self, doing: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For other people's code that changes a model write by write, such as torch's `load_state_dict`.

        It does not hold the gate, since that code may do anything. Only `require_finished` knows of it.
        """
        outer = self._unfinished
        try:
            self._unfinished = doing
            result = work(*args, **kwargs)
            self._unfinished = outer
            return result
        except BaseException:
            self._unfinished = outer
            raise

    def require_finished(self, doing: str) -> None:
        if self._unfinished is not None:
            raise reentry(doing, self._unfinished)


def _guard(doing: str, phase: Phase, within: Phase) -> Callable[[_F], _F]:
    def decorate(method: _F) -> _F:
        @functools.wraps(method)
        def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
            return self._gate.run(doing, phase, within, method, self, *args, **kwargs)

        return cast(_F, guarded)

    return decorate


def operation(doing: str) -> Callable[[_F], _F]:
    """For what must start from rest, such as a save. Inside, the model may be read and changed."""
    return _guard(doing, Phase.OPERATION, within=Phase.FREE)


def mutation(doing: str) -> Callable[[_F], _F]:
    """For what changes weights or gradients, or starts a pass."""
    return _guard(doing, Phase.BUSY, within=Phase.OPERATION)


def access(doing: str) -> Callable[[_F], _F]:
    """For what the engine's own work calls too, such as reading a weight. It is never refused here."""
    return _guard(doing, Phase.BUSY, within=Phase.BUSY)


def close_open_blocks(error: BaseException) -> None:
    """An interrupt inside `__enter__` or `__exit__` leaves a context manager open while its traceback lives."""
    traceback.clear_frames(error.__traceback__)
