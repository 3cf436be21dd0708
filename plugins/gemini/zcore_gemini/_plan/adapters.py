"""Quantizes a model that is on the meta device, and gives it an adapter. The libraries' own code does both."""

import importlib
from typing import Any

import torch

import zcore
from zcore_gemini._plan.job import Job
from zcore_gemini._targets import DTYPES

QUANTIZATIONS: dict[str, dict[str, Any]] = {
    "4bit": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4bit-double": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}
"""Each as the arguments of transformers' `BitsAndBytesConfig`."""


def apply_to(model: Any, job: Job, name: str) -> None:
    """Call it under the meta device. A transformers model is quantized as its config says, unless the job says."""
    config = getattr(getattr(model, "config", None), "quantization_config", None)
    if job.quantize is not None:
        compute = DTYPES[job.precision.removesuffix("-mixed")]
        config = {"quant_method": "bitsandbytes", "bnb_4bit_compute_dtype": compute} | QUANTIZATIONS[job.quantize]
    if config is not None and not any(map(zcore.weight_format, model.parameters())):
        _replace_layers(model, config, name)
    if job.lora is not None:
        peft = importlib.import_module("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(r=job.lora, target_modules="all-linear"), model)
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if (form := zcore.weight_format(parameter)) is not None:
                form.adapt(module, parameter, torch.device("cpu"))  # where its tables will be read


def inner_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Those of all its quantized weights, by the names that the engine gives them."""
    found: dict[str, torch.Tensor] = {}
    for name, parameter in model.named_parameters():
        inner = None if (form := zcore.weight_format(parameter)) is None else form.inner_tensors(parameter)
        found |= {f"{name}.{key}": tensor for key, tensor in (inner or {}).items()}
    return found


def _replace_layers(model: Any, config: Any, name: str) -> None:
    if not hasattr(model, "config_class"):
        raise zcore.ZcoreError(f"--quantize needs a transformers model. Have {name} build its quantized layers itself.")
    quantizer = importlib.import_module("transformers.quantizers").AutoHfQuantizer.from_config(
        config, pre_quantized=False
    )
    if (method := quantizer.quantization_config.quant_method) != "bitsandbytes":
        raise zcore.ZcoreError(f"{name} is quantized by {method}. Give file.py:function, which builds it so.")
    if "bitsandbytes" not in zcore.installed("weights"):
        raise zcore.ZcoreError(f"Quantized weights need a plugin, for {name} as for any. Install zcore-quantized.")
    quantizer.preprocess_model(model, device_map=None)
    quantizer.postprocess_model(model)
