"""The tables inside a module."""

from typing import Any

import torch

NormWithStatistics = torch.nn.modules.batchnorm._NormBase


def inside_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module is not None


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    return module._parameters


def replace_parameters(module: torch.nn.Module, table: dict[str, Any]) -> None:
    vars(module)["_parameters"] = table


def hook_tables_of(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks, module._state_dict_pre_hooks, module._state_dict_hooks


def structure_of(module: torch.nn.Module) -> tuple[Any, ...]:
    """Changes when a module is compiled, or its children are."""
    attributes = vars(module)
    return attributes.get("_compiled_call_impl"), attributes.get("forward"), *module._modules.values()
