"""Which thread leads, and what the others are doing.

Note: threads
One thread leads: the last to have prepared a model, run a forward pass with gradients, or stepped. Only its calls, and
autograd's, open and follow passes, so that every rank issues the same collectives in the same order. Any other thread
is a bystander, such as one that evaluates meanwhile. It reads weights by the served path, which needs no other rank's
consent.
"""

import threading
from collections.abc import Callable
from typing import Any

from zcore._kernel.errors import ZcoreError


class _OwnCall(threading.local):
    """Each thread has its own."""

    outermost: object = None


class Bystanders:
    """The threads that are running a forward pass without leading."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self.here = _OwnCall()
        """Its `outermost` is the call that this thread is in, if it is one of them."""
        self._inside: set[int] = set()
        self._kept_out_by: int | None = None
        self._changed = threading.Condition()

    def enter(self, call: object) -> None:
        """This thread starts a forward pass, once it may."""
        thread = threading.get_ident()
        with self._changed:
            if not self._changed.wait_for(lambda: self._kept_out_by in (None, thread), self._timeout):
                raise ZcoreError(f"A forward pass waited for another thread's step for timeout={self._timeout:g} s.")
            self._inside.add(thread)
        self.here.outermost = call

    def leave(self) -> None:
        self.here.outermost = None
        with self._changed:
            self._inside.discard(threading.get_ident())
            self._changed.notify_all()

    def without(self, work: Callable[[], Any]) -> Any:
        """Run work while no other thread is in a forward pass."""
        thread, outer = threading.get_ident(), self._kept_out_by
        try:
            with self._changed:
                self._kept_out_by = thread
                if not self._changed.wait_for(lambda: self._inside <= {thread}, self._timeout):
                    raise ZcoreError(
                        f"A step waited for another thread's forward pass for timeout={self._timeout:g} s."
                    )
            return work()
        finally:
            with self._changed:
                self._kept_out_by = outer
                self._changed.notify_all()
