"""Runs a function that has no rule: on whole copies of its divided tensors."""

from collections.abc import Callable
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.divider import all_whole
from zcore._runtime.divided.lending import note_if_lent, require_no_lost_write
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of
from zcore._torch.tensors import tree_map_only, version_of


def on_whole_tensors(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """What it writes to a copy goes back into the pieces."""
    copies: dict[DividedTensor, torch.Tensor] = {}

    def whole(tensor: DividedTensor) -> torch.Tensor:
        if tensor not in copies:
            copies[tensor] = _counting_writes(all_whole(tensor, name))
        return copies[tensor]

    args, kwargs = tree_map_only(DividedTensor, whole, (args, kwargs))
    if not copies:
        raise ZcoreError(f"{name} got a tensor that is divided over ranks, inside an unknown container.")
    # A collective leaves no mark on what it writes to.
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    if is_collective and (kwargs.get("async_op") or name in ("isend", "irecv")):
        raise ZcoreError(f"{name} cannot run in the background on a tensor that is divided over ranks.")
    versions = [version_of(copy) for copy in copies.values()]
    result = function(*args, **kwargs)
    for (tensor, copy), version in zip(copies.items(), versions, strict=True):
        if version_of(copy) != version:
            _write_back(name, tensor, copy)
            result = tensor if result is copy else result
        elif is_collective:
            _write_back(name, tensor.detach(), copy.detach())
        note_if_lent(name, tensor, copy, result)
    if name in ("numpy", "__array__"):
        result.flags.writeable = False  # a write to this copy would be lost
    return result


def require_writable(name: str, tensor: object) -> None:
    if isinstance(tensor, DividedTensor) and hasattr(local_of(tensor), "_zcore_source"):
        raise ZcoreError(
            f"{name} writes to a weight that is cut over ranks, inside a pass. Write to it between steps, or leave "
            "it out of the topology's plan."
        )


def _counting_writes(copy: torch.Tensor) -> torch.Tensor:
    if not copy.is_inference():
        return copy
    with torch.inference_mode(False):
        return copy.clone()


def _write_back(name: str, tensor: Any, copy: torch.Tensor) -> None:
    require_writable(name, tensor)
    require_no_lost_write([tensor], written=tensor)
    if copy.shape != tensor.shape:
        raise ZcoreError(f"{name} cannot change the shape of a tensor that is divided over ranks, in place.")
    for team, cut in cuts_of(tensor).items():
        copy = team.piece(copy, cut)
    local_of(tensor).copy_(copy)
