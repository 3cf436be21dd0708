"""Turns DeepSpeed's keys into settings."""

from typing import Any

from zcore import ZcoreError
from zcore._builtin.deepspeed.config import Config, invalid
from zcore._builtin.deepspeed.leftovers import unneeded
from zcore._builtin.deepspeed.recipe import stated, take_recipe

_ZERO = "zero_optimization"
_DTYPES = {"bf16": "bf16", "bfloat16": "bf16", "bfp16": "bf16", "fp32": "fp32", "float32": "fp32"}
_AUTOCAST = {"bfloat16": "bf16-mixed", "bf16": "bf16-mixed", "float16": "fp16-mixed", "fp16": "fp16-mixed"}


def read_json(text: str) -> tuple[dict[str, Any], list[str]]:
    """The settings, and the keys that are not needed."""
    config = Config(text)
    settings = _take_sharding(config)
    settings["precision"], may_be_fp16 = _take_precision(config)
    settings["reduce_dtype"] = _DTYPES.get(config.take_choice("communication_data_type", _DTYPES) or "")
    settings["loss_scale"] = _take_loss_scale(config) if may_be_fp16 else None
    settings["recipe"] = take_recipe(config)
    idle = set() if may_be_fp16 else {"fp16"}
    return stated(settings), unneeded(config, idle)


def _take_sharding(config: Config) -> dict[str, Any]:
    stage = config.take_number(f"{_ZERO}.stage", 0)
    if stage not in (None, 0, 1, 2, 3):
        raise invalid(f"{_ZERO}.stage", stage, "0, 1, 2 or 3")
    settings: dict[str, Any] = {"stage": stage if stage != 0 else 1}  # stage 1 has the result of 0, in less memory
    optimizer, optimizer_dir = _take_offload(config, "optimizer", "cpu_offload")
    weights, weights_dir = _take_offload(config, "param", "cpu_offload_param")
    if optimizer == "nvme" or weights == "nvme":
        settings["offload"] = {"name": "nvme", "dir": optimizer_dir or weights_dir}
    elif optimizer == "cpu":
        settings["offload"] = "host"
    if stage in (None, 3):  # at any other, DeepSpeed keeps the weights on the device too
        settings["placement"] = {"cpu": "host", "nvme": "auto"}.get(weights or "")
    if (size := config.take_number(f"{_ZERO}.mics_shard_size") or 0) > 0:
        settings["topology"] = {"name": "hybrid", "size": size}
    return settings


def _take_offload(config: Config, what: str, older_key: str) -> tuple[str | None, str | None]:
    """The device, and the folder if that is a disk."""
    section = f"{_ZERO}.offload_{what}"
    is_on_the_host = config.take_flag(f"{_ZERO}.{older_key}")
    device = config.take_choice(f"{section}.device", ("none", "cpu", "nvme")) or ("cpu" if is_on_the_host else None)
    if device != "nvme":
        return device, None
    folder = config.take(f"{section}.nvme_path")
    if not isinstance(folder, str) or not folder:
        raise ZcoreError(f'{section}.device is "nvme". Give {section}.nvme_path a folder on that disk.')
    return device, folder


def _take_precision(config: Config) -> tuple[str | None, bool]:
    """The precision, unless that is left to the script, and whether it may turn out to be fp16."""
    bf16 = config.take_flag("bf16.enabled", config.take_flag("bfloat16.enabled"))
    fp16 = config.take_flag("fp16.enabled")
    if bf16 and fp16:
        raise ZcoreError("bf16.enabled and fp16.enabled are both true. Choose one.")
    if config.left.get("torch_autocast.enabled") is not False and config.take_flag("torch_autocast.enabled"):
        precision = _AUTOCAST.get(config.take_choice("torch_autocast.dtype", _AUTOCAST) or "")
        if precision is None:
            raise ZcoreError('torch_autocast is enabled. Give torch_autocast.dtype: "bfloat16" or "float16".')
        return precision, precision == "fp16-mixed"
    precision = "bf16" if bf16 else "fp16" if fp16 else "fp32" if bf16 is False and fp16 is False else None
    return precision, not bf16 and fp16 is not False


def _take_loss_scale(config: Config) -> dict[str, Any]:
    if not config.has("fp16"):
        return {}
    fixed, power = config.take_number("fp16.loss_scale"), config.take_number("fp16.initial_scale_power")
    if power is not None and not 0 <= power < 128:
        raise invalid("fp16.initial_scale_power", power, "a number from 0 to 127")
    dynamic = {
        "initial": None if power is None else 2.0**power,
        "minimum": config.take_number("fp16.min_loss_scale"),
        "window": config.take_number("fp16.loss_scale_window", 1000),
        "hysteresis": config.take_number("fp16.hysteresis", 2),
    }
    return {"initial": fixed, "window": 0} if fixed else stated(dynamic)
