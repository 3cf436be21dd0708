"""One pass, forward or backward: the collectives that all ranks issue in one order, whatever their own routes.

Note: the schedule
A schedule is a list of gathers and reductions, which the ranks adopt at the meeting that starts a pass. It is a guess,
taken from the last such pass. Every rank issues all of it, in order, so the collectives always match. A rank discards
the gathers that it does not need, and reduces zeros where it has no gradient. What it needs besides takes the served
path. With an empty schedule, that is everything. So a wrong guess costs time, and never the result.

Note: fences
Ranks that share a batch run collectives of their own in the middle of a pass. If one of them waited for a gather that
another issues only after such a collective, neither would go on. So the schedule has a *fence* for each: at its
collective a rank issues everything before the fence, and until then nothing after it. Where the schedule has no fence,
as in a first pass, the ranks meet instead and catch up with the furthest.

Note: no room to overlap
A rank that runs out of memory can stop overlapping for the rest of a pass, and tell nobody. It must still start each
transfer where the others do, or one of them could wait for it while it is in a collective of the user's. But it need
not hold on to it. So it discards each prefetched gather at once, which leaves its unit to the served path, and hurries
each reduction. Gradients that a wrong guess keeps waiting for their reduction take the served path too. A rank that
recomputes reaches its transfers earlier in a backward than the others do, so a backward in which the user has
collectives keeps overlapping.
"""

import contextlib
import threading
import time
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, cast

import torch

from zcore._kernel.limits import LIMITS
from zcore._kernel.sharding import Wait
from zcore._runtime.exchange.gathers import Gathered
from zcore._runtime.messages import reentry
from zcore._runtime.storage.units import Unit, UnitStore, Weight

_HELD_BACK = 2  # units whose gradients may wait for more after backward has moved on
_OVERDUE = 0.1  # seconds


class Gather(NamedTuple):
    """Makes a unit's weights whole."""

    unit: int


class Reduce(NamedTuple):
    """Reduces some of a unit's gradients."""

    unit: int
    arrivals: int
    """It is due after this many of them."""
    mask: int
    """The `Weight.bit` of each."""


class Fence(NamedTuple):
    """The place of a collective among ranks that share a batch."""


Entry = Gather | Reduce | Fence
_KINDS: dict[int, Callable[..., Entry]] = {len(kind._fields): kind for kind in (Gather, Reduce, Fence)}


def entries_from(lists: Iterable[Sequence[int]]) -> list[Entry]:
    """In meetings and checkpoints, an entry is the JSON list of its fields."""
    return [_KINDS[len(fields)](*fields) for fields in lists]


def units_in(schedule: Iterable[Entry], units: Sequence[Unit]) -> list[Unit]:
    """The unit of each gather and reduction."""
    return [units[entry.unit] for entry in schedule if not isinstance(entry, Fence)]


class Transport(NamedTuple):
    """What a pass does its work with: methods of `Gathers` and of `Reduction`."""

    start_gather: Callable[[Sequence[UnitStore]], Gathered]
    start_reduce: Callable[[Sequence[Weight]], Wait]
    deliver: Callable[[Weight], None]
    """Sends a gradient that the schedule has no place for."""
    joint_work: Callable[[str], AbstractContextManager[None]]
    finish_reduces: Wait = lambda: None
    """Completes what the last reduction's own `Wait` has left under way."""
    read_ahead: Callable[[Unit], None] = lambda unit: None
    hurry_reduces: Callable[[], bool] = lambda: False
    """Does as much of the reductions' waits as this rank can by itself. Returns whether there was any."""
    deliver_held: Callable[[Unit], bool] = lambda unit: False
    """Sends a unit's gradients without waiting for its place. Returns whether there were any."""


def _in_order_of_issue(schedule: Sequence[Entry], units: Sequence[Unit]) -> list[Entry]:
    """Move each gather up to where the one before it is used, which is all there is to prefetching.

    With G for a gather and R for a reduction, `G1 R1 G2 R2` becomes `G1 G2 R1 R2`.
    """
    prefetched: deque[list[Entry]] = deque(
        [entry] if units[entry.unit].placement.prefetch else [] for entry in schedule if isinstance(entry, Gather)
    )
    order = prefetched.popleft() if prefetched else []
    for entry in schedule:
        if isinstance(entry, Reduce | Fence) or not units[entry.unit].placement.prefetch:
            order.append(entry)
        if isinstance(entry, Gather) and prefetched:
            order += prefetched.popleft()
    return order


