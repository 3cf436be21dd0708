"""What operators and transfers cost on this machine, from timing the first few of each kind."""

import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

_T = TypeVar("_T")
_SAMPLES = 2  # of each kind, since the first often has to load a kernel or pin memory


class Costs:
    """Timing makes the host wait for the device, which is why it ends so soon."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._samples: dict[Hashable, list[float]] = {}

    def run(self, kind: Hashable, work: Callable[[], _T], size: int = 1) -> _T:
        samples = self._samples.setdefault(kind, [])
        if len(samples) >= _SAMPLES:
            return work()
        start = self._now()
        result = work()
        if result is not None:
            samples.append((self._now() - start) / size)
        return result

    def seconds(self, kind: Hashable) -> float:
        """For each unit of size. What has not been tried yet counts as free, so that it is."""
        return min(self._samples.get(kind) or [0.0])

    def is_known(self, kind: Hashable) -> bool:
        return len(self._samples.get(kind, ())) >= _SAMPLES

    def _now(self) -> float:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
        return time.perf_counter()
