"""What saving and loading both need to know of a user's objects, and of the random state."""

import os
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch

from zcore import TrainingState, ZcoreError
from zcore._builtin.checkpoints.places import Place
from zcore._builtin.checkpoints.remote import RemotePlace, place_at
from zcore._torch.dynamo import COMPILED_MODULE


def folder_at(engine: TrainingState | None, path: object) -> Place:
    """A store is tried again only for as long as the other ranks will wait."""
    if isinstance(path, str | os.PathLike) and os.fspath(path):
        path = place_at("The path of a checkpoint", path)
    if not isinstance(path, Place):
        raise ZcoreError(f"The path of a checkpoint cannot be {path!r}. Give a folder, and the objects as keywords.")
    return path.with_patience(engine.timeout / 2) if engine and isinstance(path, RemotePlace) else path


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


def parameters_in(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def describe_groups(state: TrainingState, optimizer: torch.optim.Optimizer) -> list[list[list[Any]]]:
    """Each parameter's name, where the engine knows it, and shape."""

    def describe(parameter: torch.Tensor) -> list[Any]:
        name = state.name_of(parameter)
        return [name and plain_name(name), list(parameter.shape)]

    return [list(map(describe, group["params"])) for group in optimizer.param_groups]


def plain_name(key: str) -> str:
    """Without what torch.compile adds."""
    return key.replace(f"{COMPILED_MODULE}.", "")


def other_buffers(model: torch.nn.Module, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state}


def inner_tensors(engine: TrainingState, state: Mapping[str, Any]) -> dict[str, Mapping[str, torch.Tensor]]:
    """Those of each quantized weight in a model's state."""
    found = {key: engine.inner_tensors(each) for key, each in state.items() if isinstance(each, torch.nn.Parameter)}
    return {key: inner for key, inner in found.items() if inner is not None}


def random_state(device: torch.device) -> dict[str, Any]:
    return {name: get() for name, (get, _) in _generators(device).items()}


def restore_random_state(device: torch.device, saved: Mapping[str, Any]) -> None:
    for name, (_, restore) in _generators(device).items():
        if name in saved:
            restore(saved[name])


def _generators(device: torch.device) -> dict[str, tuple[Any, Any]]:
    found: dict[str, tuple[Any, Any]] = {"python": (random.getstate, random.setstate)}
    found["cpu"] = torch.get_rng_state, torch.set_rng_state
    if (numpy := sys.modules.get("numpy")) is not None:
        found["numpy"] = numpy.random.get_state, numpy.random.set_state
    if device.type != "cpu" and hasattr(module := torch.get_device_module(device), "get_rng_state"):
        found[device.type] = lambda: module.get_rng_state(device), lambda state: module.set_rng_state(state, device)
    return found
