"""The YAML of `accelerate launch` as a settings file. TRL publishes its settings for DeepSpeed in this form."""

import json
from collections.abc import Mapping
from typing import Any

import yaml

import zcore
from zcore import ZcoreError

_KEYS = {
    "zero_stage": "zero_optimization.stage",
    "offload_optimizer_device": "zero_optimization.offload_optimizer.device",
    "offload_optimizer_nvme_path": "zero_optimization.offload_optimizer.nvme_path",
    "offload_param_device": "zero_optimization.offload_param.device",
    "offload_param_nvme_path": "zero_optimization.offload_param.nvme_path",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "gradient_clipping",
}
"""Those of `deepspeed_config`, each with its name in DeepSpeed's JSON."""
_TUNING = """
    deepspeed_exclusion_filter deepspeed_hostfile deepspeed_inclusion_filter deepspeed_moe_layer_cls_names
    deepspeed_multinode_launcher zero3_init_flag zero3_save_16bit_model
"""
_LAUNCHING = """
    compute_environment debug downcast_bf16 dynamo_config enable_cpu_affinity gpu_ids machine_rank main_process_ip
    main_process_port main_training_function num_machines num_processes rdzv_backend same_network tpu_env
    tpu_use_cluster tpu_use_sudo
"""
_KINDS = ("DEEPSPEED", "NO", "MULTI_GPU", "MULTI_CPU")
USE_A_TOPOLOGY = 'the engine\'s setting topology, with the name "tensor" or "context" and a size'


def read_yaml(text: str) -> tuple[dict[str, Any], list[str]]:
    """The settings, and the keys that are not needed."""
    if not (config := _parse(text)):
        raise ZcoreError("it is empty. `accelerate config` writes such a file.")
    if config.get("parallelism_config"):
        raise ZcoreError(f"zcore cannot honour parallelism_config. Write the settings in TOML, with {USE_A_TOPOLOGY}.")
    if (kind := _word(config.pop("distributed_type", "no")).upper()) not in _KINDS:
        raise ZcoreError(f"zcore cannot honour distributed_type: {kind}. It reads {', '.join(_KINDS)}.")
    section = _table("deepspeed_config", config.pop("deepspeed_config", None))
    settings, unneeded = _read_deepspeed(section) if kind == "DEEPSPEED" else ({}, [])
    precision = _word(config.pop("mixed_precision", "no"))
    if precision not in ("no", "bf16", "fp16"):
        raise ZcoreError(f"zcore cannot honour mixed_precision: {precision}. Give no, bf16 or fp16.")
    if precision != "no":  # DeepSpeed casts the model, and Accelerate alone uses autocast
        settings["precision"] = precision if kind == "DEEPSPEED" else f"{precision}-mixed"
    if _word(config.pop("use_cpu", False)) in ("true", "yes"):
        settings["device"] = "cpu"
    return settings, unneeded + _unneeded({key: value for key, value in config.items() if value != {}}, _LAUNCHING)


def _read_deepspeed(section: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    path = section.pop("deepspeed_config_file", None)
    flat = {_KEYS[key]: section.pop(key) for key in _KEYS if key in section}
    if path is not None and flat:
        raise ZcoreError(f"deepspeed_config has both deepspeed_config_file and {next(iter(flat))}. Keep one.")
    if path is not None:
        return zcore.load_settings(str(path)), _unneeded(section, _TUNING)
    settings, unneeded = zcore.installed("formats")["json"](json.dumps({_KEYS["zero_stage"]: 2} | flat, default=str))
    return settings, unneeded + _unneeded(section, _TUNING)


def _parse(text: str) -> dict[str, Any]:
    try:
        return _table("it", yaml.safe_load(text))
    except yaml.YAMLError as error:
        raise ZcoreError(f"it is not valid YAML: {error}") from None


def _table(name: str, value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise ZcoreError(f"{name} is not a table of keys, as `accelerate config` writes.")
    return {str(key): each for key, each in (value or {}).items() if each is not None}


def _word(value: Any) -> str:
    """YAML reads an unquoted no as false."""
    return "no" if value is False else str(value).strip().lower()


def _unneeded(left: Mapping[str, Any], harmless: str) -> list[str]:
    for key in left:
        if key not in harmless.split():
            hint = zcore.suggestion(key, [*harmless.split(), *_KEYS, "mixed_precision"])
            raise ZcoreError(
                f"zcore has nothing for the key {key}, which may change the result.{hint} "
                "A YAML file is read as Accelerate's. Write zcore's own settings in TOML."
            )
    return list(left)
