"""The engine's threads. Each has a current device of its own, which is index 0 until it chooses another."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch


def using_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make a device this thread's current one meanwhile."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def engine_thread(device: torch.device, target: Callable[..., object], *args: object) -> threading.Thread:
    """A daemon thread, not yet started, that works on this rank's device."""

    def run() -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        target(*args)

    return threading.Thread(target=run, name="zcore", daemon=True)
