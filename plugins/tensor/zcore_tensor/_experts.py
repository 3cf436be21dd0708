"""A layer's experts are shared out whole. Each rank runs its own on the tokens that chose them, and the ranks sum."""

import copy
import functools
import inspect
from typing import Any

import torch
from torch import nn

from zcore import Team, World


def expert_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Those that go through transformers' interface for experts, unless another topology has taken them."""
    return {name: module for name, module in model.named_modules() if _can_share(module)}


def _can_share(module: Any) -> bool:
    if "forward" in vars(module) or not all(hasattr(module, name) for name in ("num_experts", "has_gate", "down_proj")):
        return False
    own = list(module.parameters(recurse=False))
    return len(own) == len(list(module.parameters())) and all(len(each) == module.num_experts for each in own)


class SharedExperts:
    """Takes the place of the layer's forward. A copy of the layer is whole, and has its class's again."""

    def __init__(self, module: Any, world: World, team: Team) -> None:
        self._module, self._world, self._team = module, world, team

    def __reduce__(self) -> Any:
        return functools.partial, (type(self._module).forward, self._module)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        module, forward = self._module, type(self._module).forward
        given = inspect.signature(forward).bind(module, *args, **kwargs).args[1:]
        tokens, choices, weights = map(self._team.whole, given)  # the ranks are about to pick different rows
        own = copy.copy(module)
        own.num_experts = count = module.num_experts // len(self._team.ranks)
        vars(own).update({name: self._world.own_part(each) for name, each in module.named_parameters(recurse=False)})
        # Each pair of a token and one of this rank's experts becomes a row. One more row, of no weight, keeps a rank
        # that no token has chosen in the graph.
        places = choices.flatten() - count * self._team.index
        pairs = ((places >= 0) & (places < count)).nonzero().flatten()
        kept = torch.ones(len(pairs) + 1, dtype=weights.dtype, device=weights.device)
        kept[-1], pairs = 0, nn.functional.pad(pairs, (0, 1))
        rows, experts = pairs // choices.shape[1], places[pairs].clamp(0, count - 1)
        results = forward(own, tokens[rows], experts[:, None], (weights.flatten()[pairs] * kept)[:, None])
        return self._team.sum(results.new_zeros(len(tokens), results.shape[1]).index_add(0, rows, results))
