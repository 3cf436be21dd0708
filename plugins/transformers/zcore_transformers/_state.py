"""`save_state` and `load_state`. Accelerate writes its small files, and the engine the models and optimizers.

A user's hook is given a list with each model's weights, or of the models. It takes out those that it saves or loads
itself. So that no model is made whole for nothing, the weights are read only if a hook looks into them.
"""

import functools
import os
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list

from zcore import Engine, ZcoreError

SHARDED = "sharded"
"""The folder, inside Accelerate's, that is a zcore checkpoint."""


class UnreadWeights(UserDict[str, Any]):
    """A model's state dict, which is made at its first use."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.model = model

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self.model.state_dict()

    def copy(self) -> Any:
        return self.data.copy()

    @property
    def is_unread(self) -> bool:
        return "data" not in vars(self)


def take_from_accelerate(models: Sequence[torch.nn.Module], weights: list[Any]) -> list[int]:
    """After the user's hooks: the indices of the models that the engine is to save. Every rank calls it.

    Hooks often act on the main process alone, so that decides. If one has read or replaced any weights that are left,
    Accelerate writes them all whole, since it names its files by their place in the list.
    """
    untouched = all(isinstance(each, UnreadWeights) and each.is_unread for each in weights)
    mine = [models.index(each.model) for each in weights] if untouched else []
    weights[:] = [] if untouched else [each.data if isinstance(each, UnreadWeights) else each for each in weights]
    return broadcast_object_list([mine])[0]


def named(
    models: Mapping[int, torch.nn.Module], optimizers: Sequence[Any], loose: torch.nn.ParameterList
) -> dict[str, Any]:
    """The objects of a checkpoint, under the names that Accelerate gives their files."""
    objects = {_name("model", index): model for index, model in models.items()}
    objects |= {_name("optimizer", index): each.optimizer for index, each in enumerate(optimizers)}
    return objects | ({"parameters": loose} if len(loose) else {})


def save(engine: Engine, folder: str | os.PathLike[str], objects: Mapping[str, Any]) -> None:
    """It comes last, so a folder with a whole checkpoint in it is finished."""
    engine.save(Path(folder, SHARDED), **objects, contents={"names": sorted(objects)})


def load(engine: Engine, folder: str, objects: Mapping[str, Any]) -> list[str]:
    """Load those of the objects that the engine has saved, and return their names."""
    if not Path(folder, SHARDED).exists():
        if not any(Path(folder).glob("*model*.*")) and not any(Path(folder).glob("optimizer*.bin")):
            raise ZcoreError(
                f"{folder} has no models or optimizers: its save_state did not finish. Load an earlier one."
            )
        return []  # it is a folder of Accelerate's own
    contents: dict[str, Any] = {}
    engine.load(Path(folder, SHARDED), contents=contents)
    wanted = {name: each for name, each in objects.items() if name in contents["names"] or "model" not in name}
    if wanted:
        engine.load(Path(folder, SHARDED), **wanted)
    return list(wanted)


def _name(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind
