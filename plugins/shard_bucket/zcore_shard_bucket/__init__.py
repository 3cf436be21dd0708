"""ZeRO sharding in buckets."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_shard_bucket._strategy import BucketTensorShardStrategy

__all__ = ["BucketTensorShardStrategy"]

# The entry module is in this package, and listing plugins must not import torch.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}._strategy"), name)

    def __dir__() -> list[str]:
        return __all__
