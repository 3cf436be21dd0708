"""Rank 0 decides each meeting, so that all ranks get one answer. Read the note on meetings first, in meetings.py."""

import collections
import contextlib
import functools
import operator
import threading
import time
from collections.abc import Callable, Iterable

import attrs

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.lookout import Lookout
from zcore._runtime.control.meetings import DEADLOCK, Answer, Kind, Request, Verdict, contrast, name_ranks
from zcore._runtime.control.status import RankStatus
from zcore._runtime.control.user_collectives import Counts, Tally, exceeds


@attrs.define(eq=False)
class _Arrival:
    """A request that awaits its answer."""

    rank: int
    request: Request
    reply: Callable[[Answer], None]
    since: float = attrs.Factory(time.monotonic)
    stuck_since: float | None = None


@attrs.define(eq=False)
class _Ahead:
    """Ranks that wait for the others to start as many queued collectives as they have."""

    replies: list[tuple[int, Callable[[str | None], None]]] = attrs.Factory(list)
    since: float = attrs.Factory(time.monotonic)


class Coordinator:
    """Decides meetings from the requests. No caller waits in it: each leaves a `reply`, which must not wait either.

    While any rank waits, the thread that runs `lookout` asks the absent where they are, through `locate`. `summon` has
    a thread on a blocked rank come to the meeting in its place.
    """

    def __init__(
        self,
        size: int,
        timeout: float,
        locate: Callable[[Iterable[int]], dict[int, RankStatus]],
        summon: Callable[[int], object],
    ) -> None:
        self._size, self._timeout, self._locate, self._summon = size, timeout, locate, summon
        self._lock = threading.Lock()
        self._waiting: dict[int, _Arrival] = {}
        self._left: set[int] = set()
        self._passive: set[int] = set()  # of those that wait
        self._lonely: set[tuple[int, str]] = set()  # passes that ran out of patience since the last full meeting
        self._ahead: dict[Counts, _Ahead] = {}
        self._decided: list[tuple[int, Callable[[], None]]] = []  # the replies to be given, each with its rank
        self._drops: collections.Counter[str] = collections.Counter()
        self._freed: list[str] = []
        self._number = 0
        self._tally = Tally(size)
        self._activity, self._last_activity = 0, 0.0  # a rank that exits stays for as long as others are active
        self.failure: str | None = None
        self.lookout = Lookout(lambda: bool(self._waiting or self._ahead), self._look)

    def arrive(self, rank: int, request: Request, reply: Callable[[Answer], None]) -> None:
        arrival = _Arrival(rank, request, reply)
        with self._lock:
            self._last_activity = arrival.since
            self._waiting[rank] = arrival
            self._count_drops(request.dropped)
            self._tally.note({rank: request.queued} if any(request.queued) else {})
            self._passive |= {rank} if request.passive else set()
            self._decide(None if request.passive else arrival)
            if rank in self._waiting:
                self.lookout.note_arrival()

    def await_queued(self, rank: int, counts: Counts, reply: Callable[[str | None], None]) -> None:
        """The reply comes once every rank has started this many queued collectives. It is the failure, if any."""
        with self._lock:
            self._ahead.setdefault(counts, _Ahead()).replies.append((rank, reply))
            self._tally.note({rank: counts})
            self._release_those_ahead()
            self._give_replies()
            if counts in self._ahead:
                self.lookout.note_arrival()

    def fail(self, reason: str) -> None:
        """End all meetings, now and later. The first reason stands."""
        with self._lock:
            self.failure = self.failure or reason
            self._decide()

    def forget_arrivals(self) -> None:
        """A lone rank was interrupted, perhaps in the middle of being answered."""
        self._lock = threading.Lock()
        self._waiting.clear()
        self._passive.clear()
        self._decided.clear()
        self._drops.clear()
        self._freed = []

    def hung_up(self, rank: int) -> None:
        if rank not in self._left:
            self.fail(f"rank {rank} has died")

    def _count_drops(self, keys: list[str]) -> None:
        for key in keys:
            self._drops[key] += 1
            if self._drops[key] == self._size:
                del self._drops[key]
                self._freed.append(key)

    def _answer(self, arrivals: Iterable[_Arrival], answer: Answer) -> None:
        for arrival in list(arrivals):
            if self._waiting.get(arrival.rank) is arrival:
                del self._waiting[arrival.rank]
                self._passive.discard(arrival.rank)
                if arrival.request.kind == Kind.EXIT and answer.verdict in (Verdict.GO, Verdict.ALONE):
                    self._left.add(arrival.rank)
                self._decided.append((arrival.rank, functools.partial(arrival.reply, answer)))

    def _refuse(self, arrivals: Iterable[_Arrival], error: str, fatal: bool = False) -> None:
        self._answer(arrivals, Answer(verdict=Verdict.ALONE, error=error, fatal=fatal))

    def _decide(self, newcomer: _Arrival | None = None) -> None:
        """Answer whoever can be answered from the requests alone. An ordinary newcomer concerns no other."""
        if self.failure:
            self._refuse(self._waiting.values(), self.failure, fatal=True)
        self._release_those_ahead()
        anyone_out = self._left or self._passive
        complete = len(self._waiting) + len(self._left) == self._size
        for arrival in [newcomer] if newcomer else list(self._waiting.values()):
            request = arrival.request
            lonely = not complete and (arrival.rank, request.subject) in self._lonely
            if request.kind <= Kind.BACKWARD and (anyone_out or lonely):
                self._answer([arrival], Answer(verdict=Verdict.ALONE))
        if self._waiting and len(self._waiting) + len(self._left) == self._size:
            self._decide_for_all([self._waiting[rank] for rank in sorted(self._waiting)])
        self._give_replies()

    def _release_those_ahead(self) -> None:
        for counts in [each for each in self._ahead if self.failure or self._tally.all_have_reached(each)]:
            replies = self._ahead.pop(counts).replies
            self._decided += [(rank, functools.partial(reply, self.failure)) for rank, reply in replies]

    def _give_replies(self) -> None:
        """Rank 0's comes last, because its script may next hold the GIL, which the sending of the others needs."""
        decided, self._decided = self._decided, []
        for _, reply in sorted(decided, key=lambda pair: pair[0] == 0):
            reply()

    def _decide_for_all(self, arrivals: list[_Arrival]) -> None:
        requests = [arrival.request for arrival in arrivals]
        kind, subject = min((request.kind, request.subject) for request in requests)
        asking = [a for a in arrivals if (a.request.kind, a.request.subject) == (kind, subject)]
        value: object = None
        if forsaken := self._forsaken(arrivals, kind):
            self._answer(forsaken, Answer(verdict=Verdict.ALONE))
            return
        if kind == Kind.EXIT:
            asking = arrivals
        elif self._left or (kind == Kind.TOGETHER and len(asking) < self._size):
            places = {a.rank: f"waits for {a.request.subject}" for a in arrivals}
            places |= {a.rank: "has exited" for a in arrivals if a.request.kind == Kind.EXIT}
            story = contrast(places | dict.fromkeys(self._left, "has exited"), " ")
            staying = [a for a in arrivals if a.request.kind != Kind.EXIT]
            self._refuse(staying, f"The ranks are out of step: {story}. Every rank must make this call.")
            return
        elif kind == Kind.TOGETHER:
            if difference := _first_difference(requests):
                self._refuse(arrivals, f"The ranks disagree at {subject}, on {difference}. {requests[0].advice}")
                return
            if any(request.value is not None for request in requests):
                value = [request.value for request in requests]
            self._tally.restart()  # as the ranks' own counts do
        elif kind == Kind.GRADIENTS:
            if any(r.passive for r in requests) and any(r.holding for r in requests):
                self._answer(arrivals, Answer(verdict=Verdict.FLUSH))
                return
            touched = functools.reduce(operator.or_, (int(request.touched, 16) for request in requests))
            value = [f"{touched:x}", any(request.holding for request in requests)]
        elif any(exceeds(request.collectives, asking[0].request.collectives) for request in _others(arrivals, asking)):
            # On a device, that rank's transfers would queue behind a collective that waits for the askers.
            self._answer(asking, Answer(verdict=Verdict.ALONE))
            return
        elif kind == Kind.BACKWARD and any(map(_is_between_steps, requests)):
            # If that rank helped, a `zero_grad()` at the start of its step would clear the askers' gradients.
            self._answer(asking, Answer(verdict=Verdict.ALONE))
            return
        else:
            value = max((arrival.request.value for arrival in asking), key=len)
        self._number += 1
        self._lonely.clear()
        answer = Answer(verdict=Verdict.GO, kind=kind, number=self._number, value=value, freed=self._freed)
        answer.stopping = kind == Kind.TOGETHER and any(request.stopping for request in requests)
        self._freed = []
        self._answer(asking, answer)
        self._answer(arrivals, attrs.evolve(answer, verdict=Verdict.HELP))

    def _forsaken(self, arrivals: list[_Arrival], first: int) -> list[_Arrival]:
        """Those with an optional request that the others have gone past. `first` is the lowest kind that is asked."""
        optional = [arrival for arrival in arrivals if arrival.request.optional]
        if first == Kind.GRADIENTS:  # a rank that is behind has yet to add its own to them
            most = max(arrival.request.backwards for arrival in arrivals)
            return [arrival for arrival in optional if arrival.request.backwards < most]
        if first != Kind.TOGETHER:
            return []
        if len(optional) < self._size:
            return optional
        # Where they differ, it is usually rank 0 that has something extra to do, and that will join the others next.
        with_rank_zero = [arrival for arrival in optional if arrival.request.subject == optional[0].request.subject]
        return with_rank_zero if len(with_rank_zero) < self._size else []

    def _look(self) -> None:
        try:
            if self._waiting:
                self._look_for_the_absent()
            for counts, ahead in list(self._ahead.items()):
                self._look_for_those_behind(counts, time.monotonic() - ahead.since)
        except Exception as error:  # or else no wait would ever time out
            self.fail(f"rank 0 raised {error!r} while it looked for absent ranks")

    def _look_for_the_absent(self) -> None:
        """Answer those who wait for ranks that will not come."""
        with self._lock:
            arrivals = list(self._waiting.values())
            absent = set(range(self._size)) - self._waiting.keys() - self._left
        places = self._locate(absent)
        with self._lock:
            if absent & (self._waiting.keys() | self._left):
                return  # the news is out of date
            if (activity := sum(place.activity for place in places.values())) != self._activity:
                self._activity, self._last_activity = activity, time.monotonic()
            summon = False
            for arrival in arrivals:
                if self._waiting.get(arrival.rank) is arrival:
                    summon |= self._judge(arrival, places)
            self._decide()
        for rank in absent if summon else ():
            with contextlib.suppress(ZcoreError):  # the next look finds out what became of it
                self._summon(rank)

    def _look_for_those_behind(self, counts: Counts, waited: float) -> None:
        """A rank that has started the collective and then stopped for its result does not say so by itself."""
        with self._lock:
            behind = self._tally.behind(counts) if counts in self._ahead else []
        places = self._locate(behind)
        with self._lock:
            if counts not in self._ahead:
                return  # the news is out of date
            self._tally.note({rank: place.queued for rank, place in places.items() if place.queued})
            behind = [rank for rank in self._tally.behind(counts) if rank in places]
            if gone := self._left.intersection(behind):
                self.failure = self.failure or f"{name_ranks(gone)} has exited without starting it"
            elif dead := [rank for rank in behind if places[rank].dead]:
                self.failure = self.failure or f"{name_ranks(dead)} has died"
            elif behind and waited > self._timeout:
                story = contrast({rank: places[rank].text for rank in behind}, " ")
                late = f"{name_ranks(behind)} did not start it within timeout={self._timeout:g} s: {story}"
                self.failure = self.failure or late
            self._decide()

    def _judge(self, arrival: _Arrival, places: dict[int, RankStatus]) -> bool:
        """Decide one wait. Returns whether deputy threads should act for the absent."""
        request, now = arrival.request, time.monotonic()
        stuck = [rank for rank, place in places.items() if place.waits_for(request.collectives, request.queued)]
        arrival.stuck_since = (arrival.stuck_since or now) if stuck else None
        story = contrast({rank: place.text for rank, place in places.items()}, " ")
        if dead := [rank for rank, place in places.items() if place.dead]:
            self.failure = self.failure or f"{name_ranks(dead)} has died"
        elif request.kind <= Kind.BACKWARD:
            if stuck or now - arrival.since > request.patience:
                self._lonely |= set() if stuck else {(arrival.rank, request.subject)}
                self._answer([arrival], Answer(verdict=Verdict.ALONE))
        elif request.kind == Kind.EXIT:
            if now - (arrival.stuck_since or now) > DEADLOCK or now - self._last_activity > self._timeout:
                self._answer([arrival], Answer(verdict=Verdict.ALONE))
        elif now - arrival.since > self._timeout:
            self.failure = f"{name_ranks(places)} did not arrive within timeout={self._timeout:g} s: {story}"
        elif request.kind == Kind.GRADIENTS:
            return len(stuck) == len(places)
        elif request.optional and stuck:
            self._answer([arrival], Answer(verdict=Verdict.ALONE))
        elif now - (arrival.stuck_since or now) > DEADLOCK:
            self._refuse(
                [arrival],
                f"The ranks are out of step: rank {arrival.rank} waits for {request.subject}, but {story}. "
                "Every rank must make this call.",
            )
        return False


def _is_between_steps(request: Request) -> bool:
    """A rank that asks for something optional, and has no gradients, has yet to begin the step that others are in."""
    return request.optional and not request.backwards


def _others(arrivals: list[_Arrival], asking: list[_Arrival]) -> list[Request]:
    ranks = {arrival.rank for arrival in asking}
    return [arrival.request for arrival in arrivals if arrival.rank not in ranks]


def _first_difference(requests: list[Request]) -> str | None:
    if all(request.facts == requests[0].facts for request in requests):
        return None
    names = dict.fromkeys(name for request in requests for name in request.facts)
    told = ({rank: str(r.facts.get(name, "none")) for rank, r in enumerate(requests)} for name in names)
    name, values = next(pair for pair in zip(names, told, strict=True) if len(set(pair[1].values())) > 1)
    return f"{name} ({contrast(values, ': ')})"
