"""The optimizer and the scheduler that a recipe names. What it leaves open comes from the TrainingArguments."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR

from zcore import ZcoreError

_Rate = Callable[[int], float]


def make_optimizer(recipe: Mapping[str, Any], parameters: Iterable[torch.Tensor], arguments: Any) -> Any:
    """As under DeepSpeed it has one group, so biases decay too. The engine refuses it if the two sources differ."""
    options = dict(recipe)
    cls = getattr(torch.optim, kind := options.pop("type"), None)
    if cls is None:
        raise ZcoreError(f"The settings have the optimizer {kind}, which is not in torch.optim.")
    options |= {"lr": arguments.learning_rate, "weight_decay": arguments.weight_decay}
    if kind in ("Adam", "AdamW"):
        options |= {"betas": (arguments.adam_beta1, arguments.adam_beta2), "eps": arguments.adam_epsilon}
    return cls([parameter for parameter in parameters if parameter.requires_grad], **options)


def make_scheduler(recipe: Mapping[str, Any], optimizer: Any, arguments: Any, steps: int) -> LambdaLR:
    options = {"warmup_num_steps": arguments.get_warmup_steps(steps), "total_num_steps": steps} | dict(recipe)
    options["warmup_num_steps"] = max(options["warmup_num_steps"], 2)  # as DeepSpeed has it
    schedule = _SCHEDULES.get(kind := options.pop("type"))
    if schedule is None:
        raise ZcoreError(f"The settings have the scheduler {kind}. Give one of {', '.join(_SCHEDULES)}.")
    try:
        inspect.signature(schedule).bind(0.0, **options)
    except TypeError as error:
        raise ZcoreError(f"The scheduler {kind} of the settings {error}.") from None

    def factor(base: float) -> _Rate:
        rate = schedule(base, **options)
        # DeepSpeed's schedules count from -1, and do so only after the first update.
        return lambda step: rate(step - 1) / base if base else 0.0

    return LambdaLR(optimizer, [factor(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups])


def _warmed(step: int, steps: int, kind: str) -> float:
    """How far the warm-up has come, from 0 to 1."""
    if kind not in ("log", "linear"):
        raise ZcoreError(f'The scheduler of the settings has warmup_type={kind!r}. Give "log" or "linear".')
    step = min(max(step, 0), steps)
    return min(math.log(step + 1, steps) if kind == "log" else step / steps, 1.0)


def _warmup(
    base: float,
    warmup_num_steps: int,
    total_num_steps: int,
    warmup_min_lr: float = 0.0,
    warmup_max_lr: float | None = None,
    warmup_type: str = "log",
) -> _Rate:
    span = (base if warmup_max_lr is None else warmup_max_lr) - warmup_min_lr
    return lambda step: warmup_min_lr + span * _warmed(step, warmup_num_steps, warmup_type)


def _warmup_and_decay(
    base: float,
    warmup_num_steps: int,
    total_num_steps: int,
    warmup_min_lr: float = 0.0,
    warmup_max_lr: float | None = None,
    warmup_type: str = "log",
) -> _Rate:
    warmup = _warmup(base, warmup_num_steps, total_num_steps, warmup_min_lr, warmup_max_lr, warmup_type)

    def rate(step: int) -> float:
        left = max(total_num_steps - step, 0) / max(total_num_steps - warmup_num_steps, 1)
        return warmup(step) if step < warmup_num_steps else warmup_min_lr + (warmup(step) - warmup_min_lr) * left

    return rate


def _warmup_and_cosine(
    base: float,
    warmup_num_steps: int,
    total_num_steps: int,
    warmup_min_ratio: float = 0.0,
    cos_min_ratio: float = 1e-4,
    warmup_type: str = "log",
) -> _Rate:
    warmup = _warmup(base, warmup_num_steps, total_num_steps, base * warmup_min_ratio, base, warmup_type)

    def rate(step: int) -> float:
        if step < warmup_num_steps:
            return warmup(step) if step >= 0 else 0.0
        done = min((step + 1 - warmup_num_steps) / max(total_num_steps - warmup_num_steps, 1), 1)
        return base * (cos_min_ratio + (1 - cos_min_ratio) * math.cos(math.pi / 2 * done) ** 2)

    return rate


_SCHEDULES: dict[str, Callable[..., _Rate]] = {
    "WarmupLR": _warmup,
    "WarmupDecayLR": _warmup_and_decay,
    "WarmupCosineLR": _warmup_and_cosine,
}
