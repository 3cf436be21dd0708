"""Where a rank is, as its own threads see it and as other ranks ask. Errors and rank 0's decisions rest on this."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.rpc import Rpc, Unreachable
from zcore._runtime.control.threads import engine_thread
from zcore._runtime.control.user_collectives import UserCollectives, exceeds
from zcore._runtime.control.wire import Buffers, Message
from zcore._torch.frames import place_of
from zcore._torch.patches import note_waits
from zcore._torch.waits import seconds_in_a_wait

ANSWER_SECONDS = 2.0  # for requests that need no work
_STILL = 0.1  # seconds in `work.wait()` after which it is not taken to be for an older collective
_LOOKING_THREADS = 64


@attrs.frozen
class RankStatus:
    """One rank's answer to where it is."""

    text: str
    """Completes "rank 1 ..."."""
    dead: bool = False
    activity: int = 0
    """Grows for as long as the rank uses its models."""
    blocked_on: Sequence[int] = ()
    """If it waits in blocking collectives of the user's: for each group, the number of the last that it may need."""
    queued: Sequence[int] = ()
    """The user's collectives that it has queued on its device. See the note on queued collectives."""
    needs_everyone: bool = False
    """Whether it is at a meeting that it cannot leave until all ranks have come."""
    failure: str | None = None
    progress: Sequence[int] | None = None
    """Which pass it is in, and how much of that it has issued."""
    exchanges: Mapping[str, int] = attrs.Factory(dict)
    """See `Peers.exchanges`."""

    def waits_for(self, blocking: Sequence[int], queued: Sequence[int]) -> bool:
        """Whether it waits for a collective that a rank with these counts has yet to start."""
        return exceeds(self.blocked_on, blocking) or exceeds(self.queued, queued)


class TrainingThread:
    """The thread that leads this rank's training, as the engine's other threads see it."""

    def __init__(self, collectives: UserCollectives) -> None:
        self.take_over()
        self.in_joint_work: set[int] = set()
        """The threads whose waits are now for the engine's own collectives."""
        self._collectives = collectives
        note_waits()

    def take_over(self) -> None:
        """This thread leads from now on. Once it has ended, the main thread is described."""
        self.thread, self._ident = threading.current_thread(), threading.get_ident()

    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def status(self, activity: int) -> RankStatus:
        """It does not wait, because a rank that asks is kept from its meeting until it has the answer."""
        blocking, queued = self._collectives.blocking(), self._collectives.queued()
        thread = self.thread if self.thread.is_alive() else threading.main_thread()
        place = place_of(thread)
        if place is None:
            return RankStatus("has ended", activity=activity, queued=queued)
        blocked_on: Sequence[int] = ()
        if place.call is not None:
            pairs = zip(self._collectives.groups, blocking, strict=False)
            blocked_on = [count if group is place.blocks_on else 0 for group, count in pairs]
        elif seconds_in_a_wait(thread) >= _STILL and thread.ident not in self.in_joint_work:
            blocked_on = blocking
        text = f"is in torch.distributed.{place.call} at {place.line}" if place.call else f"is at {place.line}"
        if exceeds(queued, self._collectives.joined):
            text += ", and has queued a torch.distributed collective"
        return RankStatus(text, activity=activity, blocked_on=blocked_on, queued=queued)


class Locator:
    """Asks ranks where they are."""

    def __init__(self, rank: int, device: torch.device, rpc: Rpc, own_status: Callable[[], RankStatus]) -> None:
        self._rank, self._device, self._rpc, self._own_status = rank, device, rpc, own_status
        self.reason: str | None = None
        """Why some rank has given up. It goes along with each question."""
        rpc.handlers["locate"] = self._on_locate

    def locate_all(self, ranks: Iterable[int]) -> dict[int, RankStatus]:
        """At once, so that several frozen ranks take no longer than one."""
        places = dict.fromkeys(ranks, RankStatus("does not respond"))
        queue = list(places)

        def look() -> None:
            with contextlib.suppress(IndexError, ZcoreError):
                while True:
                    rank = queue.pop()
                    places[rank] = self._locate(rank)

        threads = [engine_thread(self._device, look) for _ in queue[:_LOOKING_THREADS]]
        deadline = time.monotonic() + ANSWER_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        queue.clear()
        return dict(places)

    def _locate(self, rank: int) -> RankStatus:
        if rank == self._rank:
            return self._own_status()
        try:
            if not self._rpc.has_listened(rank):
                return RankStatus("is still starting")
            return RankStatus(**self._rpc.call(rank, "locate", {"reason": self.reason}, timeout=ANSWER_SECONDS)[0])
        except Unreachable as error:
            return RankStatus("has died", dead=True) if error.dead else RankStatus("does not respond")

    def _on_locate(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        self.reason = self.reason or request["reason"]
        return attrs.asdict(self._own_status()), ()
