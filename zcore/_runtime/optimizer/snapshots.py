"""Copies of an optimizer's state that share nothing with it, so that neither changes with the other."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from zcore._runtime.tensor.paged import to_host
from zcore._torch.instances import is_tensor_subclass, rebuilt_on_host
from zcore._torch.tensors import tree_map_only

_IMMUTABLE = (type(None), bool, int, float, str)


def snapshot(state: Any, optimizer: torch.optim.Optimizer, copy_tensor: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """It goes inside containers, tensor subclasses and objects. The optimizer and its parameters stay themselves."""
    memo = {id(each): each for group in optimizer.param_groups for each in group["params"]} | {id(optimizer): optimizer}
    kept = set(memo)

    def copied(value: Any) -> Any:
        if isinstance(value, _IMMUTABLE) or id(value) in kept:
            return value
        if is_tensor_subclass(value):
            return rebuilt_on_host(value, copy_tensor)
        if isinstance(value, torch.Tensor):
            return copy_tensor(value)
        known = len(memo)
        try:
            return copy.deepcopy(value, memo)
        except Exception:  # such as a lock. Plain PyTorch copies no object, so it would not have failed.
            while len(memo) > known:
                memo.popitem()  # copies that are half made
            return value

    return tree_map_only(object, copied, state)


def own_copy_on_host(tensor: torch.Tensor) -> torch.Tensor:
    moved = to_host(tensor)
    return moved.clone() if moved is tensor else moved
