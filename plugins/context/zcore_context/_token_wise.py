"""Layers that treat each token alone, but in ways that the engine cannot follow, are given this rank's tokens."""

import inspect
from typing import Any

import torch
from torch import nn

import zcore
from zcore_context._hooks import Arguments, AroundForward


def is_token_wise(module: nn.Module) -> bool:
    """A layer's experts, which sort their tokens, and a quantized linear layer, which is a custom Function."""
    own = list(module.parameters(recurse=False))
    if isinstance(module, nn.Linear):
        return any(zcore.weight_format(parameter) is not None for parameter in own)
    is_stacked = any(each.ndim == 3 and len(each) == getattr(module, "num_experts", None) for each in own)
    # Experts that are told each token's choices and their weights do no routing, which might look across tokens.
    return is_stacked and len(inspect.signature(type(module).forward).parameters) > 3


class TokenWise(AroundForward):
    """It steps in only if all of the layer's tensors are cut alike, and not in their last dimension."""

    def __init__(self, team: zcore.Team) -> None:
        self._team = team
        self._cut: zcore.Cut | None = None

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        cut = self._team.cut_of(tensors[0]) if tensors else None
        if cut is None or any(self._team.cut_of(each) != cut or cut.dim == each.ndim - 1 for each in tensors):
            return None
        self._cut = cut

        def own(value: Any) -> Any:
            return self._team.piece(value, cut) if isinstance(value, torch.Tensor) else value

        return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        cut, self._cut = self._cut, None
        if cut is None or output is None:
            return None
        if not isinstance(output, torch.Tensor):
            raise zcore.ZcoreError(f'topology "context": {type(module).__name__} must give one tensor for its tokens.')
        return self._team.join(output, cut)
