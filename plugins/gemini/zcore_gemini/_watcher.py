"""Watches one rank: measures its first step, and makes room whenever memory runs short."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import zcore
from zcore import format_size
from zcore_gemini._meters import LiveBytes
from zcore_gemini._retry import checkpoint
from zcore_gemini._route import Route, Stop
from zcore_gemini._stats import MemStatsCollector

_LONGEST = 1 << 16  # periods that are remembered, where no step ever comes
_MEASURED = 16  # uses of each unit that are measured in one step
_LARGE = 1 << 20  # bytes of a new tensor that are worth a look at resident memory
_FIRST_TO_GO = ("gathered", "weights", "optimizer", "gradients")  # among parts that are needed at the same time


class BudgetError(zcore.ZcoreError, torch.OutOfMemoryError):
    """Code that searches for a batch size knows it as torch's error."""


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
        self._units = 0
        self._unplaced = 0  # what the placement has set aside on the device
        self._room = math.inf  # the most that the device has proved to have for that and the shards
        self._overhead: int | None = None
        self._stops: list[Stop] = []
        self._placed_for = self.route.stops
        self._now, self._module = 0, ""
        self._evicted = self._ran_out = self._exhausted = self._failed = False
        self._largest = self._excess = 0  # where the budget is kept by counting: one operator's growth; any overrun

    @property
    def intercepts(self) -> bool:  # type: ignore[override]
        return self.measuring or (self._guards and not (self._exhausted and self._memory.enforced))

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
        host = max(overhead, self._overhead + needs["host"])
        if self.measuring:
            return {"host": host}
        device = host if self._device.type == "cpu" else needs["device"]
        device = int(max(device, self._memory.capacities["device"] - self._room))
        return {"device": device, "host": device if self._device.type == "cpu" else host}

    def enter(self, period: zcore.Period) -> None:
        self._refuse_excess()
        stop = period.unit, period.backward
        self._now, self._module = self.route.find(stop, self._now), period.module
        if len(self._stops) < _LONGEST:
            self._stops.append(stop)
        # An evaluation that comes first must leave room for the training pass.
        share = 2 if period.backward or torch.is_grad_enabled() else 1
        if self.measuring and len(self.stats.periods) < _MEASURED * share * self._units:
            self.stats._enter(period)
        elif self.measuring:
            self.stats._stop()
        if self._evicts and self.intercepts and not self._memory.enforced:
            self._keep_within_the_budget()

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
        return changed

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if self._device.type == "cpu":
            result = op(*args, **kwargs)
        else:
            undo = self._persist(lambda: checkpoint(op, args, kwargs, self._device), lambda: None)
            result = op(*args, **kwargs) if undo is None else self._persist(lambda: op(*args, **kwargs), undo)
        if self.measuring:
            for counter in self._counters:
                if counter is not self._meter:
                    counter.note_result(op, result)
        if isinstance(self._meter, LiveBytes):
            before = self._meter.used()
            self._meter.note_result(op, result)
            if (growth := self._meter.used() - before) > 0:
                self._largest = max(self._largest, growth)
                self._keep_within_the_budget(look=growth >= _LARGE)
        return result

    def _persist(self, action: Callable[[], Any], undo: Callable[[], None]) -> Any:
        while True:
            try:
                return action()
            except torch.OutOfMemoryError as error:
                self._ran_out = True
                if not self._make_room():
                    raise self._too_small(self._meter.used(), str(error)) from error
            undo()

    def _keep_within_the_budget(self, look: bool = True) -> None:
        """Where no allocator refuses, there must be room for the next operator before it runs."""
        limit = self._memory.capacities["device"] - (self._overhead or 0) * (self._device.type == "cpu")

        def is_short() -> bool:
            # Tensors are not all that grows in a process, so the system's own figure is heeded too.
            by_the_system = look and self._device.type == "cpu" and not self._memory.has_room(self._largest)
            return by_the_system or self._meter.used() + self._largest > limit

        while not self._exhausted and is_short() and self._make_room():
            pass
        excess = self._meter.used() - limit
        if excess > self._excess and not (self._device.type == "cpu" and self._overhead and self._memory.has_room(0)):
            self._excess = excess

    def _refuse_excess(self) -> None:
        """This waits for a moment at which no transfer is half done."""
        if self._failed:
            self._start_over()
        if (excess := self._excess) > 0:
            raise self._too_small(self._memory.capacities["device"] + excess)

    def _make_room(self) -> bool:
        """Evict what is needed furthest ahead. Returns whether there was anything."""
        memory, stats = self._memory, self.stats
        stats._fold()
        try:
            placed = memory.placed("device") if self._evicts else {}
            for unit, part in sorted(placed, key=self._urgency):
                tier = (
                    "device" if part == "gathered" and self._device.type == "cpu" else self._refuge(placed[unit, part])
                )
                if tier is not None:
                    memory.evict(unit, part, tier)
                    self._evicted = True
                    return True
            self._exhausted = True
            return memory.release()
        finally:
            stats._rebase() if stats._baselines else stats._count_holdings()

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
        self._now = self._largest = self._excess = 0
        self._stops, self._room, self.measuring = [], math.inf, True
        self.stats._restart(forget=True)

    def _too_small(self, used: int, cause: str = "") -> BudgetError:
        memory, self._failed = self._memory, True
        held = memory.holdings("device")
        parts = {"weights": held.weights, "gradients": held.gradients, "optimizer state": held.masters + held.states}
        parts["the process itself"] = (self._overhead or 0) * (self._device.type == "cpu")
        parts["activations and buffers"] = max(used - sum(parts.values()), 0)
        asked = re.search(r"(?:asked for|to allocate) ([\d.]+ ?\w+)", cause)
        if asked:
            parts["the next tensor"] = zcore.parse_size("", asked[1].replace("bytes", "B"))
        total, capacity = sum(parts.values()), memory.capacities["device"]
        subject = f"{memory.setting('device')} is too small" if total > capacity else "The device ran out of memory"
        listing = "; ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
        return BudgetError(
            f"{subject}: {self._module or 'the step'} needs at least {format_size(total)} ({listing}), with nothing "
            "left to evict. Give it more, or use a smaller batch, activation checkpointing, a smaller unit_size or "
            "more ranks. `zcore plan` shows what would fit."
        )
