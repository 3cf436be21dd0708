"""The keys about the training loop become the setting `recipe`. An "auto" is left out, and so left to the script."""

from typing import Any

from zcore import ZcoreError
from zcore._builtin.deepspeed.config import Config, as_number, invalid

_NUMBERS = ("gradient_clipping", "gradient_accumulation_steps", "train_micro_batch_size_per_gpu", "train_batch_size")

# The parameters of each type, with the value that DeepSpeed gives one that is absent.
_ADAM = {"lr": 1e-3, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adagrad": {"lr": 1e-2, "eps": 1e-10, "weight_decay": 0},
    "SGD": {"lr": 1e-3, "momentum": 0, "weight_decay": 0},
}
_WARMUP = {"warmup_min_lr": 0, "warmup_max_lr": None, "warmup_num_steps": 1000}
_SCHEDULERS: dict[str, dict[str, Any]] = {
    "WarmupLR": _WARMUP,
    "WarmupDecayLR": _WARMUP | {"warmup_max_lr": 1e-3, "total_num_steps": None},
    "WarmupCosineLR": {"warmup_min_ratio": 0, "warmup_num_steps": 1000, "cos_min_ratio": 1e-4, "total_num_steps": None},
}


def take_recipe(config: Config) -> dict[str, Any]:
    recipe = {key: config.take_number(key) for key in _NUMBERS}
    if optimizer := _take_typed(config, "optimizer", _OPTIMIZERS):
        decouples = optimizer["type"] in ("Adam", "AdamW") and config.take_flag("optimizer.params.adam_w_mode", True)
        recipe["optimizer"] = optimizer | ({"type": "AdamW"} if decouples else {})
    if scheduler := _take_typed(config, "scheduler", _SCHEDULERS):
        warmup = config.take_choice("scheduler.params.warmup_type", ("log", "linear"))
        recipe["scheduler"] = scheduler | ({"warmup_type": warmup} if warmup else {})
    return stated(recipe)


def stated(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None and value != {}}


def _take_typed(config: Config, section: str, types: dict[str, dict[str, Any]]) -> dict[str, Any]:
    if not config.has(section):
        return {}
    kind = config.take_choice(f"{section}.type", types)
    if kind is None:
        raise ZcoreError(f"{section} does not say what it is. Give {section}.type: {' or '.join(types)}.")
    parameters = {name: _take(config, f"{section}.params.{name}", default) for name, default in types[kind].items()}
    return {"type": kind, **stated(parameters)}


def _take(config: Config, key: str, default: Any) -> Any:
    if not isinstance(default, list):
        return config.take_number(key, default)
    values = config.take(key, default)
    if values is not None and not (isinstance(values, list) and len(values) == len(default)):
        raise invalid(key, values, f"{len(default)} numbers, such as {default}")
    return values and [float(as_number(key, each)) for each in values]
