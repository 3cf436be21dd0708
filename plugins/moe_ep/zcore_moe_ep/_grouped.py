"""Multiplies runs of rows, each by its own matrix, with no padding."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F

from zcore import Allocator

_ALIGNMENT = 16  # bytes, of the rows of every operand of torch's kernel


@attrs.frozen
class Runs:
    """The length of each run of rows, on the host and on the device."""

    lengths: Sequence[int]
    counts: torch.Tensor
    empty: Allocator | None = None
    """An engine's, whose host memory is reused and so has no page faults."""

    def new(self, like: torch.Tensor, *shape: int) -> torch.Tensor:
        if self.empty is None or not like.is_cpu:
            return like.new_empty(shape)
        numel = math.prod(shape)
        step = 1 << max(numel.bit_length() - 4, 0)  # so that sizes recur, though the numbers of tokens do not
        return self.empty(-(-numel // step) * step, like.dtype, like.device)[:numel].view(shape).detach()


def grouped_linear(rows: torch.Tensor, weights: torch.Tensor, runs: Runs) -> torch.Tensor:
    """`F.linear(run, weight)` for each run and weight, end to end."""
    kind = rows.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) and rows.dtype != torch.float64:
        rows, weights = (tensor.to(torch.get_autocast_dtype(kind)) for tensor in (rows, weights))
    return _Grouped.apply(rows, weights, runs)


def _has_kernel(rows: torch.Tensor) -> bool:
    """Elsewhere torch's grouped product is a loop too, which first waits for the device."""
    return rows.is_cuda and rows.dtype == torch.bfloat16 and torch.cuda.get_device_capability(rows.device)[0] in (9, 10)


def _offsets(rows: torch.Tensor, widths: Sequence[int], runs: Runs) -> torch.Tensor | None:
    """For torch's kernel, if it can be used."""
    aligned = all(width * rows.itemsize % _ALIGNMENT == 0 for width in widths)
    return runs.counts.cumsum(0, dtype=torch.int32) if _has_kernel(rows) and aligned and all(runs.lengths) else None


class _Grouped(torch.autograd.Function):
    """Each product is written where it belongs, where autograd would stack and concatenate them afterwards."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, weights: torch.Tensor, runs: Runs) -> torch.Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.runs = runs
        ctx.writes_only_results = True  # so the rest of its block may be recomputed
        if (offsets := _offsets(rows, weights.shape[1:], runs)) is not None:
            return F.grouped_mm(rows.contiguous(), weights.mT, offs=offsets)
        result = runs.new(rows, len(rows), weights.shape[1])
        for run, weight, out in zip(rows.split(runs.lengths), weights.mT, result.split(runs.lengths), strict=True):
            torch.mm(run, weight, out=out)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, torch.Tensor | None, None]:
        (rows, weights), runs, gradient = ctx.saved_tensors, ctx.runs, gradient.contiguous()
        of_rows = _Grouped.apply(gradient, weights.mT, runs) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_rows, None, None
        pairs = zip(gradient.split(runs.lengths), rows.split(runs.lengths), strict=True)
        if torch.is_grad_enabled():
            return of_rows, torch.stack([left.T @ right for left, right in pairs]), None
        if (offsets := _offsets(rows, weights.shape[1:], runs)) is not None:
            return of_rows, F.grouped_mm(gradient.T, rows.contiguous(), offs=offsets), None
        of_weights = runs.new(rows, *weights.shape)
        for (left, right), out in zip(pairs, of_weights, strict=True):
            torch.mm(left.T, right, out=out)
        return of_rows, of_weights, None
