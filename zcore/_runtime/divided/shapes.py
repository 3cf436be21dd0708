"""Rules for functions that rearrange a tensor, or put several together."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from zcore._kernel.axes import Cut
from zcore._runtime.divided.call import Call, dims_in, require, rule_for, sizes_in
from zcore._runtime.divided.cuts import lengths_of, moved, reshaped
from zcore._torch.modes import unobserved


def _in_shape(call: Call, piece: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    cut = reshaped(call.cut, call.lead.shape, shape)
    require(cut)
    assert cut is not None
    own = list(shape)
    own[cut.dim] = lengths_of(cut)[call.team.index] * cut.repeats
    return call.team.join(piece.reshape(own), cut)  # a piece need not have the strides that the whole would


@rule_for("view reshape")
def _reshape(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    shape, numel = sizes_in(args, kwargs), input.shape.numel()
    if shape.count(-1) == 1 and (known := -math.prod(shape)):
        shape[shape.index(-1)] = numel // known
    require(math.prod(shape) == numel and min(shape) > 0)
    return _in_shape(call, call.only(input), shape)


@rule_for("flatten unflatten squeeze unsqueeze ravel")
def _regroup(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with unobserved():  # torch itself works out the shape, and raises its own errors
        shape = call.function(torch.empty(input.shape, device="meta"), *args, **kwargs).shape
    return _in_shape(call, call.only(input), shape)


@rule_for("view_as reshape_as expand_as")
def _like(call: Call, input: torch.Tensor, other: torch.Tensor) -> Any:
    return getattr(input, call.name.removesuffix("_as"))(other.shape)


@rule_for("transpose swapaxes swapdims")
def _transpose(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    first, second = dims_in(sizes_in(args, kwargs), input)
    dim = {first: second, second: first}.get(call.cut.dim, call.cut.dim)
    return call.join(call.only(input).transpose(first, second), dim)


@rule_for("permute movedim moveaxis t T mT")
def _permute(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A small tensor that is longer in the cut dimension shows where that goes."""
    with unobserved():
        marked = torch.empty([1 + (dim == call.cut.dim) for dim in range(input.ndim)], device="meta")
        dim = call.function(marked, *args, **kwargs).shape.index(2)
    return call.join(call.function(call.only(input), *args, **kwargs), dim)


@rule_for("expand broadcast_to")
def _expand(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    shape, dim = sizes_in(args, kwargs), call.cut.dim - input.ndim
    require(len(shape) >= input.ndim and shape[dim] in (-1, input.shape[dim]))
    shape[dim] = -1
    return call.join(call.only(input).expand(shape), dim)


@rule_for("repeat")
def _repeat(call: Call, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    counts, dim = sizes_in(args, kwargs), call.cut.dim - input.ndim
    require(len(counts) >= input.ndim and counts[dim] == 1)
    return call.join(call.only(input).repeat(counts), dim)


@rule_for("repeat_interleave")
def _repeat_interleave(call: Call, input: torch.Tensor, repeats: Any = None, dim: Any = None, **_: Any) -> Any:
    require(isinstance(repeats, int) and repeats > 0 and isinstance(dim, int))
    piece, cut = call.only(input).repeat_interleave(repeats, dim), call.cut
    if dim % input.ndim == cut.dim:
        cut = Cut(cut.dim, tuple(bound * repeats for bound in cut.bounds), cut.repeats)
    return call.team.join(piece, cut)


@rule_for("", F.pad)
def _pad(call: Call, input: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    place = 2 * (input.ndim - 1 - call.cut.dim)
    require(mode == "constant" and not any(pad[place : place + 2]))
    return call.join(F.pad(call.only(input), pad, mode, value))


@rule_for("cat concat concatenate")
def _cat(call: Call, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    """It takes an empty vector for nothing, which is how a cache starts."""
    filled = [tensor for tensor in tensors if tensor.shape != (0,)]
    require(dims_in(dim, call.lead) != [call.cut.dim] or len(filled) == 1)
    require(all(each.ndim == call.lead.ndim and each.shape[call.cut.dim] > 1 for each in filled))
    pieces = [tensor if tensor.shape == (0,) else call.along(tensor, call.cut.dim) for tensor in tensors]
    return call.join(torch.cat(pieces, dim))


@rule_for("stack")
def _stack(call: Call, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    require(all(tensor.shape == call.lead.shape for tensor in tensors))
    result = torch.stack([call.along(tensor, call.cut.dim) for tensor in tensors], dim)
    return call.team.join(result, moved(call.cut, call.cut.dim + (dim % result.ndim <= call.cut.dim)))
