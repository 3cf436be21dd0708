"""Keeps account of each step, for `engine.report()`."""

import logging
import resource
import statistics
import sys
import time
from collections import Counter
from typing import Any

import attrs
import torch

from zcore import Activity, Memory, Observer, Run
from zcore._builtin.observers.clock import Clock
from zcore._builtin.observers.report import KINDS, TIMES, Report

_WAITS = ("gather", "reduce", "ranks", "exchange")  # a rank that is slow makes these long on the others
_PATIENCE = 10.0  # seconds for which another rank's question waits for this rank's step to end
_MUCH, _IN_A_ROW = 0.2, 4  # the share of a step on the served path that is warned of, and in how many steps

_log = logging.getLogger("zcore")


@attrs.define(eq=False)
class _Stretch:
    """What happened up to one call of `optimizer.step()`, since the one before."""

    clock: Clock
    moved: Counter[str] = attrs.Factory(Counter)
    served: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """By the user's line."""


class Reporter(Observer):
    """A step lasts from the end of the one before. Calls of different optimizers belong to one step."""

    def setup(self, run: Run) -> None:
        self.run, self._device = run, run.memory.device
        self._now = _Stretch(Clock(self._device))
        self._open: list[Activity] = []
        self._served_before = 0.0  # the seconds on that path, when it was last taken
        self._step: list[_Stretch] = []
        self._optimizers: set[int] = set()  # those that have taken part in it
        self._steps = self._calls = 0
        self._slow_steps: int | None = 0  # in a row. None once that has been warned of.
        self._slowest: tuple[int, dict[str, Any] | None] = (0, None)  # rank 0's last answer, with its count of calls
        self._closed = False

    def prepared(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        self._now = _Stretch(Clock(self._device))
        self._optimizers.clear()

    def begin(self, activity: Activity) -> None:
        self._open.append(activity)
        self._now.clock.switch(activity.kind)
        if activity.line is not None:
            self._served_before = self._now.clock.on_host["served"]

    def end(self, activity: Activity) -> None:
        opened, now = self._open, self._now
        while opened and opened.pop() is not activity:  # an interrupt has skipped the end of those
            pass
        now.clock.switch(opened[-1].kind if opened else "compute")
        if (line := activity.line) is not None:
            entry = now.served.setdefault(line, {"line": line, "name": activity.name, "count": 0, "seconds": 0.0})
            entry["count"] += 1
            entry["seconds"] += max(now.clock.on_host["served"] - self._served_before, 0)

    def moved(self, path: str, size: int, name: str) -> None:
        self._now.moved[path] += size

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        ended, self._now = self._now, _Stretch(Clock(self._device))
        ended.clock.stop()
        self._open.clear()
        if id(optimizer) in self._optimizers or not self._optimizers:
            self._warn_of_the_served_path()
            self._step, self._optimizers, self._steps = [], set(), self._steps + 1
        self._step.append(ended)
        self._optimizers.add(id(optimizer))
        self._calls += 1

    def answer(self, question: Any) -> Any:
        """A rank asks rank 0 for the "slowest", and that asks each how "busy"."""
        what, calls = question
        if what == "slowest":
            if self._slowest[0] != calls:
                self._slowest = calls, self._find_the_slowest(calls)
            return self._slowest[1]
        deadline = time.monotonic() + _PATIENCE
        while self._calls < calls and time.monotonic() < deadline and not self._closed:
            time.sleep(0.002)
        return sum(s for kind, s in self._seconds().items() if kind not in _WAITS) if self._calls == calls else None

    def close(self) -> None:
        self._closed = True

    def report(self) -> Report:
        run, seconds = self.run, self._seconds()
        return Report(
            step=self._steps,
            rank=run.rank,
            ranks=run.size,
            seconds=sum(seconds.values()),
            time=seconds,
            bytes=dict(sorted(sum((stretch.moved for stretch in self._step), Counter[str]()).items())),
            memory={} if self._closed else _memory(run.memory),
            slowest=run.ask(0, ["slowest", self._calls]) if self._steps and not self._closed else None,
            served=self._served(),
        )

    def _seconds(self) -> dict[str, float]:
        total = dict.fromkeys(TIMES, 0.0)
        for stretch in self._step:
            for kind, seconds in stretch.clock.seconds().items():
                total[kind] = total.get(kind, 0.0) + seconds
        return total

    def _served(self) -> list[dict[str, Any]]:
        by_line: dict[str, dict[str, Any]] = {}
        for entry in (entry for stretch in self._step for entry in stretch.served.values()):
            total = by_line.setdefault(entry["line"], entry | {"count": 0, "seconds": 0.0})
            total["count"] += entry["count"]
            total["seconds"] += entry["seconds"]
        return sorted(by_line.values(), key=lambda entry: -entry["seconds"])

    def _find_the_slowest(self, calls: int) -> dict[str, Any] | None:
        busy = []
        for rank in range(self.run.size):
            if (seconds := self.run.ask(rank, ["busy", calls])) is None:
                return None
            busy.append(seconds)
        return {"rank": busy.index(max(busy)), "busy": max(busy), "median": statistics.median_low(busy)}

    def _warn_of_the_served_path(self) -> None:
        """That path holds up the host, so the host's clock will do, and the device need not be waited for."""
        if self._slow_steps is None or not self._step:
            return
        times = [stretch.clock.on_host for stretch in self._step]
        served, total = sum(each.get("served", 0) for each in times), sum(sum(each.values()) for each in times)
        self._slow_steps = self._slow_steps + 1 if served > _MUCH * total and self.run.size > 1 else 0
        if self._slow_steps == _IN_A_ROW and (lines := self._served()):
            self._slow_steps = None
            _log.warning(
                "Rank %d spends %.0f%% of each step fetching or sending tensors outside the ranks' common schedule, "
                "on the served path. Most of it is from %s, first for %s. See engine.report(), and docs/report.md.",
                *(self.run.rank, 100 * served / total, lines[0]["line"], lines[0]["name"]),
            )


def _memory(memory: Memory) -> dict[str, dict[str, int | None]]:
    """On the CPU "device" is another name for "host"."""
    has_a_device = memory.device.type != "cpu"
    peaks = {"host": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
    peaks |= {"device": torch.accelerator.max_memory_allocated(memory.device)} if has_a_device else {}
    found = {}
    for tier, capacity in memory.capacities.items():
        if tier != "device" or has_a_device:
            held = memory.holdings(tier)
            sizes: dict[str, int | None] = {kind: getattr(held, kind) for kind in KINDS}
            # `zero_grad` has dropped them by now, most likely.
            sizes["gradients"] = sum(size for (_, part), size in memory.placed(tier).items() if part == "gradients")
            found[tier] = sizes | {"peak": peaks.get(tier), "capacity": capacity}
    return found
