"""Watches one rank: measures its first step, and makes room whenever memory runs short."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

import zcore
from zcore import format_size
from zcore_gemini._culprits import Culprits, calling_line
from zcore_gemini._gauge import Gauge
from zcore_gemini._meters import LiveBytes
from zcore_gemini._retry import checkpoint
from zcore_gemini._route import Route, Stop
from zcore_gemini._sizes import is_only_a_view, size_of_results
from zcore_gemini._stats import MemStatsCollector

_LONGEST = 1 << 16  # periods that are remembered, where no step ever comes
_MEASURED = 16  # uses of each unit that are measured in one step
_NOTABLE = 256  # a tensor that takes one part in this many of the device may be named in an error
_FIRST_TO_GO = ("gathered", "weights", "optimizer", "gradients")  # among parts that are needed at the same time


class BudgetError(zcore.ZcoreError, torch.OutOfMemoryError):
    """Code that searches for a batch size knows it as torch's error."""


class Offer(NamedTuple):
    """An activation that could leave the device."""

    unit: int
    """Backward needs it with this unit's gradients."""
    beats_a_transfer: bool
    """Whether having it again costs less than moving as many bytes away and back."""
    evict: Callable[[], int]
    """Returns the bytes that it freed."""


class _Part(NamedTuple):
    """One of a unit's that is on the device."""

    unit: int
    name: str
    size: int


class Activations(Protocol):
    """What competes with the units' parts for the device."""

    def next_to_go(self) -> Offer | None: ...


