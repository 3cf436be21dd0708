"""Lets the attention kernels that transformers looks up by name, such as FlashAttention, take divided tensors."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch

import zcore

_MADE_OF_TORCH_FUNCTIONS = (None, "eager", "sdpa")  # which know divided tensors already


def divide_named_attention(model: torch.nn.Module) -> None:
    table = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    configs = (getattr(module, "config", None) for module in model.modules())
    for name in {getattr(config, "_attn_implementation", None) for config in configs}:
        if name not in _MADE_OF_TORCH_FUNCTIONS and name in table and not isinstance(table[name], _ByHeads):
            table[name] = _ByHeads(table[name])


class _ByHeads:
    """Stands for a kernel in transformers' table. With plain tensors, it only calls that."""

    def __init__(self, attend: Callable[..., Any]) -> None:
        self.__wrapped__ = attend

    def __call__(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        # An argument such as a bias or the sinks has a value for each head. The kernel then gets all of them.
        by_head = any(isinstance(each, torch.Tensor) and each.is_floating_point() for each in kwargs.values())
        if type(query) is torch.Tensor or by_head or len(args) > 1 or query.ndim != 4:
            return self.__wrapped__(module, query, key, value, *args, **kwargs)
        mask = args[0] if args else kwargs.pop("attention_mask", None)

        def kernel(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> torch.Tensor:
            own = copy.copy(module)
            own.num_key_value_groups = query.shape[1] // key.shape[1]
            return self.__wrapped__(own, query, key, value, mask, **kwargs)[0]

        is_random = bool(kwargs.get("dropout"))
        return zcore.attend_by_heads(kernel, query, key, value, mask, heads_in_result=2, is_random=is_random), None
