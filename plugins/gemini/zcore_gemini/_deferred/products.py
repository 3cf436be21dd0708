"""The formula of a matrix product, with which every deferred tensor begins."""

from collections.abc import Sequence
from typing import Any

import torch

from zcore_gemini._deferred.formula import Formula, call
from zcore_gemini._deferred.matrix import given, without_autocast

aten = torch.ops.aten
PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default}


def product(op: Any, args: Sequence[torch.Tensor]) -> Formula | None:
    """None unless all rows of the left factor meet the same matrix, and the same bias."""
    *bias, left, right = args
    width = right.shape[-1]
    if any(each.dim() != 1 or len(each) != width for each in bias):
        return None
    if left.dtype != right.dtype or not left.is_floating_point() or left.shape[-1] != right.shape[-2]:
        return None
    function = op
    if op is aten.bmm.default:  # matmul and einsum may repeat one matrix for a whole batch
        is_repeated = right.stride(0) == 0 and not (right.requires_grad and torch.is_grad_enabled())
        if len(right) != len(left) or not (len(right) == 1 or is_repeated):
            return None
        function = _times_the_first
    return call(without_autocast(function), [*map(given, bias), given(left, left.shape[:-1]), given(right)], width)


def _times_the_first(rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
    return rows @ matrices[0]
