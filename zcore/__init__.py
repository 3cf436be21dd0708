"""Train a PyTorch model that does not fit, with your own model, optimizer and loop.

_kernel     what a plugin's author reads: hooks, protocols, settings and errors
_torch      every use of torch's and Python's internals
_runtime    the engine, in layers
_builtin    the plugins that ship in this wheel
"""

import importlib
from typing import TYPE_CHECKING

from zcore._kernel.errors import ZcoreError, suggestion
from zcore._kernel.hookspecs import PLUGIN_API, Command, hookimpl
from zcore._kernel.limits import LIMITS
from zcore._kernel.paths import local_path
from zcore._kernel.registry import installed
from zcore._kernel.sizes import format_size, parse_size

if TYPE_CHECKING:
    from zcore._kernel.activations import ActivationStrategy, Stash, Stashed
    from zcore._kernel.axes import Axis, Cut, Mesh, Team
    from zcore._kernel.checkpoints import (
        BackgroundSaver,
        CheckpointFormat,
        DividedOptimizer,
        HeldTensor,
        LeftKeys,
        LocalShard,
        StateCodec,
        StoredSeries,
        StoredTensor,
        TrainingState,
    )
    from zcore._kernel.encoding import Encoding
    from zcore._kernel.libraries import OptimizerRules, WeightFormat
    from zcore._kernel.observer import Activity, Events, Observer, Run
    from zcore._kernel.offload import OffloadStrategy, ShardUpdate, Step
    from zcore._kernel.placement import (
        Budget,
        Holdings,
        Memory,
        Period,
        PlacementStrategy,
        Stage,
        UnitInfo,
        UnitPlacement,
        Watcher,
    )
    from zcore._kernel.sharded import ShardedParam, ShardedTensor
    from zcore._kernel.sharding import Allocator, ShardingStrategy, Wait
    from zcore._kernel.tiers import MakeSlot, Slot, SlotInfo, Tier
    from zcore._kernel.topology import TopologyStrategy, World
    from zcore._kernel.transform import Graph, Transform
    from zcore._runtime.divided.attention import attend_by_heads
    from zcore._runtime.engine.checkpoints import Series
    from zcore._runtime.engine.handle import Engine
    from zcore._runtime.engine.launch import describe_units, launch, load_settings
    from zcore._runtime.engine.recipe import Recipe
    from zcore._runtime.libraries import weight_format
    from zcore._runtime.model.mixed_dtypes import match_input_dtypes

__all__ = [
    "LIMITS",
    "PLUGIN_API",
    "ActivationStrategy",
    "Activity",
    "Allocator",
    "Axis",
    "BackgroundSaver",
    "Budget",
    "CheckpointFormat",
    "Command",
    "Cut",
    "DividedOptimizer",
    "Encoding",
    "Engine",
    "Events",
    "Graph",
    "HeldTensor",
    "Holdings",
    "LeftKeys",
    "LocalShard",
    "MakeSlot",
    "Memory",
    "Mesh",
    "Observer",
    "OffloadStrategy",
    "OptimizerRules",
    "Period",
    "PlacementStrategy",
    "Recipe",
    "Run",
    "Series",
    "ShardUpdate",
    "ShardedParam",
    "ShardedTensor",
    "ShardingStrategy",
    "Slot",
    "SlotInfo",
    "Stage",
    "Stash",
    "Stashed",
    "StateCodec",
    "Step",
    "StoredSeries",
    "StoredTensor",
    "Team",
    "Tier",
    "TopologyStrategy",
    "TrainingState",
    "Transform",
    "UnitInfo",
    "UnitPlacement",
    "Wait",
    "Watcher",
    "WeightFormat",
    "World",
    "ZcoreError",
    "attend_by_heads",
    "describe_units",
    "format_size",
    "hookimpl",
    "installed",
    "launch",
    "load_settings",
    "local_path",
    "match_input_dtypes",
    "parse_size",
    "suggestion",
    "weight_format",
]

# These import torch, which listing plugins must not. The light ones come first.
_LAZY_MODULES = (
    "_kernel.activations",
    "_kernel.axes",
    "_kernel.checkpoints",
    "_kernel.encoding",
    "_kernel.libraries",
    "_kernel.observer",
    "_kernel.offload",
    "_kernel.placement",
    "_kernel.sharded",
    "_kernel.sharding",
    "_kernel.tiers",
    "_kernel.topology",
    "_kernel.transform",
    "_runtime.libraries",
    "_runtime.divided.attention",
    "_runtime.engine.launch",
    "_runtime.engine.checkpoints",
    "_runtime.model.mixed_dtypes",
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
