"""ZeRO sharding with one collective per tensor."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from zcore_shard_tensor._strategy import TensorShardStrategy

__all__ = ["TensorShardStrategy"]


def __getattr__(name: str) -> object:
    # The entry module is in this package, and listing plugins must not import torch.
    if name in __all__:
        from zcore_shard_tensor import _strategy

        return getattr(_strategy, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
