"""The hooks and marks on an optimizer."""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch

SCHEDULER_MARK = "_wrapped_by_lr_sched"


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a step so that the optimizer's hooks run around it and schedulers know that it ran."""

    def marked(optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        optimizer._opt_called = True
        return step(*args, **kwargs)

    return torch.optim.Optimizer.profile_hook_step(marked)


def bare_step(optimizer: torch.optim.Optimizer) -> Callable[..., Any]:
    """The step of an optimizer's class, without the hooks around it."""
    step: Any = type(optimizer).step
    return step.__wrapped__ if getattr(step, "hooked", False) else step


def ensure_hook_tables(optimizer: torch.optim.Optimizer) -> None:
    """Wrappers such as Lookahead often skip Optimizer.__init__."""
    for event, moment in itertools.product(("step", "state_dict", "load_state_dict"), ("pre", "post")):
        vars(optimizer).setdefault(f"_optimizer_{event}_{moment}_hooks", collections.OrderedDict())


def has_step_pre_hooks(optimizer: torch.optim.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def takes_loss_scaling(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a GradScaler leaves unscaling and skipping to it, as to a fused one."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)
