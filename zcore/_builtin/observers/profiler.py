"""Shows the engine's activities in `torch.profiler`."""

import torch

from zcore import Activity, Observer
from zcore._torch.profiling import is_profiling


class ProfilerRanges(Observer):
    """Each activity is a range with a name such as "zcore.gather layers.3"."""

    def __init__(self) -> None:
        self._open: dict[Activity, torch.profiler.record_function] = {}

    def begin(self, activity: Activity) -> None:
        if is_profiling():
            self._open[activity] = torch.profiler.record_function(f"zcore.{activity.kind} {activity.name}").__enter__()

    def end(self, activity: Activity) -> None:
        if self._open and (opened := self._open.pop(activity, None)) is not None:
            opened.__exit__(None, None, None)

    def close(self) -> None:
        self._open.clear()
