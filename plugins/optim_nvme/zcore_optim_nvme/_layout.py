"""Whether tensors may be treated as flat runs of memory, as the native kernel and torch's fused one treat them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def is_plain(tensor: Tensor) -> bool:
    """Whether a tensor's values are what its memory holds. A subclass may keep them anywhere."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_neg() or tensor.is_conj())


def are_flat(tensors: Sequence[Tensor]) -> bool:
    """Whether tensors of one shape each fill a run of memory, with their elements in the same order."""
    if not all(map(is_plain, tensors)):
        return False
    if all(tensor.is_contiguous() for tensor in tensors):
        return True
    first = tensors[0]
    expected = 1
    for dim in sorted(range(first.dim()), key=first.stride):
        if first.size(dim) > 1 and any(tensor.stride(dim) != expected for tensor in tensors):
            return False
        expected *= first.size(dim)
    return True


def has_memory(tensor: Tensor) -> bool:
    """False for a plain tensor whose storage was shrunk under it, which is how sharding frees one."""
    if tensor.numel() == 0 or tensor.is_meta:
        return True
    if tensor.is_contiguous():
        span = tensor.numel()
    else:
        span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (tensor.storage_offset() + span) * tensor.element_size() <= tensor.untyped_storage().nbytes()
