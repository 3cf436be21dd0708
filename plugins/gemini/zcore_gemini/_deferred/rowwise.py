"""Which operators give a deferred result on a deferred tensor, and how one runs on a tile."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.tensor import Deferred
from zcore_gemini._retry import is_random

aten = torch.ops.aten
OVER_A_ROW = {aten._softmax.default, aten._log_softmax.default}
_COPIES = {aten._to_copy.default, aten.clone.default}
PICKS = {aten.index.Tensor, aten.index_select.default}
LEAN = {*OVER_A_ROW, *_COPIES, aten.mul.Tensor, aten.div.Tensor, aten.add.Tensor, aten.tanh.default}
"""Their backward makes one tensor, where that of others may have several temporaries."""


@functools.cache
def works_by_rows(op: Any) -> bool:
    if op in OVER_A_ROW or op in _COPIES or op in PICKS:
        return True
    if not private.name_of(op) or torch.Tag.pointwise not in op.tags or is_random(op):
        return False
    schema = private.schema_of(op)
    return len(schema.returns) == 1 and not any(each.is_out for each in schema.arguments)


def keeps_the_rows(op: Any, wide: Deferred, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether the real result would lie row after row, on this device."""
    if not wide.dim() or private.operands((), kwargs) or kwargs.get("pin_memory"):
        return False
    if (kwargs.get("device") or wide.device) != wide.device or kwargs.get("layout") not in (None, torch.strided):
        return False
    if op in OVER_A_ROW:
        return args[1] in (-1, wide.dim() - 1)
    if (order := kwargs.get("memory_format")) not in (None, torch.preserve_format):
        return order is torch.contiguous_format
    strides = [stride for size, stride in zip(wide.shape, wide.stride(), strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)


def may_be_replaced(target: torch.Tensor) -> bool:
    """Whether a write to it is one to its whole matrix, and is seen by any graph that the matrix has."""
    if not isinstance(target, Deferred) or target.matrix.values is not None:
        return False
    if (formula := target.matrix.formula) is None:
        return False
    rows, width = target.matrix.rows, target.matrix.width
    is_all = target.is_contiguous() and target.numel() == rows * width and target.shape[-1] == width
    has_no_graph = not any(origin.has_a_graph for origin in formula.origins)
    return is_all and (target.requires_grad if torch.is_grad_enabled() else has_no_graph)


def on_a_tile(op: Any, constants: list[Any], places: list[int], kwargs: dict[str, Any], *tiles: torch.Tensor) -> Any:
    args = list(constants)
    for place, tile in zip(places, tiles, strict=True):
        args[place] = tile
    if private.schema_of(op).is_mutable:
        args[0] = args[0].clone()
    return op(*args, **kwargs)


def stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """One that takes no memory, and gives a result of the same dtype."""
    return torch.ones([0, 1] if tensor.dim() else [], dtype=tensor.dtype, device=tensor.device)
