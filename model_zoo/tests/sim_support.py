"""The simulated device cannot be uninstalled, so its tests run in child processes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zcore_zoo import simdevice, spawn

SIM = "sim"
Test = Callable[..., None]


def on_sim(world_size: int = 1) -> Callable[[Test], Test]:
    """Run the test on forked ranks that have the device."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def forked(**parameters: Any) -> None:
            def rank() -> None:
                simdevice.install()
                test(**parameters)

            simdevice.build()
            spawn(rank, world_size)

        return forked

    return decorate


def full(value: float, size: int = 4) -> Tensor:
    return torch.full((size,), float(value), device=SIM)


def unwritten(tensor: Tensor) -> bool:
    return bool(tensor.cpu().isnan().all())
