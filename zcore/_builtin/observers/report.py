"""What `engine.report()` returns."""

from collections.abc import Iterator, Sequence
from typing import Any

from zcore import format_size

TIMES = {
    "compute": "computing, and your own code",
    "gather": "waiting for gathers",
    "reduce": "waiting for reductions",
    "served": "on the served path",
    "transfer": "copying between tiers",
    "disk": "waiting for the disk",
    "update": "in the update",
    "ranks": "waiting for other ranks",
    "exchange": "in the topology's exchanges",
}
KINDS = ("weights", "masters", "gradients", "states", "buffers")

_ALWAYS_SHOWN = ("compute", "gather", "reduce", "update", "ranks")
_MOST_LINES = 5


class Report(dict[str, Any]):
    """A dict of plain values, which prints as a table. docs/report.md says what each means."""

    def __repr__(self) -> str:
        parts = self._times(), self._bytes(), self._memory(), self._activations(), self._served()
        return "\n\n".join(text for part in parts if (text := "\n".join(part)))

    def _times(self) -> Iterator[str]:
        if not self["step"]:
            yield f"Rank {self['rank']} has taken no step yet."
            return
        total, slowest = self["seconds"], self["slowest"]
        yield f"Step {self['step']} took {_time(total)} on rank {self['rank']} of {self['ranks']}."
        shown = {kind: seconds for kind, seconds in self["time"].items() if seconds or kind in _ALWAYS_SHOWN}
        yield from _table([[TIMES.get(k, k), _time(s), f"{s / (total or 1):.0%}"] for k, s in shown.items()])
        if slowest is not None and self["ranks"] > 1:
            busy, median = _time(slowest["busy"]), _time(slowest["median"])
            yield f"The slowest was rank {slowest['rank']}, which was busy for {busy}. The median was {median}."

    def _bytes(self) -> Iterator[str]:
        if self["bytes"]:
            yield "Moved"
            yield from _table([[path, format_size(size)] for path, size in self["bytes"].items()])

    def _memory(self) -> Iterator[str]:
        if self["memory"]:
            columns = [*KINDS, "peak", "capacity"]
            rows = [[tier, *(_size(sizes[key]) for key in columns)] for tier, sizes in self["memory"].items()]
            yield "Memory"
            yield from _table([["", *columns], *rows])

    def _activations(self) -> Iterator[str]:
        if modules := self.get("activations"):
            ways = list(dict.fromkeys(way for sizes in modules.values() for way in sizes))
            rows = [[module, *(_size(sizes.get(way)) for way in ways)] for module, sizes in modules.items()]
            yield "Activations"
            yield from _table([["", *ways], *rows])

    def _served(self) -> Iterator[str]:
        if self["served"]:
            yield "The served path was taken from"
        for each in self["served"][:_MOST_LINES]:
            times = "once" if each["count"] == 1 else f"{each['count']} times"
            yield f"  {each['line']}: {times} in {_time(each['seconds'])}, first for {each['name']}"
        if (more := len(self["served"]) - _MOST_LINES) > 0:
            yield f"  and {more} more"


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _size(size: int | None) -> str:
    return format_size(size) if size else "-"


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Labels on the left, and numbers aligned to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for label, *cells in rows:
        yield "  ".join(["", label.ljust(first), *map(str.rjust, cells, widths)])
