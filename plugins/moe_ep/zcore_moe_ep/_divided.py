"""The forward of a module whose experts are divided over ranks."""

import functools
import inspect
import types
from typing import Any

import torch
from torch import nn

from zcore import ZcoreError
from zcore_moe_ep import _tokens
from zcore_moe_ep import _torch_private as private
from zcore_moe_ep._exchange import Team
from zcore_moe_ep._experts import Experts
from zcore_moe_ep._grouped import Runs

_FROM_TRANSFORMERS = ("num_experts", "has_gate", "is_transposed", "down_proj")


def holds_experts(module: nn.Module) -> bool:
    """transformers gives these attributes to the modules that go through its experts interface."""
    return isinstance(module, Experts) or all(hasattr(module, name) for name in _FROM_TRANSFORMERS)


def has_foreign_forward(module: Any) -> bool:
    """Whether a `DividedForward` would take the place of code that it does not run."""
    is_its_own = module.forward == types.MethodType(type(module).forward, module)
    return not (is_its_own or isinstance(module.forward, DividedForward | _PlainForward))


def is_divided(module: nn.Module, team: Team) -> bool:
    """Its forward may have been wrapped since, as the engine does for autocast."""
    forward = inspect.unwrap(module.forward)
    return isinstance(forward, DividedForward) and forward._team is team


def obstacle(module: Any) -> str | None:
    """Why a module's experts cannot be divided, if they cannot."""
    held = {**dict(module.named_buffers()), **dict(module.named_parameters())}
    own = dict(module.named_parameters(recurse=False))
    for name, tensor in held.items():
        if not name.startswith("activation.") and (name not in own or tensor.shape[:1] != (module.num_experts,)):
            return f"its {name} is not a parameter of its own with a row for each of the {module.num_experts} experts"
    return None


class _PlainForward(functools.partial[Any]):
    """What a `DividedForward` becomes in a copy of its module."""


class DividedForward:
    """A copy of the module is whole, and has its class's forward again."""

    def __init__(self, module: Any, name: str, team: Team) -> None:
        self._module, self._name, self._team = module, name, team

    def __reduce__(self) -> Any:
        return _PlainForward, (type(self._module).forward, self._module)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        module = self._module
        whole = dict(module.named_parameters(recurse=False))
        parts = {name: self._team.world.own_part(parameter) for name, parameter in whole.items()}
        if all(len(part) == module.num_experts for part in parts.values()):  # prepare has refused the model
            return type(module).forward(module, *args, **kwargs)
        if reason := obstacle(module):
            raise ZcoreError(f"The experts of {self._name} are divided over ranks, but {reason}.")
        own = private.with_parameters(module, parts)
        own.num_experts = module.num_experts // len(self._team.ranks)
        tokens, choices, weights = inspect.signature(type(module).forward).bind(own, *args, **kwargs).args[1:]
        needs_gradient = tokens.requires_grad and torch.is_grad_enabled()
        plan = self._team.plan(self._name, _tokens.count(choices, module.num_experts), needs_gradient)
        rows, order = _tokens.sort(tokens, choices, sum(plan.sent))
        rows, arrival = plan.out(rows)
        rows = own._compute(rows, plan.runs) if isinstance(own, Experts) else _by_its_own_code(own, rows, plan.runs)
        return _tokens.combine(plan.back(rows, arrival), order, weights)


def _by_its_own_code(module: Any, rows: torch.Tensor, runs: Runs) -> torch.Tensor:
    """Each row is a token with one choice of weight 1. A rank with none computes one, so that backward comes here."""
    experts = torch.arange(len(runs.lengths), device=rows.device).repeat_interleave(runs.counts, output_size=len(rows))
    padded, experts = (rows, experts) if len(rows) else (nn.functional.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1))
    return type(module).forward(module, padded, experts[:, None], padded.new_ones(len(padded), 1))[: len(rows)]
