"""Train a PyTorch model that does not fit, with your own model, optimizer and loop."""

import importlib
from typing import TYPE_CHECKING

from zcore._errors import ZcoreError
from zcore._hookspecs import PLUGIN_API, Command, hookimpl
from zcore._paths import local_path
from zcore._registry import installed
from zcore._sizes import format_size, parse_size

if TYPE_CHECKING:
    from zcore._engine import Engine
    from zcore._launch import launch
    from zcore._model.survey import describe_units
    from zcore._strategies.offload import OffloadStrategy, ShardUpdate, Step
    from zcore._strategies.placement import (
        Budget,
        Holdings,
        Memory,
        Period,
        PlacementStrategy,
        UnitInfo,
        UnitPlacement,
        Watcher,
    )
    from zcore._strategies.sharding import Allocator, ShardingStrategy, Wait
    from zcore._strategies.tiers import Slot, Tier
    from zcore._strategies.topology import Mesh, TopologyStrategy, World
    from zcore._tensors.sharded import ShardedParam, ShardedTensor

__all__ = [
    "PLUGIN_API",
    "Allocator",
    "Budget",
    "Command",
    "Engine",
    "Holdings",
    "Memory",
    "Mesh",
    "OffloadStrategy",
    "Period",
    "PlacementStrategy",
    "ShardUpdate",
    "ShardedParam",
    "ShardedTensor",
    "ShardingStrategy",
    "Slot",
    "Step",
    "Tier",
    "TopologyStrategy",
    "UnitInfo",
    "UnitPlacement",
    "Wait",
    "Watcher",
    "World",
    "ZcoreError",
    "describe_units",
    "format_size",
    "hookimpl",
    "installed",
    "launch",
    "local_path",
    "parse_size",
]

# These import torch, which listing plugins must not. The light ones come first.
_LAZY_MODULES = (
    "_tensors.sharded",
    "_strategies.sharding",
    "_strategies.tiers",
    "_strategies.placement",
    "_strategies.offload",
    "_strategies.topology",
    "_launch",
    "_model.survey",
)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in __all__:
            for module in _LAZY_MODULES:
                names = vars(importlib.import_module(f"zcore.{module}"))
                if name in names:
                    globals()[name] = names[name]
                    return names[name]
        raise AttributeError(f"module 'zcore' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
