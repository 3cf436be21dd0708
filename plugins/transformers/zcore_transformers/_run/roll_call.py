"""Finds out whether all ranks have come to the same call, through torchrun's store. It needs no process group."""

import collections
import contextlib
import os
import sys
import time
from typing import Any

_PAUSE = 0.02  # seconds


class RollCall:
    """All ranks that come to a call get one answer, however late they are.

    A *milestone* is a point that every rank must pass, such as a barrier. A rank that has reached one is not going to
    make a call that comes before it on another rank, so that one need not wait.
    """

    def __init__(self) -> None:
        self._store: Any = None
        self._size, self._process = 1, os.getpid()
        self._calls: collections.Counter[str] = collections.Counter()
        self._milestones = 0

    def connect(self, dist: Any) -> None:
        """Every rank calls it once, with torch.distributed."""
        self._size = int(os.environ["WORLD_SIZE"])
        if self._size > 1:
            store, _, _ = next(dist.rendezvous("env://"))
            attempt = (store.add("zcore run/starts", 1) - 1) // self._size  # the store outlives a restart
            self._store = dist.PrefixStore(f"zcore run/{attempt}", store)

    def all_come_to(self, call: str, patience: float) -> bool:
        if os.getpid() != self._process:  # a DataLoader's worker, say
            return False
        if self._store is None:
            return True
        self._calls[call] += 1
        key, deadline = f"{self._calls[call]} {call}", time.monotonic() + patience
        store, verdict = self._store, f"{key}/verdict"
        if store.add(key, 1) == self._size:
            store.compare_set(verdict, "", "all")
        while not store.check([verdict]):
            if time.monotonic() > deadline or self._anyone_is_ahead():
                store.compare_set(verdict, "", "some")
            else:
                time.sleep(_PAUSE)
        return store.get(verdict) == b"all"

    def reach_milestone(self) -> None:
        self._milestones += 1
        if self._store is not None:
            self._store.set("milestone", str(self._milestones))

    def leave(self) -> None:
        if self._store is not None:
            with contextlib.suppress(RuntimeError):  # the machine that has the store may have finished
                self._store.set("milestone", str(sys.maxsize))

    def _anyone_is_ahead(self) -> bool:
        return self._store.check(["milestone"]) and int(self._store.get("milestone")) > self._milestones