class MemoryWatcher(zcore.Watcher):
    """The `zcore.Watcher` of every placement in this package."""

    def __init__(self, memory: zcore.Memory, evicts: bool, guards: bool) -> None:
        """One that `evicts` does so in the measuring step. One that `guards` does so in later steps too."""
        self.stats = MemStatsCollector(memory)
        self.measuring = True
        self.route = Route([])
        self._memory, self._evicts, self._guards = memory, evicts, guards
        self._device = memory.device
        self._meter = self.stats._meters["device"]
        self._counters = [meter for meter in set(self.stats._meters.values()) if isinstance(meter, LiveBytes)]
        self.gauge = Gauge(memory, self._meter)
        self.activations: Activations | None = None
        self.is_needed = False
        """Whether the activation strategy wants this pass guarded."""
        self.shortages = 0
        """How often room has had to be made."""
        self.unit = 0
        """That of the present period."""
        self._culprits = Culprits(self._device, self.gauge.capacity // _NOTABLE)
        self._units = 0
        self._unplaced = 0  # what the placement has set aside on the device
        self._room = math.inf  # the most that the device has proved to have for that and the shards
        self._overhead: int | None = None
        self._stops: list[Stop] = []
        self._placed_for = self.route.stops
        self._now, self._module = 0, ""
        self._evicted = self._ran_out = self._exhausted = self._failed = self._is_evicting = self._is_outdated = False
        self._excess = 0  # where the budget is kept by counting: any overrun that could not be refused at once

    @property
    def intercepts(self) -> bool:  # type: ignore[override]
        return self.measuring or self.is_needed or (self._guards and not (self._exhausted and self._memory.enforced))

    def expect(self, units: int) -> None:
        """A further model is measured afresh."""
        if units != self._units:
            self._units, self.measuring, self.route = units, True, Route.there_and_back(units)
            self.stats._restart()

    def adopt(self, unplaced: int, anything_to_evict: bool) -> None:
        self._unplaced, self._exhausted, self._placed_for = unplaced, not anything_to_evict, self.route.stops
        self.stats._count_holdings()

    def reserved(self) -> Mapping[str, int]:
        overhead, needs = self._memory.overhead(), self.stats._needs
        if self._overhead is None:
            self._overhead = overhead
            self.gauge.overhead = overhead * (self._device.type == "cpu")
        host = max(overhead, self._overhead + needs["host"])
        if self.measuring:
            return {"host": host}
        device = host if self._device.type == "cpu" else needs["device"]
        device = int(max(device, self._memory.capacities["device"] - self._room))
        if self.activations is not None:
            # They took what room there was, and can do with less.
            device = min(device, max(self.gauge.capacity - self._unplaced - self._immovable(), self.gauge.overhead))
        return {"device": device, "host": device if self._device.type == "cpu" else host}

    def enter(self, period: zcore.Period) -> None:
        self._refuse_excess()
        stop = period.unit, period.backward
        self._now, self._module = self.route.find(stop, self._now), period.module
        self.unit = period.unit
        if len(self._stops) < _LONGEST:
            self._stops.append(stop)
        # An evaluation that comes first must leave room for the training pass.
        share = 2 if period.backward or torch.is_grad_enabled() else 1
        if self.measuring and len(self.stats.periods) < _MEASURED * share * self._units:
            self.stats._enter(period)
        elif self.measuring:
            self.stats._stop()
        if self.intercepts and not self._memory.enforced:
            self._admit(0)

    def before_step(self) -> bool:
        stops, self._stops, self._now, self._module = self._stops, [], 0, ""
        # A route that is taken once may be chance. One that is taken twice running is the new order.
        settled = stops == self.route.stops != self._placed_for
        self.route = Route(stops) if stops else self.route
        self._refuse_excess()
        if self.measuring:
            self.stats._stop()
            if self._ran_out:
                self._room = min(self._room, max(self.stats._highest - self.stats._needs["device"], 0))
        elif self._evicted:
            self._room = min(self._room, self._unplaced + sum(self._memory.placed("device").values()))
        changed = self.measuring or self._evicted or (settled and self._evicts)
        self.measuring = self._evicted = self._ran_out = False
        if self._is_outdated and not changed:
            self._measure_again()
        return changed

    def measure_the_next_step(self) -> None:
        """What earlier steps needed no longer holds. It matters only if they pushed something off the device."""
        self._is_outdated = self._evicts and (self._room < math.inf or self.stats._highest > self.gauge.capacity // 2)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inner: zcore.Watcher | None = None) -> Any:
        """`inner` is another plugin's watcher, which then runs the operator."""

        def call() -> Any:
            return op(*args, **kwargs) if inner is None else inner.run(op, args, kwargs)

        if is_only_a_view(op):
            return call()
        expected = 0
        if self._device.type == "cpu":
            if expected := size_of_results(op, args, kwargs):
                self._admit(expected, may_refuse=True)
            result = call()
        else:
            undo = self._persist(lambda: checkpoint(op, args, kwargs, self._device), lambda: None)
            result = call() if undo is None else self._persist(call, undo)
        self._culprits.note(op, result)
        if self.measuring:
            for counter in self._counters:
                if counter is not self._meter:
                    counter.note_result(op, result)
        if isinstance(self._meter, LiveBytes):
            before = self._meter.used()
            self._meter.note_result(op, result)
            if self._meter.used() - before > expected:
                self._admit(0)
        return result

    def expect_tensor(self, size: int) -> None:
        """Memory is about to be allocated where no operator of this thread shows it."""
        if self._device.type == "cpu":
            self._admit(size, may_refuse=True)

    def has_a_refuge(self) -> bool:
        return self._refuge(1) is not None

    def make_room(self, size: int, only_activations: bool = False) -> bool:
        """Evict until that many more bytes fit. Returns whether they do."""
        while (lacking := self.gauge.lacks(size)) and self._free(lacking, only_activations):
            if self._memory.enforced:
                return True  # the allocator's figures lag until the copies have ended
        return not lacking

    def movable(self) -> int:
        """The bytes of the units' parts that could still leave the device."""
        placed = self._memory.placed("device") if self._evicts and not self._exhausted else {}
        return sum(size for (_, part), size in placed.items() if self._destination(part, size) is not None)

    def _immovable(self) -> int:
        stays = not self._evicts or not self.has_a_refuge()
        return sum(size for (_, part), size in self._memory.placed("device").items() if part != "gathered") * stays

    def _persist(self, action: Callable[[], Any], undo: Callable[[], None]) -> Any:
        while True:
            try:
                return action()
            except torch.OutOfMemoryError as error:
                self._ran_out, asked = True, _size_asked_for(error)
                if not self._free(max(self.gauge.lacks(asked), 1)):
                    raise self._too_small(self.gauge.used(), asked) from error
            undo()

    def _admit(self, size: int, may_refuse: bool = False) -> None:
        """Where no allocator refuses, there must be room for an operator's results before it runs."""
        if self._is_evicting or self.make_room(size) or not self.gauge.would_exceed(size):
            return
        if may_refuse and not self._memory.busy:
            raise self._too_small(max(self.gauge.used(), self.gauge.capacity + 1 - size), size)
        self._excess = max(self._excess, self.gauge.used() + size - self.gauge.capacity, 1)

    def _refuse_excess(self) -> None:
        """This waits for a moment at which no transfer is half done."""
        if self._failed:
            self._start_over()
        if (excess := self._excess) > 0:
            raise self._too_small(self._memory.capacities["device"] + excess)

    def _free(self, size: int, only_activations: bool = False) -> bool:
        """Evict that many bytes, or all that can go. Returns whether there was anything.

        Activations that are cheap to recompute go first. The rest cost a transfer, as the units' parts do, so among
        all of those the one that is needed furthest ahead goes first.
        """
        if self._is_evicting:
            return False
        self.shortages += 1
        self._is_evicting, freed, parts = True, 0, list[_Part]() if only_activations else None
        try:
            while freed < size:
                offer = self.activations.next_to_go() if self.activations is not None else None
                if parts is None and not (offer and offer.beats_a_transfer):
                    parts = self._parts_in_order()
                if offer and (offer.beats_a_transfer or not parts or self._goes_before(offer, parts[-1])):
                    freed += offer.evict()
                elif not parts:
                    return freed > 0 or (not only_activations and self._release())
                elif self._evict(parts.pop()):
                    return True  # it may not have been made yet, so what it freed has to be measured
            return True
        finally:
            self._is_evicting = False

    def _parts_in_order(self) -> list[_Part]:
        """The first to go is the last."""
        placed = self._memory.placed("device") if self._evicts and not self._exhausted else {}
        return [_Part(*key, placed[key]) for key in sorted(placed, key=self._urgency, reverse=True)]

    def _goes_before(self, offer: Offer, part: _Part) -> bool:
        route, now = self.route, self._now
        return route.next_use(offer.unit, "gradients", now) > route.next_use(part.unit, part.name, now)

    def _evict(self, part: _Part) -> bool:
        if (tier := self._destination(part.name, part.size)) is None:
            return False
        with self.stats._holdings_change():
            self._memory.evict(part.unit, part.name, tier)
        self._evicted = True
        return True

    def _release(self) -> bool:
        self._exhausted = True
        with self.stats._holdings_change():
            return self._memory.release()

    def _destination(self, part: str, size: int) -> str | None:
        return "device" if part == "gathered" and self._device.type == "cpu" else self._refuge(size)

    def _urgency(self, item: tuple[int, str]) -> tuple[float, int, int]:
        unit, part = item
        return -self.route.next_use(unit, part, self._now), _FIRST_TO_GO.index(part), unit

    def _refuge(self, size: int) -> str | None:
        """The nearest other tier that has room."""
        memory = self._memory
        for tier, capacity in memory.capacities.items():
            taken = (self._overhead or 0) + self.stats._needs["host"] if tier == "host" else 0
            if tier != "device" and not (tier == "host" and self._device.type == "cpu"):  # noqa: SIM102
                if taken + sum(memory.placed(tier).values()) + size <= capacity:
                    return tier
        return None

    def _start_over(self) -> None:
        """A batch that was refused says nothing of the ones that follow it."""
        self._failed = self._ran_out = self._evicted = False
        self._now = self._excess = 0
        self._stops = []
        self._measure_again()

    def _measure_again(self) -> None:
        self._room, self.measuring, self._is_outdated = math.inf, True, False
        self.stats._restart(forget=True)

    def _too_small(self, used: int, asked: int = 0) -> BudgetError:
        memory, self._failed = self._memory, True
        held = memory.holdings("device")
        parts = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.masters + held.states}
        parts["the process itself"] = self.gauge.overhead
        parts["activations and buffers"] = max(used - sum(parts.values()), 0)
        parts["the next tensor"] = asked
        total, capacity = sum(parts.values()), memory.capacities["device"]
        subject = f"{memory.setting('device')} is too small" if total > capacity else "The device ran out of memory"
        listing = "; ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        sentences = [
            f"{subject}: {self._module or 'the step'} needs at least {format_size(total)} ({listing}), with nothing "
            "left to evict."
        ]
        if asked:
            sentences.append(f"The next tensor is from {calling_line()}.")
        if largest := self._culprits.describe():
            sentences.append(f"The largest that are alive: {largest}.")
        sentences.append(f"Give it more, or use {self._remedies()}. `zcore plan` shows what would fit.")
        return BudgetError(" ".join(sentences))

    def _remedies(self) -> str:
        if self.activations is None:
            return 'activations="auto", a smaller batch, a smaller unit_size or more ranks'
        if not self.has_a_refuge():
            return 'a disk (offload="nvme"), a smaller batch or shorter sequences'
        return "a smaller batch, shorter sequences or a smaller unit_size"


def _size_asked_for(error: torch.OutOfMemoryError) -> int:
    """Only its text has that. It is 0 for an allocator that words it otherwise."""
    asked = re.search(r"(?:asked for|to allocate) ([\d.]+ ?\w+)", str(error))
    return zcore.parse_size("", asked[1].replace("bytes", "B")) if asked else 0
