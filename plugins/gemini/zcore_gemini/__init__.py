"""Training inside a memory budget, and knowing beforehand whether a job fits."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_gemini._stats import MemStatsCollector
    from zcore_gemini._tracer import RuntimeMemTracer

__all__ = ["MemStatsCollector", "RuntimeMemTracer"]

# The entry module is in this package, and listing plugins must not import torch.
_HOMES = {"MemStatsCollector": "_stats", "RuntimeMemTracer": "_tracer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
