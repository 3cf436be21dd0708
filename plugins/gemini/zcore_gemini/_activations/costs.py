"""What operators and transfers cost on this machine, from timing the first few of each kind."""

import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

_T = TypeVar("_T")
_SAMPLES = 2  # of a kind in one pass, since the first often has to load a kernel or pin memory
_PASSES = 3  # in which a kind is timed, since in the first the allocator has to ask the system for each result


class Costs:
    """Timing makes the host wait for the device, which is why it ends so soon."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._earlier: dict[Hashable, list[float]] = {}
        self._recent: dict[Hashable, list[float]] = {}

    def begin_pass(self) -> None:
        """Only now do new samples revise a cost, so that like operators of one pass cost the same."""
        for kind, samples in self._recent.items():
            self._earlier.setdefault(kind, []).extend(samples)
        self._recent.clear()

    def run(self, kind: Hashable, work: Callable[[], _T], size: int = 1) -> _T:
        if len(self._earlier.get(kind, ())) >= _SAMPLES * _PASSES or len(self._recent.get(kind, ())) >= _SAMPLES:
            return work()
        start = self._now()
        result = work()
        if result is not None:
            self._recent.setdefault(kind, []).append((self._now() - start) / size)
        return result

    def seconds(self, kind: Hashable) -> float:
        """For each unit of size. What has not been tried yet counts as free, so that it is."""
        return min(self._earlier.get(kind) or self._recent.get(kind) or [0.0])

    def is_known(self, kind: Hashable) -> bool:
        return len(self._earlier.get(kind, ())) + len(self._recent.get(kind, ())) >= _SAMPLES

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
