"""One pass, forward or backward: the collectives that all ranks issue in one order, whatever their own routes."""

import contextlib
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from zcore._errors import reentry
from zcore._runtime.units import Unit, Weight
from zcore._strategies.sharding import Wait
from zcore._tiers.transfers import Gathered

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

Entry = list[int]
"""`[unit]` gathers a unit. `[unit, arrivals, mask]` reduces the weights in the mask, after that many gradients."""

_GATHERS_IN_FLIGHT = 2
_REDUCES_IN_FLIGHT = 2
_HELD_BACK = 2  # units whose gradients may wait for more after backward has moved on
_OVERDUE = 0.1  # seconds


def _in_order_of_issue(schedule: Sequence[Entry], units: Sequence[Unit]) -> list[Entry]:
    """Move each gather up to where the one before it is used, which is all there is to prefetching."""
    gathers = [entry for entry in schedule if len(entry) == 1]
    early = deque([entry] if units[entry[0]].placement.prefetch else [] for entry in gathers)
    order = early.popleft() if early else []
    for entry in schedule:
        if len(entry) > 1 or not units[entry[0]].placement.prefetch:
            order.append(entry)
        if len(entry) == 1 and early:
            order += early.popleft()
    return order


class Pass:
    """A rank discards the gathers that it does not need and reduces zeros where it has no gradient.

    What it needs besides takes the served path. With an empty schedule, that is everything.
    """

    def __init__(self, runtime: "Runtime", schedule: Sequence[Entry]) -> None:
        self._runtime = runtime
        self._order = _in_order_of_issue(schedule, runtime.units)
        self.issued = 0
        self._gathers = deque(place for place, entry in enumerate(self._order) if len(entry) == 1)  # not yet used
        self._gathers_of: defaultdict[int, deque[int]] = defaultdict(deque)
        for place in self._gathers:
            self._gathers_of[self._order[place][0]].append(place)
        self._reduces_of: defaultdict[int, deque[int]] = defaultdict(deque)  # not yet issued
        for place, entry in enumerate(self._order):
            if len(entry) > 1:
                self._reduces_of[entry[0]].append(place)
        self._gathering: dict[int, Gathered] = {}
        self._reducing: deque[Wait] = deque()
        self._arrivals: dict[int, int] = {}  # the gradients that wait for each reduce
        self._strayed: int | None = None  # the place of the last gather, if it was wanted out of turn
        self._trace: dict[object, Entry] = {}  # in order of use; a unit's reduce moves to its latest gradient
        self._visits: dict[Unit, object] = {}  # the key of each unit's latest reduce there
        self._lock = threading.RLock()
        self._busy_since: float | None = None

    def start(self) -> None:
        if self._next_is_prefetched():
            with self._working("the first weights of a pass"):
                self._issue_through(self._gathers[0])

    def take(self, unit: Unit) -> list[torch.Tensor] | None:
        """A unit's whole weights, if the schedule has them."""
        self.require_idle(f"a read of {unit.name}")
        self._trace[object()] = [unit.index]
        places = self._gathers_of[unit.index]
        if not places:
            return None
        # One unit out of turn says little: a block's norms are defined last and used first, and a tied weight's
        # next gather may be a model away. Two mean a jump, as far as the nearer of them.
        place, earlier = places[0], self._strayed
        if earlier is not None and earlier != place != self._gathers[0]:
            self._skip_through(min(earlier, place - 1))
        self._strayed = None if place == self._gathers[0] else place
        if self._strayed is not None:
            return None
        self._skip_through(place)
        with self._working(f"the weights of {unit.name}"):
            self._issue_through(self._gathers[0] if self._next_is_prefetched() else place, wanted=place)
            self._issue_ready()
            return self._gathering.pop(place)() if place in self._gathering else None

    def gradient_arrived(self, weight: Weight, may_wait: bool) -> None:
        unit = weight.unit
        self._trace_gradient(weight)
        with self._lock:
            places = self._reduces_of[unit.index]
            place = places[0] if places and self._order[places[0]][2] & weight.bit else None
            if place is not None:
                self._arrivals[place] = self._arrivals.get(place, 0) + 1
                behind = [earlier for earlier in self._arrivals if earlier < place] if len(self._arrivals) > 1 else []
                due = len(behind) > _HELD_BACK or self._is_ready()
        if place is None:
            self._runtime.gradients.deliver(weight)
        elif due and not may_wait:
            with self._working(f"the gradients of {unit.name}"):
                if len(behind) > _HELD_BACK:
                    self._issue_through(min(behind))
                self._issue_ready()

    def require_idle(self, doing: str) -> None:
        with self._lock:  # so that only this thread's own work is seen
            if self._busy_since is not None:
                raise reentry(doing, "a transfer")

    def overdue(self) -> int | None:
        """How much this rank has issued, if it has been waiting for a while. Called from another thread."""
        since = self._busy_since
        return self.issued if since is not None and time.monotonic() - since > _OVERDUE else None

    def catch_up(self, issued: int) -> None:
        """Issue as much as another rank has. Called from another thread, while this rank's own is blocked."""
        with self._working("another rank's part of a pass"):
            self._issue_through(issued - 1)

    def finish(self) -> list[Entry]:
        """Issue and complete the rest. Returns the schedule that would have suited this rank."""
        if self._order:
            with self._working("the end of a pass"):
                self._issue_through(len(self._order) - 1)
                while self._gathering:
                    self._discard_oldest_gather()
                while self._reducing:
                    self._reducing.popleft()()
        return list(self._trace.values())

    @contextlib.contextmanager
    def _working(self, subject: str) -> Iterator[None]:
        with self._lock, self._runtime.joint_work(subject, transient=True):
            self._busy_since = time.monotonic()
            try:
                yield
            finally:
                self._busy_since = None

    def _trace_gradient(self, weight: Weight) -> None:
        """A weight's second gradient starts another reduce, so that the first need not wait whole."""
        unit = weight.unit
        key = self._visits.get(unit)
        if key is None or self._trace[key][2] & weight.bit:
            key = self._visits[unit] = object()
        _, arrivals, mask = self._trace.pop(key, (0, 0, 0))
        self._trace[key] = [unit.index, arrivals + 1, mask | weight.bit]

    def _skip_through(self, place: int) -> None:
        while self._gathers and self._gathers[0] <= place:
            self._gathers_of[self._order[self._gathers.popleft()][0]].popleft()

    def _is_ready(self) -> bool:
        return self.issued in self._arrivals and self._arrivals[self.issued] >= self._order[self.issued][1]

    def _issue_ready(self) -> None:
        while self._is_ready():
            self._issue_through(self.issued)

    def _next_is_prefetched(self) -> bool:
        return bool(self._gathers) and self._runtime.units[self._order[self._gathers[0]][0]].placement.prefetch

    def _issue_through(self, last: int, wanted: int | None = None) -> None:
        runtime = self._runtime
        while self.issued <= last:
            place, self.issued = self.issued, self.issued + 1
            entry = self._order[place]
            unit = runtime.units[entry[0]]
            if len(entry) == 1:
                if len(self._gathering) >= _GATHERS_IN_FLIGHT:
                    self._discard_oldest_gather()
                self._gathering[place] = runtime.transfers.start_gather(unit.stores, runtime.allocator(unit))
                if not unit.placement.prefetch and place != wanted:
                    self._gathering.pop(place)()
            else:
                # Finishing a reduce may involve replicas, so it happens at the same place on every rank.
                if len(self._reducing) >= _REDUCES_IN_FLIGHT:
                    self._reducing.popleft()()
                self._arrivals.pop(place, None)
                self._reduces_of[unit.index].popleft()
                self._reducing.append(runtime.gradients.start_reduce([w for w in unit.weights if w.bit & entry[2]]))
                while self._reducing and not unit.placement.prefetch:
                    self._reducing.popleft()()

    def _discard_oldest_gather(self) -> None:
        self._gathering.pop(next(iter(self._gathering)))()
