"""The memory of a matrix product on the CPU. Its scratch hangs on the dtype, the strides and the processor."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private

NARROW = torch.bfloat16, torch.float16


def product(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """Of two matrices, or of two batches of them. They may follow a term to add."""
    *_, left, right = private.operands(args, {})
    at_once = min(len(left), torch.get_num_threads()) if left.dim() == 3 else 1
    sums = at_once * left.shape[-2] * right.shape[-1] * _bytes_of_a_sum(left)
    return _copy_of(left) + _copy_of(right) + sums


def grouped_product(args: Sequence[Any], kwargs: Mapping[str, Any], results: int) -> int:
    """It takes one group at a time. Where the groups divide the rows, `ends` says where each one does."""
    left, right, *rest = args
    rows, each = left.shape[-2], _bytes_of_a_sum(left)
    if each and left.dim() < right.dim():
        ends = rest[0]
        rows = int(ends.diff(prepend=ends.new_zeros(1)).max())
    return rows * right.shape[-1] * each


def grouped_shape(left: torch.Tensor, right: torch.Tensor, ends: Any = None, *rest: object) -> torch.Size:
    """torch's meta kernel knows it only in bf16. Results are stacked, unless groups divide their rows or columns."""
    groups = [] if left.dim() != right.dim() else [len(left if left.dim() == 3 else ends)]
    return torch.Size([*groups, left.shape[-2], right.shape[-1]])


def _bytes_of_a_sum(left: torch.Tensor) -> int:
    """A processor that has no instructions for a narrow dtype makes the whole result in fp32 first."""
    if left.dtype not in NARROW:
        return 0
    if private.onednn_takes(left.dtype):
        has = torch.cpu.get_capabilities()
        is_widened = left.dtype is torch.bfloat16 and has.get("avx512_f") and not has.get("avx512_bf16")
    else:
        is_widened = left.stride(-1) != 1  # as for a weight's gradient
    return torch.float32.itemsize if is_widened else 0


def _copy_of(factor: torch.Tensor) -> int:
    """BLAS reads a matrix by rows or by columns. oneDNN also wants no gaps, and no repeats, in a batch."""
    if factor.is_contiguous():
        return 0
    if factor.dim() == 3 and private.onednn_takes(factor.dtype):
        return 0 if factor.mT.is_contiguous() else factor.nbytes
    (rows, columns), (down, across) = factor.shape[-2:], factor.stride()[-2:]
    is_readable = (across == 1 and down >= columns) or (down == 1 and across >= rows)
    return 0 if is_readable else rows * columns * factor.itemsize
