"""Lets activations be fitted to the budget under a placement that is not gemini's."""

from collections.abc import Mapping, Sequence
from typing import Any

import zcore
from zcore_gemini._watcher import MemoryWatcher


class Beside(zcore.Watcher):
    """Gemini's watcher makes room. The placement's own, if it has one, goes on deciding where shards are."""

    def __init__(self, own: MemoryWatcher, other: zcore.Watcher | None) -> None:
        self._own, self._other = own, other
        self.sees_views = other is not None and getattr(other, "sees_views", True)  # 0.1 had none

    @property
    def intercepts(self) -> bool:  # type: ignore[override]
        return self._own.intercepts or self._intercepting() is not None

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._own.run(op, args, kwargs, self._intercepting())

    def enter(self, period: zcore.Period) -> None:
        self._own.enter(period)
        if self._other is not None:
            self._other.enter(period)

    def note_placements(
        self, units: Sequence[zcore.UnitInfo], placements: Sequence[zcore.UnitPlacement], budget: zcore.Budget
    ) -> None:
        if isinstance(self._other, zcore.Watcher):
            self._other.note_placements(units, placements, budget)

    def before_step(self) -> bool:
        self._own.before_step()
        return self._other is not None and self._other.before_step()

    def reserved(self) -> Mapping[str, int]:
        self._own.reserved()  # this measures the process
        return {} if self._other is None else self._other.reserved()

    def _intercepting(self) -> zcore.Watcher | None:
        return self._other if self._other is not None and self._other.intercepts else None
