"""What saving and loading both need to know of a user's objects, and of the engine's own state."""

import os
import random
import sys
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._optim.binding import Binding, bind
from zcore._optim.kinds import Update
from zcore._paths import local_path
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight

_SCHEDULES = 1  # changes with the meaning of a learned schedule, which is then learned again


def folder_at(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ZcoreError(f"The path of a checkpoint cannot be {path!r}. Give a folder, and the objects as keywords.")
    return local_path("The path of a checkpoint", path)


def kinds_of(objects: Mapping[str, Any]) -> dict[str, str]:
    if not objects:
        raise ZcoreError("Name the objects as keywords, as in (path, model=model, optimizer=optimizer).")
    kinds = {}
    for name, value in sorted(objects.items()):
        if not name.isidentifier():
            raise ZcoreError(f"{name!r} cannot name an object of a checkpoint. Use a Python identifier.")
        if isinstance(value, torch.nn.Module | torch.optim.Optimizer):
            kinds[name] = "model" if isinstance(value, torch.nn.Module) else "optimizer"
        elif isinstance(value, dict) or (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
            kinds[name] = "state"
        else:
            raise ZcoreError(
                f"{name} is a {type(value).__name__}. An object of a checkpoint is a model, an optimizer, a dict, or "
                "has state_dict() and load_state_dict(). Put other values in a dict."
            )
    return kinds


def weight_of(runtime: Runtime, value: object) -> Weight | None:
    weight = getattr(value, "_zcore_weight", None)
    if weight is not None and weight.data.runtime is not runtime:
        raise ZcoreError(f"{weight.name} belongs to another engine. Save and load it through that one.")
    return weight


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def divided_binding(runtime: Runtime, value: object) -> Binding | None:
    """The binding of an optimizer whose state is divided over the ranks."""
    if isinstance(value, torch.optim.Optimizer) and any(weight_of(runtime, p) for p in parameters_of(value)):
        binding = bind(runtime, value)
        return None if binding.update is Update.WHOLE else binding
    return None


def describe_groups(optimizer: torch.optim.Optimizer) -> list[list[list[Any]]]:
    """Each parameter's name, where the engine knows it, and shape."""

    def describe(parameter: torch.Tensor) -> list[Any]:
        weight = getattr(parameter, "_zcore_weight", None)
        return [weight and plain_name(weight.name), list(parameter.shape)]

    return [list(map(describe, group["params"])) for group in optimizer.param_groups]


def plain_name(key: str) -> str:
    """Without what torch.compile adds."""
    return key.replace(f"{private.COMPILED_MODULE}.", "")


def other_buffers(model: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}


def is_unfilled(runtime: Runtime, buffer: torch.Tensor) -> bool:
    return any(prepared.is_unfilled(buffer) for prepared in runtime.models.values())


def engine_state(runtime: Runtime) -> dict[str, Any]:
    generators = {name: get() for name, (get, _) in _generators(runtime.device).items()}
    state = {"random": generators, "schedules": {_arrangement(runtime): runtime.passes.learned()}}
    return state | ({"loss_scale": runtime.loss_scale.state()} if runtime.loss_scale.enabled else {})


def restore_engine(runtime: Runtime, state: Mapping[str, Any], is_own: bool) -> None:
    """A rank that the checkpoint did not have keeps its random state, or it would repeat another's dropout."""
    if runtime.loss_scale.enabled and "loss_scale" in state:
        runtime.loss_scale.restore(**state["loss_scale"])
    if learned := state["schedules"].get(_arrangement(runtime)):  # they fix the order in which gradients are summed
        runtime.passes.relearn(**learned)
    for name, (_, restore) in _generators(runtime.device).items():
        if is_own and name in state["random"]:
            restore(state["random"][name])


def _arrangement(runtime: Runtime) -> int:
    units = [(unit.info.parameters, unit.info.weights) for unit in runtime.units]
    return zlib.crc32(repr([_SCHEDULES, runtime.settings.stage, runtime.party.size, units]).encode())


def _generators(device: torch.device) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"python": (random.getstate, random.setstate)}
    found["cpu"] = torch.get_rng_state, torch.set_rng_state
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
        found[device.type] = lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
    return found
