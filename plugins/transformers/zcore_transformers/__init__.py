"""transformers on zcore: a streamed `from_pretrained`, and the Trainer."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_transformers._pretrained import from_pretrained
    from zcore_transformers._trainer import Trainer

__all__ = ["Trainer", "from_pretrained"]

# The entry module is in this package, and listing plugins must not import torch.
_HOMES = {"Trainer": "_trainer", "from_pretrained": "_pretrained"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
