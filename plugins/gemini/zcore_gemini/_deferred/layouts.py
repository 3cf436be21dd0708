"""The order of a tensor's dimensions in memory. A deferred result has the one that the real result would."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.tensor import View


def order_in_memory(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, the outermost first. One that has a single element, or repeats one, keeps its place."""
    long = [dim for dim, size in enumerate(tensor.shape) if size > 1 and tensor.stride(dim)]
    by_stride = iter(sorted(long, key=tensor.stride().__getitem__, reverse=True))
    return [next(by_stride) if dim in long else dim for dim in range(tensor.dim())]


def order_of_the_result(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[int]:
    """Each operator has its own rule for operands that are transposed, so it is tried on tiny ones."""
    orders = [order_in_memory(each) for each in args if isinstance(each, torch.Tensor)]
    if all(order == sorted(order) for order in orders):
        return max(orders, key=len)
    with private.no_dispatch():
        tiny = [_in_miniature(each) if isinstance(each, torch.Tensor) else each for each in args]
        return order_in_memory(op(*tiny, **kwargs))


def _in_miniature(tensor: torch.Tensor) -> torch.Tensor:
    """One with the same order in memory, that repeats in the same dimensions."""
    shape = [min(size, 2) for size in tensor.shape]
    distinct = [size if stride else 1 for size, stride in zip(shape, tensor.stride(), strict=True)]
    blank = torch.empty_permuted(distinct, order_in_memory(tensor), dtype=tensor.dtype, device=tensor.device)
    return blank.fill_(1).expand(shape)


def as_rows(tensor: torch.Tensor) -> View:
    """For one that is transposed, or is a column such as `logits[..., 0]`, which is rows of one element."""
    order = order_in_memory(tensor)
    is_a_column = tensor.stride(order[-1]) != 1
    return lambda each: each.permute(order).unsqueeze(-1) if is_a_column else each.permute(order)
