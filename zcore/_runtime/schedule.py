"""One pass, forward or backward: the collectives that all ranks issue in one order, whatever their own routes."""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from zcore._runtime.units import Unit, Weight
from zcore._strategies.sharding import Wait
from zcore._tensors.sharded import ShardedTensor

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

Entry = list[int]
"""`[unit]` gathers a unit. `[unit, arrivals, mask]` reduces the weights in the mask, after that many gradients."""

_GATHERS_IN_FLIGHT = 2
_REDUCES_IN_FLIGHT = 2
_HELD_BACK = 1  # finished units that may wait for an unfinished one ahead of them in the schedule


def _in_order_of_issue(schedule: Sequence[Entry]) -> list[Entry]:
    """Move each gather up to where the one before it is used, which is all there is to prefetching."""
    ahead = deque(entry for entry in schedule if len(entry) == 1)
    order = [ahead.popleft()] if ahead else []
    for entry in schedule:
        if len(entry) > 1:
            order.append(entry)
        elif ahead:
            order.append(ahead.popleft())
    return order


class Pass:
    """A rank discards the gathers that it does not need and reduces zeros where it has no gradient.

    What it needs besides takes the served path. With an empty schedule, that is everything.
    """

    def __init__(self, runtime: "Runtime", schedule: Sequence[Entry]) -> None:
        self._runtime = runtime
        self._order = _in_order_of_issue(schedule)
        self._issued = 0
        self._gathers = deque(place for place, entry in enumerate(self._order) if len(entry) == 1)  # not yet used
        self._gathers_of: defaultdict[int, deque[int]] = defaultdict(deque)
        for place in self._gathers:
            self._gathers_of[self._order[place][0]].append(place)
        self._reduce_of = {entry[0]: place for place, entry in enumerate(self._order) if len(entry) > 1}
        self._gathering: dict[int, tuple[list[ShardedTensor], Wait]] = {}
        self._reducing: deque[Wait] = deque()
        self._ready: set[int] = set()
        self._strayed = False
        self._trace: dict[object, Entry] = {}  # in order of use; a unit's reduce moves to its latest gradient

    def start(self) -> None:
        if self._gathers:
            with self._runtime.joint_work("the first weights of a pass"):
                self._issue_through(self._gathers[0])

    def take(self, unit: Unit) -> list[torch.Tensor] | None:
        """A unit's whole weights, if the schedule has them."""
        self._trace[object()] = [unit.index]
        places = self._gathers_of[unit.index]
        if not places:
            return None
        # One read out of turn says little: a block's norms are defined last and used first. Two mean a jump.
        self._strayed = places[0] != self._gathers[0] and not self._strayed
        if self._strayed:
            return None
        place = places[0]
        while self._gathers and self._gathers[0] <= place:
            self._gathers_of[self._order[self._gathers.popleft()][0]].popleft()
        with self._runtime.joint_work(f"the weights of {unit.name}"):
            self._issue_through(self._gathers[0] if self._gathers else place)
            self._issue_ready()
            if place not in self._gathering:
                return None
            tensors, wait = self._gathering.pop(place)
            wait()
        return [tensor.payload for tensor in tensors]

    def gradient_arrived(self, weight: Weight) -> None:
        unit = weight.unit
        _, arrivals, mask = self._trace.pop(unit, (0, 0, 0))
        self._trace[unit] = [unit.index, arrivals + 1, mask | weight.bit]
        place = self._reduce_of.get(unit.index, -1)
        if place < self._issued or not self._order[place][2] & weight.bit:
            self._runtime.gradients.deliver(weight)
        elif arrivals + 1 >= self._order[place][1]:
            self._ready.add(place)
            with self._runtime.joint_work(f"the gradients of {unit.name}"):
                if len(self._ready) > _HELD_BACK + 1:
                    self._issue_through(min(self._ready))
                self._issue_ready()

    def finish(self) -> list[Entry]:
        """Issue and complete the rest. Returns the schedule that would have suited this rank."""
        if self._order:
            with self._runtime.joint_work("the end of a pass"):
                self._issue_through(len(self._order) - 1)
                while self._gathering:
                    self._discard_oldest_gather()
                while self._reducing:
                    self._reducing.popleft()()
        return list(self._trace.values())

    def _issue_ready(self) -> None:
        while self._issued in self._ready:
            self._issue_through(self._issued)

    def _issue_through(self, last: int) -> None:
        runtime = self._runtime
        while self._issued <= last:
            place, self._issued = self._issued, self._issued + 1
            entry = self._order[place]
            unit = runtime.units[entry[0]]
            if len(entry) == 1:
                if len(self._gathering) >= _GATHERS_IN_FLIGHT:
                    self._discard_oldest_gather()
                tensors = [store.in_transit() for store in unit.stores]
                wait = runtime.sharding.start_gather(tensors, unit.holders.group, runtime.pool.empty)
                self._gathering[place] = tensors, wait
            else:
                # Finishing a reduce may involve replicas, so it happens at the same place on every rank.
                if len(self._reducing) >= _REDUCES_IN_FLIGHT:
                    self._reducing.popleft()()
                self._ready.discard(place)
                self._reducing.append(runtime.gradients.start_reduce([w for w in unit.weights if w.bit & entry[2]]))

    def _discard_oldest_gather(self) -> None:
        _, wait = self._gathering.pop(next(iter(self._gathering)))
        wait()
