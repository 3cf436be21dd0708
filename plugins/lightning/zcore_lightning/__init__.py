"""Lightning on zcore: strategies for its Trainer and for Fabric."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_lightning._fabric import ZcoreFabricStrategy
    from zcore_lightning._trainer import ZcoreStrategy

__all__ = ["ZcoreFabricStrategy", "ZcoreStrategy"]

# The entry module is in this package, and listing plugins must not import torch.
_HOMES = {"ZcoreFabricStrategy": "_fabric", "ZcoreStrategy": "_trainer"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
