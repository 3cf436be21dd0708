"""A sharded checkpoint: the engine saves modules and optimizers, and with them a pickle of all the rest."""

import inspect
import io
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.utilities.seed import isolate_rng

from zcore import Engine, ZcoreError

_REST = "lightning"


def is_sharded(path: str | os.PathLike[str]) -> bool:
    """Lightning's own checkpoint is one file."""
    return get_filesystem(path).isdir(os.fspath(path))


def can_be_sharded(module: torch.nn.Module) -> bool:
    """Not if it has a `state_dict` of its own that cannot give the parameters themselves."""
    try:
        inspect.signature(module.state_dict).bind(keep_vars=True)
    except TypeError:
        return False
    return True


def save(engine: Engine, path: Any, objects: Mapping[str, Any], rest: Mapping[str, Any], storage_options: Any) -> None:
    """As in Lightning, the rest is rank 0's."""
    if storage_options is not None:
        raise ZcoreError("storage_options has no meaning for a sharded checkpoint. Leave it out.")
    contents: dict[str, Any] = {"objects": sorted(objects)}
    if engine.rank == 0:
        torch.save(rest, pickled := io.BytesIO())
        contents["pickled"] = torch.frombuffer(pickled.getbuffer(), dtype=torch.uint8)
    engine.save(path, **objects, **{_REST: contents})


def load(engine: Engine, path: Any, objects: Mapping[str, Any]) -> None:
    """As in Lightning, the random state stays as the script has seeded it."""
    with isolate_rng():
        engine.load(path, **objects)


def load_rest(engine: Engine, path: Any, weights_only: bool | None) -> tuple[dict[str, Any], list[str]]:
    """That, and the names of the objects that the engine has saved."""
    contents: dict[str, Any] = {}
    load(engine, path, {_REST: contents})
    pickled = [contents["pickled"].numpy().tobytes() if engine.rank == 0 else b""]
    dist.broadcast_object_list(pickled)
    return torch.load(io.BytesIO(pickled[0]), map_location="cpu", weights_only=weights_only), contents["objects"]
