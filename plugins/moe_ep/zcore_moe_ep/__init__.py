"""A mixture-of-experts layer, and expert parallelism that composes with every stage."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_moe_ep._experts import is_moe_tensor
    from zcore_moe_ep._layer import MoE, router_loss

__all__ = ["MoE", "is_moe_tensor", "router_loss"]

# The entry module is in this package, and listing plugins must not import torch.
_HOMES = {"MoE": "_layer", "is_moe_tensor": "_experts", "router_loss": "_layer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
