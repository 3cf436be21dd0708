"""`save_state` and `load_state`. Accelerate writes its small files, and the engine the models and optimizers.

A user's hook is given a list with each model's weights, or of the models. It takes out those that it saves or loads
itself. So that no model is made whole for nothing, the weights are read only if a hook looks into them.
"""

import functools
import os
import shutil
from collections import UserDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import SCALER_NAME, broadcast_object_list

from zcore import Engine, ZcoreError

SHARDED = "sharded"
"""The folder, inside Accelerate's, that is a zcore checkpoint."""
UNFINISHED = "unfinished"
"""The file that is there during a save. Accelerate rewrites its own in place, so they may then be of two saves."""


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
    if untouched:
        weights.clear()
    return broadcast_object_list([mine])[0]


def read(weights: list[Any]) -> None:
    """Make whole those that are left to Accelerate."""
    weights[:] = [each.data if isinstance(each, UnreadWeights) else each for each in weights]


def named(
    models: Mapping[int, torch.nn.Module], optimizers: Sequence[Any], loose: torch.nn.ParameterList
) -> dict[str, Any]:
    """The objects of a checkpoint, under the names that Accelerate gives their files."""
    objects = {_name("model", index): model for index, model in models.items()}
    objects |= {_name("optimizer", index): each.optimizer for index, each in enumerate(optimizers)}
    return objects | ({"parameters": loose} if len(loose) else {})


def begin(folder: str) -> None:
    Path(folder, UNFINISHED).touch()


def save(engine: Engine, folder: str | os.PathLike[str], objects: Mapping[str, Any]) -> None:
    engine.save(Path(folder, SHARDED), **objects, contents={"names": sorted(objects)})


def finish(engine: Engine, folder: str | os.PathLike[str], is_sharded: bool) -> None:
    if not is_sharded and engine.precision.startswith("fp16"):
        scaler = torch.amp.GradScaler("cpu", init_scale=engine.loss_scale)
        torch.save(scaler.state_dict(), Path(folder, SCALER_NAME))
    if not is_sharded and Path(folder, SHARDED, "manifest.json").exists():
        shutil.rmtree(Path(folder, SHARDED))  # an earlier save's, which a load would prefer
    Path(folder, UNFINISHED).unlink()


def load(engine: Engine, folder: str, objects: Mapping[str, Any]) -> list[str]:
    """Load those of the objects that the engine has saved, and return their names."""
    if Path(folder, UNFINISHED).exists():
        raise ZcoreError(f"The last save_state to {folder} did not finish. Load an earlier one.")
    if not Path(folder, SHARDED).exists():
        if Path(folder, SCALER_NAME).exists():
            engine.loss_scale = torch.load(Path(folder, SCALER_NAME), weights_only=True)["scale"]
        return []  # it has Accelerate's ordinary files
    contents: dict[str, Any] = {}
    engine.load(Path(folder, SHARDED), contents=contents)
    wanted = {name: each for name, each in objects.items() if name in contents["names"] or "model" not in name}
    if wanted:
        engine.load(Path(folder, SHARDED), **wanted)
    return list(wanted)


def _name(kind: str, index: int) -> str:
    return f"{kind}_{index}" if index else kind
