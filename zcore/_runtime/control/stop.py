"""`engine.stop_requested()`: turns a signal to any rank into one step at which all of them stop.

Each request for a meeting says whether its rank has had a signal, and rank 0's answer whether any has. Every step has
such a meeting, so the ranks agree with no message of their own.
"""

import os
import signal
import threading
import weakref
from typing import Any

from zcore._kernel.errors import ZcoreError
from zcore._torch.workers import shield_new_worker, shield_running_workers

_SIGNALS = signal.SIGTERM, signal.SIGUSR1


class StopRequest:
    """How far a signal has come on its way to the user's loop."""

    def __init__(self) -> None:
        self.is_received = False
        """By this rank."""
        self.is_agreed = False
        """At a meeting of all ranks."""
        self._is_due = False

    def ask(self) -> bool:
        """Whether it had been agreed by the last step. From now on the signals are caught."""
        _listeners.add(self)
        if not _are_caught():
            _catch()
        return self._is_due

    def stepped(self) -> None:
        self._is_due = self.is_agreed

    def close(self) -> None:
        _listeners.discard(self)
        if not _listeners and threading.current_thread() is threading.main_thread():
            _restore()


_listeners: "weakref.WeakSet[StopRequest]" = weakref.WeakSet()
_replaced: dict[int, Any] = {}  # the handlers, by signal


def _on_signal(number: int, frame: object) -> None:
    if not _listeners:  # the engines have been dropped
        _restore()
        signal.raise_signal(number)
    for listener in list(_listeners):
        listener.is_received = True


def _are_caught() -> bool:
    return all(signal.getsignal(number) is _on_signal for number in _SIGNALS)


def _catch() -> None:
    if threading.current_thread() is not threading.main_thread():
        raise ZcoreError("Only the main thread can catch signals. Call engine.stop_requested() there once first.")
    for number in _SIGNALS:
        if (earlier := signal.signal(number, _on_signal)) is not _on_signal:
            _replaced[number] = earlier or signal.SIG_DFL
    shield_running_workers()


def _restore() -> None:
    for number, earlier in _replaced.items():
        if signal.getsignal(number) is _on_signal:
            signal.signal(number, earlier)
    _replaced.clear()


def _in_a_child() -> None:
    if _are_caught():
        _listeners.clear()
        _restore()
        shield_new_worker()


os.register_at_fork(after_in_child=_in_a_child)
