"""Models, training loops and checks that hold any zcore strategy to plain PyTorch's results."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_zoo import simdevice
    from zcore_zoo._case import Case
    from zcore_zoo._compare import compare
    from zcore_zoo._kit.pytest_plugin import conformance
    from zcore_zoo._live import live_bytes
    from zcore_zoo._registry import Entry, model_zoo
    from zcore_zoo._spawn import spawn
    from zcore_zoo._trainers import Trainer

__all__ = ["Case", "Entry", "Trainer", "compare", "conformance", "live_bytes", "model_zoo", "simdevice", "spawn"]

# pytest and zcore import this package's entry modules at start-up, so it must not import torch.
_HOMES = {
    "Case": "_case",
    "Entry": "_registry",
    "Trainer": "_trainers",
    "compare": "_compare",
    "conformance": "_kit.pytest_plugin",
    "live_bytes": "_live",
    "model_zoo": "_registry",
    "spawn": "_spawn",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "simdevice":
            return importlib.import_module(f"{__name__}.simdevice")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
