"""Watches one rank: measures its first step, and makes room whenever memory runs short."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import zcore
from zcore_gemini._arrange import PARTS, SPARE, always_whole, can_make_way, for_overlap, share_of_activations
from zcore_gemini._culprits import Culprits
from zcore_gemini._evictor import Evictor, Shards
from zcore_gemini._gauge import Gauge
from zcore_gemini._meters import LiveBytes
from zcore_gemini._refusal import BudgetError, refusal, size_asked_for
from zcore_gemini._retry import checkpoint, leaves_no_trace
from zcore_gemini._route import Route, Stop
from zcore_gemini._scratch import size_of_scratch
from zcore_gemini._sizes import is_left_unwritten, is_only_a_view, size_of_decoded, size_of_results
from zcore_gemini._stats import MemStatsCollector, bytes_of

_LONGEST = 1 << 16  # periods that are remembered, where no step ever comes
_MEASURED = 16  # uses of each unit that are measured in one step
_DOUBT = 2  # room is made for this many times the estimate of a kernel's scratch, if there is that much
_NOTABLE = 256  # a tensor that takes one part in this many of the device may be named in an error


class MemoryWatcher(zcore.Watcher):
    """The `zcore.Watcher` of every placement in this package."""

    sees_views = False

    def __init__(self, memory: zcore.Memory, evicts: bool, guards: bool) -> None:
        """One that `evicts` does so in the measuring step. One that `guards` does so in later steps too."""
        self.stats = MemStatsCollector(memory)
        self.measuring = True
        self.route = Route([])
        self._memory, self._evicts, self._guards = memory, evicts, guards
        self._device, self._on_the_host = memory.device, memory.device.type == "cpu"
        self._meter = self.stats._meters["device"]
        self._counters = [meter for meter in set(self.stats._meters.values()) if isinstance(meter, LiveBytes)]
        self.gauge = Gauge(memory, self._meter)
        self.evictor = Evictor(memory, self.stats, moves_parts=evicts)
        self.stats._recomputable = self.evictor.recomputable
        self.is_needed = False
        """Whether the activation strategy wants this pass guarded."""
        self._fits_only_guarded = False  # whether a measured step needed room that no placement can leave it
        self._is_familiar = False  # whether all passes of this step are known to fit
        self._step_is_over = self._is_the_longest = False
        self.unit = 0
        """That of the present period."""
        self.refusals = 0
        """How often it has raised the error for a budget."""
        self._culprits = Culprits(self._device, self.gauge.capacity // _NOTABLE)
        self._growth_inside = Counter[Any]()  # by operator
        self._units = 0
        self._unplaced = 0  # what the placement has set aside on the device
        self._without_overlap = 0  # what it would set aside if no transfer overlapped computation
        self._with_overlap = 0  # and if all did
        self._offloaded: Mapping[int, str] = {}  # the tier that the offload keeps each unit's state in
        self._room = math.inf  # the most that the device has proved to have for that and the shards
        self._overhead: int | None = None
        self._stops: list[Stop] = []
        self._placed_for = self.route.stops
        self._now, self._module = 0, ""
        self._ran_out = self._failed = self._is_outdated = False
        self._excess = 0  # where the budget is kept by counting: any overrun that could not be refused at once

    @property
    def intercepts(self) -> bool:  # type: ignore[override]
        has_nothing_to_do = self.evictor.is_out_of_parts and self._memory.enforced
        return self.measuring or self.is_needed or self._fits_only_guarded or (self._guards and not has_nothing_to_do)

    def begin_pass(self, is_known_to_fit: bool, is_the_longest: bool) -> None:
        """The activation strategy tells whether a pass like this one has fitted before, and if any was as long."""
        self.is_needed, self._is_the_longest = not is_known_to_fit, is_the_longest
        self._is_familiar = is_known_to_fit and (self._is_familiar or self._step_is_over)
        self._step_is_over = False

    def rests(self) -> bool:
        return self._is_familiar and not (self.measuring or self.is_needed) and self.gauge.has_room_to_spare()

    def expect(self, units: int) -> None:
        """A further model is measured afresh."""
        if units != self._units:
            self._units, self.measuring, self.route = units, True, Route.there_and_back(units)
            self.stats._restart()

    def note_placements(
        self, units: Sequence[zcore.UnitInfo], placements: Sequence[zcore.UnitPlacement], budget: zcore.Budget
    ) -> None:
        prefetched = [unit for unit, placement in zip(units, placements, strict=True) if placement.prefetch]
        self._without_overlap = always_whole(units, budget.stage)
        self._with_overlap = self._without_overlap + for_overlap(units, budget)
        self._unplaced = self._without_overlap + for_overlap(prefetched, budget)
        self._offloaded, self._placed_for = budget.state_tiers(units), self.route.stops
        self.evictor.is_out_of_parts = not (self._evicts and any(can_make_way(each, budget) for each in placements))
        self._is_familiar = False
        self.stats._count_holdings()

    def reserved(self) -> Mapping[str, int]:
        overhead, needs = self._memory.overhead(), self.stats._needs
        if self._overhead is None:
            self._overhead = self.evictor.overhead = overhead
            self.gauge.overhead = overhead * self._on_the_host
        host = max(overhead, self._overhead + needs["host"])
        if self.measuring:
            return {"host": host}
        if self._on_the_host:
            device = host
        else:
            device = share_of_activations(needs["device"], self.stats._least, self.gauge.capacity, self._wanted())
        device = int(max(device, self._memory.capacities["device"] - self._room))
        if self.evictor.activations is not None:
            # They took what room there was, and can do with less.
            most = self.gauge.capacity - self._unplaced - max(self.evictor.immovable(), self._state_in_memory())
            device = min(device, max(most, self.gauge.overhead))
            self.evictor.shortages += device < needs["device"]  # so a pass that has fitted may not do so again
        return {"device": device, "host": device if self._on_the_host else host}

    def enter(self, period: zcore.Period) -> None:
        self._refuse_excess()
        stop = period.unit, period.backward
        self._now, self._module = self.route.find(stop, self._now), period.module
        is_another_unit, self.unit = period.unit != self.unit, period.unit
        if len(self._stops) < _LONGEST:
            self._stops.append(stop)
        # An evaluation that comes first must leave room for the training pass.
        share = 2 if period.backward or torch.is_grad_enabled() else 1
        if self.measuring and len(self.stats.periods) < _MEASURED * share * self._units:
            if self.stats.periods:  # each of which resets the peak
                self.gauge.note_the_peak()
            self.stats._enter(period)
        elif self.measuring:
            self.stats._stop()
        if self.intercepts and not self._memory.enforced:
            if is_another_unit:
                self.gauge.look_again()  # native code may have allocated
            self._admit(0)

    def before_step(self) -> bool:
        stops, self._stops, self._now, self._module = self._stops, [], 0, ""
        self._step_is_over = True
        self.gauge.note_the_peak()
        # A route that is taken once may be chance. One that is taken twice running is the new order.
        settled = stops == self.route.stops != self._placed_for
        self.route = Route(stops) if stops else self.route
        self._refuse_excess()
        was_short = self.evictor.has_moved_a_part or self.evictor.has_stopped_overlap
        if self.measuring:
            self.stats._stop()
            self._fits_only_guarded |= self.evictor.has_released
            if self._ran_out:
                self._room = min(self._room, max(self.stats._highest - self.stats._least, 0))
        elif was_short:
            if self.evictor.has_stopped_overlap:
                self._unplaced = self._without_overlap
            self._room = min(self._room, self._unplaced + sum(self._memory.placed("device").values()))
        changed = self.measuring or was_short or (settled and self._evicts)
        self.measuring = False
        self._forget_shortages()
        if self._is_outdated and not changed:
            self._measure_again()
        return changed

    def measure_the_next_step(self) -> None:
        """What earlier steps needed no longer holds. It matters only if they pushed something off the device."""
        self._is_outdated = self._evicts and (self._room < math.inf or self.stats._highest > self.gauge.capacity // 2)

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], inner: zcore.Watcher | None = None) -> Any:
        """`inner` is another plugin's watcher, which then runs the operator."""
        call = (
            functools.partial(op, *args, **kwargs) if inner is None else functools.partial(inner.run, op, args, kwargs)
        )
        if is_only_a_view(op):
            return call()
        expected = 0
        if self._on_the_host:
            expected = self._make_room_for(op, args, kwargs)
            result = call()
            if expected and is_left_unwritten(op) and not self._memory.busy:
                self.gauge.make_resident(result)
        elif leaves_no_trace(op):
            result = self._persist(call)
        else:
            undo = self._persist(lambda: checkpoint(op, args, kwargs, self._device))
            result = self._run_once(op, call) if undo is None else self._persist(call, undo)
        self._culprits.note(op, result)
        if self.measuring and not self.evictor.is_at_work:  # activations take only what room the host has left
            for counter in self._counters:
                if counter is not self._meter:
                    counter.note_result(op, result)
        if isinstance(self._meter, LiveBytes):
            before = self._meter.used()
            self._meter.note_result(op, result)
            if self._meter.used() - before > expected:
                self._admit(0)
        return result

    def promised_to_shards(self) -> int:
        """The free bytes of an accelerator that shards and transfers would take: those elsewhere, or yet to be made."""
        if self._on_the_host or not self._evicts:
            return 0
        present = bytes_of(self._memory.holdings("device").placed)
        return max(self._wanted() - present, 0) + self.gauge.capacity // SPARE

    def expect_tensor(self, size: int) -> None:
        """Memory is about to be allocated where no operator of this thread shows it."""
        if self._on_the_host:
            self._admit(size, may_refuse=True)

    def make_room(self, size: int, only_activations: bool = False) -> bool:
        """Evict until that many more bytes fit. Returns whether they do."""
        while (lacking := self.gauge.lacks(size)) and self._free(lacking, only_activations):
            if self._memory.enforced:
                return True  # the allocator's figures lag until the copies have ended
        return not lacking

    def allow_for(self, size: int, only_activations: bool = False) -> None:
        """Make what room there is for a guess, which is no ground to refuse anything."""
        if not self.make_room(size, only_activations):
            self._memory.has_room(size)  # which gives what has been evicted back to the system

    def _free(self, size: int, only_activations: bool = False) -> bool:
        is_placed_for = self._memory.enforced and not (self.measuring or self._is_the_longest)
        shards = Shards.LAST if is_placed_for else Shards.IN_TURN
        return self.evictor.free(size, self._next_use, Shards.NEVER if only_activations else shards)

    def _make_room_for(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
        """Or refuse the operator, on the CPU. Returns the bytes of its results."""
        results = size_of_results(op, args, kwargs)
        scratch = size_of_scratch(op, args, kwargs, results) if self.gauge.overhead else 0
        if guess := max(size_of_decoded(op, args), scratch and results + _DOUBT * scratch):
            self.allow_for(guess)
        if results or scratch:
            self._admit(results + scratch, may_refuse=True)
        return results

    def _run_once(self, op: Any, call: Callable[[], Any]) -> Any:
        """An operator that cannot be run again is first given the room that it took in the measuring step."""
        if size := self._growth_inside[op]:
            self.make_room(size)
        result, growth = self.stats._with_its_growth(call)
        self._growth_inside[op] = max(size, growth)
        return result

    def _persist(self, action: Callable[[], Any], undo: Callable[[], None] = lambda: None) -> Any:
        while True:
            try:
                return action()
            except torch.OutOfMemoryError as error:
                self._ran_out, asked = True, size_asked_for(error)
                if not (self._free(max(self.gauge.lacks(asked), 1)) or self.evictor.give_up()):
                    raise self._too_small(self.gauge.used(), asked) from error
            undo()

    def _admit(self, size: int, may_refuse: bool = False) -> None:
        """Where no allocator refuses, there must be room for an operator's results before it runs."""
        if self.evictor.is_at_work or self.make_room(size) or not self.gauge.would_exceed(size):
            return
        if not self._stops and 0 < size < self.gauge.capacity // _NOTABLE:
            return  # between steps, a full process must still be able to log and to save. The next pass looks again.
        if self.evictor.give_up():
            self._admit(size, may_refuse)
        elif may_refuse and not self._memory.busy:
            raise self._too_small(max(self.gauge.used(), self.gauge.capacity + 1 - size), size)
        else:
            self._excess = max(self._excess, self.gauge.used() + size - self.gauge.capacity, 1)

    def _refuse_excess(self) -> None:
        """This waits for a moment at which no transfer is half done."""
        if self._failed:
            self._start_over()
        if (excess := self._excess) > 0:
            raise self._too_small(self._memory.capacities["device"] + excess)

    def _wanted(self) -> int:
        """The bytes that the placement would take of a device with room to spare, for shards and their transfers."""
        sizes = self._placed_anywhere() if self._evicts else self._memory.placed("device")
        return self._with_overlap + sum(
            size
            for (unit, part), size in sizes.items()
            if part == "weights" or (part in PARTS and unit not in self._offloaded)
        )

    def _state_in_memory(self) -> int:
        """On the CPU, what the offload keeps on the host. Each placement brings it back there."""
        sizes = self._placed_anywhere() if self._on_the_host else {}
        return sum(sizes.get((unit, "optimizer"), 0) for unit, tier in self._offloaded.items() if tier == "host")

    def _placed_anywhere(self) -> Mapping[tuple[int, str], int]:
        return {key: size for tier in self._memory.capacities for key, size in self._memory.placed(tier).items()}

    def _next_use(self, unit: int, part: str) -> float:
        return self.route.next_use(unit, part, self._now)

    def _start_over(self) -> None:
        """A batch that was refused says nothing of the ones that follow it."""
        self._failed = False
        self._forget_shortages()
        self._now = self._excess = 0
        self._stops = []
        self._measure_again()

    def _forget_shortages(self) -> None:
        evictor = self.evictor
        self._ran_out = evictor.has_moved_a_part = evictor.has_stopped_overlap = evictor.has_released = False

    def _measure_again(self) -> None:
        self._room, self.measuring = math.inf, True
        self._is_outdated = self._fits_only_guarded = False
        self.stats._restart(forget=True)
        self._growth_inside.clear()
        self.gauge.forget_the_peak()

    def _too_small(self, used: int, asked: int = 0) -> BudgetError:
        self._failed = True
        self.refusals += 1
        return refusal(self._memory, self.evictor, self._culprits, self._module, self.gauge.overhead, used, asked)
