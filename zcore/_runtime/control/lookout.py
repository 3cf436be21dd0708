"""Decides when rank 0 asks absent ranks where they are."""

import threading
import time
from collections.abc import Callable

_FIRST_PAUSE = 0.02  # seconds from the last arrival to the first look; it doubles up to the next
_LONGEST_PAUSE = 0.5


class Lookout:
    """A look costs a message to every absent rank, so none is taken while ranks are still streaming in."""

    def __init__(self, anyone_waits: Callable[[], bool], look: Callable[[], None]) -> None:
        self._anyone_waits, self._look = anyone_waits, look
        self._arrivals = 0
        self._needed = threading.Event()
        self._stopped = threading.Event()

    def note_arrival(self) -> None:
        """A rank has begun to wait."""
        self._arrivals += 1
        if not self._needed.is_set():
            self._needed.set()

    def run(self) -> None:
        """The work of a thread, until `stop`."""
        while self._needed.wait() and not self._stopped.is_set():
            self._look_while_any_waits()
            self._needed.clear()
            if self._anyone_waits() or self._stopped.is_set():  # either may have come just before that
                self._needed.set()

    def stop(self) -> None:
        self._stopped.set()
        self._needed.set()

    def _look_while_any_waits(self) -> None:
        seen, pause = self._arrivals, _FIRST_PAUSE
        quiet_since = looked = time.monotonic()
        while not self._stopped.wait(_FIRST_PAUSE) and self._anyone_waits():
            now = time.monotonic()
            if seen != self._arrivals:
                seen, pause, quiet_since = self._arrivals, _FIRST_PAUSE, now
            if now - quiet_since >= pause or now - looked >= _LONGEST_PAUSE:
                self._look()
                pause = min(2 * pause, _LONGEST_PAUSE)
                quiet_since = looked = time.monotonic()
