"""Divides a stretch of time among kinds of activity.

Note: time on an accelerator
The host runs ahead of the device, so its own clock says little: it returns at once from a wait that holds up the device
for a second, and a second's meeting costs nothing while the device has work queued. So at each change of activity an
event is recorded on the computation's stream. The time between two events is what the device spent on, or lost to, the
activity between them. Recording waits for nothing, and the events are read only if a report is asked for.
"""

import itertools
from collections import defaultdict
from time import perf_counter

import torch

_MOST_MARKS = 4096  # after which those that the device has passed are summed up, as in a long run with no step


class Clock:
    """It starts with `kind`, when it is made."""

    def __init__(self, device: torch.device, kind: str = "compute") -> None:
        self.on_host: defaultdict[str, float] = defaultdict(float)
        """Seconds by kind, as the host saw them."""
        self._device = None if device.type == "cpu" else device
        self._kind, self._since = kind, perf_counter()
        self._on_device: defaultdict[str, float] = defaultdict(float)
        self._marks: list[tuple[str, torch.Event]] = []
        self._mark(kind)

    def switch(self, kind: str) -> None:
        if kind != self._kind:
            now = perf_counter()
            self.on_host[self._kind] += now - self._since
            self._kind, self._since = kind, now
            if self._device is not None:
                self._mark(kind)

    def stop(self) -> None:
        self.switch("")

    def seconds(self) -> dict[str, float]:
        """Once it has stopped. On an accelerator, this waits until the device has come that far."""
        if self._device is None:
            return dict(self.on_host)
        for _, event in self._marks:  # the user may have changed streams, so the last need not be the latest
            event.synchronize()
        return dict(_add_up(self._marks, self._on_device.copy()))

    def _mark(self, kind: str) -> None:
        if self._device is not None:
            event = torch.Event(self._device, enable_timing=True)
            event.record(torch.accelerator.current_stream(self._device))
            self._marks.append((kind, event))
            if len(self._marks) % _MOST_MARKS == 0:
                passed = list(itertools.takewhile(lambda mark: mark[1].query(), self._marks))
                _add_up(passed, self._on_device)
                del self._marks[: max(len(passed) - 1, 0)]


def _add_up(marks: list[tuple[str, torch.Event]], seconds: defaultdict[str, float]) -> defaultdict[str, float]:
    for (kind, start), (_, end) in itertools.pairwise(marks):
        seconds[kind] += max(start.elapsed_time(end), 0) / 1000
    return seconds
