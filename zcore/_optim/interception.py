"""Catches a step that does not go through a binding: the first of an optimizer that was made after prepare, say."""

import functools
from collections import defaultdict
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._optim.binding import Binding, bind
from zcore._optim.kinds import Update


@functools.cache
def watch_all_optimizers() -> None:
    private.register_step_pre_hook(_intercept)


@torch.compiler.disable
def _intercept(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    binding = _binding_of(optimizer)
    if binding is None or binding.stepping:
        return None
    whole = binding.update is Update.WHOLE
    # From a hook, masters cannot be put in place safely, and the user's own hooks would come after the step.
    if binding.runtime.settings.low_dtype is not None if whole else private.has_step_pre_hooks(optimizer):
        raise ZcoreError(f"Pass {type(optimizer).__name__} to engine.prepare(model, optimizer) before its first step.")
    kwargs = dict(kwargs)
    given = len(args) > 1 and callable(args[1])
    closure, rest = (args[1], args[2:]) if given else (kwargs.pop("closure", None), args[1:])
    if whole:
        binding.members(strict=True)
        return None if closure is None else ((optimizer, binding.averaging(closure, {}), *rest), kwargs)
    binding.stepping = True
    try:
        loss = binding.step(*([] if closure is None else [closure]), *rest, **kwargs)
    finally:
        binding.stepping = False
    # The call that was caught cannot be cancelled, so it is left with nothing to do.
    return (_without_parameters(optimizer), *([] if closure is None else [lambda: loss]), *rest), kwargs


def _binding_of(optimizer: torch.optim.Optimizer) -> Binding | None:
    if (binding := vars(optimizer).get("_zcore_binding")) is not None:
        return binding if binding.optimizer is optimizer else None
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    weight = next(filter(None, (getattr(parameter, "_zcore_weight", None) for parameter in parameters)), None)
    return None if weight is None else bind(weight.data.runtime, optimizer)


def _without_parameters(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    idle = object.__new__(type(optimizer))
    groups: list[Any] = [group | {"params": []} for group in optimizer.param_groups]
    vars(idle).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    return idle