class Pass:
    """Follows one schedule. A *place* is an index into the order in which its entries are issued."""

    def __init__(self, schedule: Sequence[Entry], units: Sequence[Unit], transport: Transport) -> None:
        self._units, self._transport = units, transport
        self._order = _in_order_of_issue(schedule, units)
        self.issued = 0
        # The places of reductions that have not been issued, and of gathers that have not been used or skipped.
        self._reduces = OrderedDict((place, each) for place, each in enumerate(self._order) if isinstance(each, Reduce))
        self._gathers = deque(place for place, entry in enumerate(self._order) if isinstance(entry, Gather))
        self._gathers_of: defaultdict[int, deque[int]] = defaultdict(deque)
        self._reduces_of: defaultdict[int, deque[int]] = defaultdict(deque)
        for place, entry in enumerate(self._order):
            if not isinstance(entry, Fence):
                (self._reduces_of if place in self._reduces else self._gathers_of)[entry.unit].append(place)
        self._fences = deque(place for place, entry in enumerate(self._order) if isinstance(entry, Fence))  # to come
        self._ends_fenced = not self._order or isinstance(self._order[-1], Fence)  # so nothing follows the last
        self._gathering: dict[int, Gathered] = {}
        self._reducing: deque[Wait] = deque()
        self._arrivals: dict[int, int] = {}  # the gradients that wait for each reduction
        self._strayed: int | None = None  # the place of the last gather, if it was wanted out of turn
        self._trace: dict[object, Entry] = {}  # what has happened, in order. Keys let an entry move to the end.
        self._traced_reduce: dict[Unit, tuple[object, Reduce]] = {}  # each unit's latest there
        self._lock = threading.RLock()
        self._busy_since: float | None = None
        self._overlaps = True

    def start(self) -> None:
        if self._next_is_prefetched():
            with self._working("the first weights of a pass"):
                self._issue_through(self._gathers[0])

    def take(self, unit: Unit) -> list[torch.Tensor] | None:
        """A unit's whole weights, if the schedule has them."""
        self.require_idle(f"a read of {unit.name}")
        self._trace[object()] = Gather(unit.index)
        places = self._gathers_of[unit.index]
        if not places or self._is_fenced_off(places[0]) or not self._is_in_turn(place := places[0]):
            return None
        self._skip_through(place)
        with self._working(f"the weights of {unit.name}"):
            self._issue_through(self._gathers[0] if self._next_is_prefetched() else place, wanted=place)
            self._issue_ready()
            return self._gathering.pop(place)() if place in self._gathering else None

    def gradient_arrived(self, weight: Weight) -> None:
        """Issue the reductions that are now due."""
        unit = weight.unit
        self._trace_gradient(weight)
        with self._lock:
            places = self._reduces_of[unit.index]
            place = places[0] if places and self._reduces[places[0]].mask & weight.bit else None
            if place is not None:
                self._arrivals[place] = self._arrivals.get(place, 0) + 1
                behind = [earlier for earlier in self._arrivals if earlier < place] if len(self._arrivals) > 1 else []
                due = len(behind) > _HELD_BACK or self._is_ready()
        if place is None:
            if not unit.keeps_gradients:
                self._transport.deliver(weight)
        elif due:
            with self._working(f"the gradients of {unit.name}"):
                if len(behind) > _HELD_BACK and not self._is_fenced_off(min(behind)):
                    self._issue_through(min(behind))
                self._issue_ready()

    def reach_fence(self) -> bool:
        """Ranks that share a batch are about to exchange tensors. Returns whether all have now issued the same."""
        self._trace[object()] = Fence()
        if not self._fences:
            return self._ends_fenced
        with self._working("the weights and gradients before an exchange"):
            self._issue_through(self._fences.popleft())
        return True

    def stop_overlapping(self) -> bool:
        """Returns whether that freed anything. See the note on no room to overlap."""
        with self._working("the transfers that were under way"):
            self._overlaps, had_gathers = False, bool(self._gathering)
            while self._gathering:
                self._discard_oldest_gather()
            hurried = self._transport.hurry_reduces()
            waiting = [self._units[self._reduces[place].unit] for place in self._arrivals if self._has_all(place)]
        delivered = [unit for unit in waiting if self._transport.deliver_held(unit)]
        return had_gathers or hurried or bool(delivered)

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
                self._finish_reductions()
                self._transport.finish_reduces()
        return list(self._trace.values())

    @contextlib.contextmanager
    def _working(self, subject: str) -> Iterator[None]:
        with self._lock, self._transport.joint_work(subject):
            try:  # with no `finally`, whose own line an interrupt could skip
                self._busy_since = time.monotonic()
                yield
                self._busy_since = None
            except BaseException:
                self._busy_since = None
                raise

    def _is_in_turn(self, place: int) -> bool:
        """Whether a wanted gather is the next one, after skipping any that the route has evidently left out.

        One unit out of turn says little: a block's norms are defined last and used first, and a tied weight's next
        gather may be a whole model away. Skipping to it would discard gathers that are still needed, so it takes the
        served path. A second unit out of turn, right after, shows that the route has jumped. Then the gathers are
        skipped as far as the earlier of the two.
        """
        if self._strayed is not None and self._strayed != place != self._gathers[0]:
            self._skip_through(min(self._strayed, place - 1))
        self._strayed = None if place == self._gathers[0] else place
        return self._strayed is None

    def _trace_gradient(self, weight: Weight) -> None:
        """Move a unit's reduction to the end. A weight's second gradient starts another, so the first need not wait."""
        unit = weight.unit
        latest = self._traced_reduce.get(unit)
        if latest is None or latest[1].mask & weight.bit:
            key, entry = object(), Reduce(unit.index, 1, weight.bit)
        else:
            key, before = latest
            entry = Reduce(unit.index, before.arrivals + 1, before.mask | weight.bit)
            del self._trace[key]
        self._trace[key], self._traced_reduce[unit] = entry, (key, entry)

    def _skip_through(self, place: int) -> None:
        while self._gathers and self._gathers[0] <= place:
            self._gathers_of[self._unit_at(self._gathers.popleft())].popleft()

    def _is_ready(self) -> bool:
        """Whether the next reduction's gradients have all arrived, and nothing that is needed lies before it."""
        place = next(iter(self._reduces), -1)
        return self._has_all(place) and (place == self.issued or self._awaits_a_needless_gather(place))

    def _has_all(self, place: int) -> bool:
        return place in self._arrivals and self._arrivals[place] >= self._reduces[place].arrivals

    def _awaits_a_needless_gather(self, place: int) -> bool:
        """A unit that has all its gradients is done with its weights, even if it never read them, like an embedding."""
        index, _, mask = self._reduces[place]
        if not self._gathers or self._gathers[0] > place or self._is_fenced_off(place):
            return False
        return self._unit_at(self._gathers[0]) == index and mask.bit_count() == len(self._units[index].weights)

    def _issue_ready(self) -> None:
        while self._is_ready():
            if (place := next(iter(self._reduces))) > self.issued:
                self._skip_through(self._gathers[0])
            self._issue_through(place)

    def _next_is_prefetched(self) -> bool:
        if not self._gathers or self._is_fenced_off(self._gathers[0]):
            return False
        return self._units[self._unit_at(self._gathers[0])].placement.prefetch

    def _is_fenced_off(self, place: int) -> bool:
        return bool(self._fences) and place > self._fences[0]

    def _unit_at(self, place: int) -> int:
        return cast(Gather, self._order[place]).unit

    def _issue_through(self, last: int, wanted: int | None = None) -> None:
        while self.issued <= last:
            place, self.issued = self.issued, self.issued + 1
            entry = self._order[place]
            if isinstance(entry, Gather):
                self._issue_gather(place, self._units[entry.unit], place == wanted)
            elif isinstance(entry, Reduce):
                self._issue_reduce(place, self._units[entry.unit], entry.mask)

    def _issue_gather(self, place: int, unit: Unit, is_wanted: bool) -> None:
        if len(self._gathering) >= LIMITS.gathers_in_flight:
            self._discard_oldest_gather()
        self._gathering[place] = self._transport.start_gather(unit.stores)
        if not (is_wanted or (unit.placement.prefetch and self._overlaps)):
            self._discard_gather(place)
        self._read_ahead(place + 1)

    def _read_ahead(self, start: int) -> None:
        """A gather cannot start until its shards have been read, so a disk gets the time of one more unit for that."""
        places = (place for place in range(start, len(self._order)) if isinstance(self._order[place], Gather))
        if (place := next(places, None)) is not None:
            self._transport.read_ahead(self._units[self._unit_at(place)])

    def _issue_reduce(self, place: int, unit: Unit, mask: int) -> None:
        del self._reduces[place]
        self._arrivals.pop(place, None)
        self._reduces_of[unit.index].popleft()
        # Finishing a reduction may involve replicas, so it happens at the same place on every rank.
        if len(self._reducing) >= LIMITS.reduces_in_flight:
            self._reducing.popleft()()
        self._reducing.append(self._transport.start_reduce([weight for weight in unit.weights if weight.bit & mask]))
        if not unit.placement.prefetch:
            self._finish_reductions()
        elif not self._overlaps:
            self._transport.hurry_reduces()

    def _finish_reductions(self) -> None:
        while self._reducing:
            self._reducing.popleft()()

    def _discard_oldest_gather(self) -> None:
        self._discard_gather(next(iter(self._gathering)))

    def _discard_gather(self, place: int) -> None:
        with contextlib.suppress(torch.OutOfMemoryError):  # in unpacking what nobody will read
            self._gathering.pop(place)()
