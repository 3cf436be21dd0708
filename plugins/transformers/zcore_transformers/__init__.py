"""Accelerate and transformers on zcore: `zcore run`, an Accelerator, any Trainer, and a streamed `from_pretrained`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_transformers._accelerator import Accelerator
    from zcore_transformers._pretrained import from_pretrained
    from zcore_transformers._trainer import Trainer, trainer_class

__all__ = ["Accelerator", "Trainer", "from_pretrained", "trainer_class"]

# The entry module is in this package, and listing plugins must not import torch.
_HOMES = {
    "Accelerator": "_accelerator",
    "Trainer": "_trainer",
    "from_pretrained": "_pretrained",
    "trainer_class": "_trainer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
