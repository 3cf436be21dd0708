"""The three placements. Each measures the first step, and overlaps transfers afterwards as far as there is room."""

import abc
from collections.abc import Sequence

import zcore
from zcore import Budget, UnitInfo, UnitPlacement
from zcore_gemini._arrange import (
    PARTS,
    SPARE,
    Arrangement,
    best_of,
    by_urgency,
    choices_to_prefetch,
    fill_the_device,
    size_of,
    spill,
)
from zcore_gemini._route import Route
from zcore_gemini._stats import MemStatsCollector
from zcore_gemini._watcher import MemoryWatcher


class _Policy(zcore.PlacementStrategy):
    """With no engine, `place` answers for the steps after the first, and takes the activations from the budget."""

    planned_route: Route | None = None
    """With no engine, it stands for the measured one."""
    _evicts = _guards = False
    _watcher: MemoryWatcher | None = None

    @property
    def stats(self) -> MemStatsCollector:
        if self._watcher is None:
            raise zcore.ZcoreError("A placement has statistics only once it is an engine's. Pass it to zcore.launch.")
        return self._watcher.stats

    def watch(self, memory: zcore.Memory) -> MemoryWatcher:
        self._watcher = MemoryWatcher(memory, self._evicts, self._guards)
        return self._watcher

    def place(self, units: Sequence[UnitInfo], budget: Budget) -> list[UnitPlacement]:
        watcher = self._watcher
        if watcher is not None:
            watcher.expect(len(units))
        route = (self.planned_route or Route.there_and_back(len(units))) if watcher is None else watcher.route
        measuring = watcher is not None and watcher.measuring
        # Until it is measured, guess that the largest unit needs as much again for its activations.
        headroom = 2 * max((unit.gathered + unit.whole_gradients for unit in units), default=0) * measuring
        if not (measuring or budget.device_is_host):
            headroom = budget.capacities["device"] // SPARE
        choices = [set[int]()] if measuring else choices_to_prefetch(units, budget)
        plans = [Arrangement(units, budget, prefetched, headroom) for prefetched in choices]
        for plan in plans:
            self._arrange(plan, route, measuring)
        placements = best_of(plans, route).placements()
        if watcher is not None:  # the engine's own call may not reach a watcher that another plugin wraps
            watcher.note_placements(units, placements, budget)
        return placements

    @abc.abstractmethod
    def _arrange(self, plan: Arrangement, route: Route, measuring: bool) -> None: ...


class StaticPlacement(_Policy):
    """These fractions of the shards stay on the device, in whole units, and the rest waits on the host."""

    def __init__(
        self, weights: float = 1.0, optimizer: float = 0.0, gradients: float | None = None, gathered: float = 0.0
    ) -> None:
        gradients = optimizer if gradients is None else gradients
        self._fractions = {"weights": weights, "gradients": gradients, "optimizer": optimizer, "gathered": gathered}
        for name, value in self._fractions.items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
                raise zcore.ZcoreError(f'placement "static": {name}={value!r} is not valid. Give a number from 0 to 1.')

    def _arrange(self, plan: Arrangement, route: Route, measuring: bool) -> None:
        for part in PARTS:
            staying = self._share(plan.units, part)
            for index in range(len(plan.units)):
                plan.put(index, [part], "device" if index in staying else "host")
        for index in () if measuring else self._share(plan.units, "gathered"):
            plan.keep_gathered(index)

    def _share(self, units: Sequence[UnitInfo], part: str) -> set[int]:
        """The last units, whose weights backward needs first."""
        # Gradients are measured as the optimizer's state is, so that equal fractions choose the same units.
        sizes = [size_of(unit, "gradients" if part == "optimizer" else part) for unit in units]
        left, chosen = round(sum(sizes) * self._fractions[part]), set()
        for index in reversed(range(len(units)) if self._fractions[part] else ()):
            if sizes[index] <= left:
                left -= sizes[index]
                chosen.add(index)
        return chosen


class HostPlacement(StaticPlacement):
    """All shards wait on the host between uses."""

    def __init__(self) -> None:
        super().__init__(weights=0.0)


class AutoPlacement(_Policy):
    """What fits beside the activations stays on the device. With `guard`, it makes way when they grow."""

    default_activations = "auto"
    _evicts = True

    def __init__(self, guard: bool = True) -> None:
        if not isinstance(guard, bool):
            raise zcore.ZcoreError(f'placement "auto": guard={guard!r} is not valid. Use true or false.')
        self._guards = guard

    def watch(self, memory: zcore.Memory) -> MemoryWatcher:
        memory.keep_margin()
        return super().watch(memory)

    def _arrange(self, plan: Arrangement, route: Route, measuring: bool) -> None:
        order = by_urgency(len(plan.units), route)
        if not plan.budget.device_is_host:
            for index in order if measuring else ():
                plan.put_if_it_fits(index, ["weights"], "device")
            if not measuring or sum(plan.size(index, PARTS) for index in order) <= plan.room["device"]:
                fill_the_device(plan, route)
        spill(plan, route)
        for index in () if measuring else order:
            if plan.tiers[index, "weights"] == "device" and plan.gathering_cost(index) <= plan.room["device"]:
                plan.keep_gathered(index)
        for index in () if measuring else order:
            plan.keep_gradients_if_they_fit(index)
