"""An update that goes on after `optimizer.step()` has returned.

Note: the update in the background
The ranks have met, and the gradients are settled and clipped, before it starts. So it is the very update that `step()`
would have made, and only its moment differs. Each shard that it has yet to finish is *pending*: whoever opens that
slot waits, be it a gather, a read, an eviction or a thread that serves another rank. A joint change waits for all of
them. A weight that is its own shard stays resident, so its memory is withheld until the next read has waited.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._runtime.control.health import Health
from zcore._runtime.control.observers import Observers
from zcore._runtime.control.threads import Errand
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.storage.slots import ShardSlot

Work = Callable[[Iterator[ShardUpdate]], Iterable[ShardUpdate]]


class Deferred(NamedTuple):
    """The arguments of one call of `Step.defer`."""

    shards: Sequence[ShardUpdate]
    work: Work


class _Pending(NamedTuple):
    """One parameter's slots, while its update is awaited."""

    slots: list[ShardSlot]
    over: threading.Event


class Background:
    """Runs one step's deferred work at a time. Afterwards it refers to nothing that keeps the engine alive."""

    def __init__(self, device: torch.device, health: Health, publication: Publication, observers: Observers) -> None:
        self._health, self._publication, self._observers = health, publication, observers
        self._pending: dict[str, _Pending] = {}  # by the shard's name
        self._errand = Errand(device)
        _all.add(self)

    def start(self, deferred: Sequence[Deferred]) -> None:
        """Call it in a joint change. Each shard is let go once it is done, and with it its gradient."""
        jobs = [(deque(shards), work) for shards, work in deferred]
        try:
            for shard in (shard for each in deferred for shard in each.shards):
                self._hold(shard)
            self._errand.start(functools.partial(self._run, jobs))
        except BaseException as error:
            self._publication.tear(error)
            self._wake_all()
            raise

    def finish(self) -> None:
        """Wait for all of it. Any failure is raised by the next meeting or read."""
        if self._errand.is_running() and not self._errand.is_this_thread():
            with self._observers.during("update", "the last step"):
                self._errand.wait()

    def _run(self, jobs: Sequence[tuple[deque[ShardUpdate], Work]]) -> None:
        # An error stops the engine on all ranks, and each says why at its next use.
        with contextlib.suppress(BaseException), self._health.joint_work("the update in the background"):
            try:
                for shards, work in jobs:
                    for shard in work(_draining(shards)):
                        self._release(shard)
                if self._pending:
                    raise ZcoreError(f"The offload's deferred work ended without giving {min(self._pending)}.")
            except BaseException as error:
                self._publication.tear(error)
                raise
        self._wake_all()

    def _hold(self, shard: ShardUpdate) -> None:
        slots: list[Slot | None] = [shard.weight, shard.working, shard.grad, *shard.state.values()]
        pending = _Pending([slot for slot in slots if isinstance(slot, ShardSlot)], threading.Event())
        over, unit = pending.over, shard.unit

        def wait() -> None:
            if not self._errand.is_this_thread():
                with self._observers.during("update", unit):
                    over.wait()
                self._publication.require_intact()

        self._pending[shard.name] = pending
        for slot in pending.slots:
            slot.pending = wait

    def _release(self, shard: ShardUpdate) -> None:
        if shard.name not in self._pending:
            raise ZcoreError(f"The offload's deferred work gave {shard.name} twice, or without having deferred it.")
        slots, over = self._pending.pop(shard.name)
        for slot in slots:
            slot.pending = None
        over.set()

    def _wake_all(self) -> None:
        """Their slots stay pending, so that every use raises."""
        while self._pending:
            self._pending.popitem()[1].over.set()


def _draining(shards: deque[ShardUpdate]) -> Iterator[ShardUpdate]:
    while shards:
        yield shards.popleft()


_all: "weakref.WeakSet[Background]" = weakref.WeakSet()


def _finish_all() -> None:
    """A forked child would have half of a step, and no thread to complete it."""
    for background in list(_all):
        background.finish()


os.register_at_fork(before=_finish_all)
