"""Rules for functions that work element by element."""

import functools
import re
from typing import Any

import torch
import torch.nn.functional as F

from zcore._runtime.divided.call import Call, require, rule_for, sizes_in
from zcore._runtime.divided.tensor import cuts_of, local_of, locals_of
from zcore._runtime.divided.views import outline_of

# Those that torch does not tag as pointwise.
_NAMES = """
    contiguous detach data cpu cuda float double half bfloat16 long int short byte bool real imag conj
    copy_ fill_ zero_ masked_fill masked_fill_ zeros_like ones_like empty_like full_like isfinite isclose polar complex
    square absolute multiply divide subtract negative floor_divide nan_to_num
    __eq__ __ne__ __lt__ __le__ __gt__ __ge__ __and__ __or__ __xor__ __invert__ __iand__ __ior__ __rand__ __ror__
    __pow__ __rpow__ __rsub__ __rdiv__ __rtruediv__ __floordiv__ __rfloordiv__ __mod__ __neg__ __pos__ __abs__
"""
_WRITES = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")
_ACTIVATIONS = F.gelu, F.softplus, F.logsigmoid, F.leaky_relu, F.elu, F.hardtanh, F.hardswish, F.relu6, F.mish


@functools.lru_cache(maxsize=1024)
def is_tagged_pointwise(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name == "equal" or all(getattr(owner, name, None) is not function for owner in (torch, torch.Tensor, F)):
        return False
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    tags = {tag for overload in packet.overloads() for tag in getattr(packet, overload).tags} if packet else set()
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether a function changes its first argument."""
    return bool(_WRITES.fullmatch(name) or kwargs.get("inplace"))


@rule_for(_NAMES, *_ACTIVATIONS)
def elementwise(call: Call, *args: Any, **kwargs: Any) -> Any:
    require(not writes(call.name, kwargs) or (args and args[0] is call.lead))
    dim, piece = call.cut.dim - call.lead.ndim, call.piece

    def local(value: Any) -> Any:
        return piece if value is call.lead else call.along(value, dim)

    result = call.function(*map(local, args), **{name: local(value) for name, value in kwargs.items()})
    return call.lead if result is piece else call.join(result, dim)


@rule_for("where")
def _where(call: Call, *args: Any, **kwargs: Any) -> Any:
    require(len(args) + len(kwargs) == 3)  # with a condition alone, it gives indices
    return elementwise(call, *args, **kwargs)


@rule_for("to type_as type")
def _convert(call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Of another tensor it takes only the dtype and the device."""
    args, kwargs = locals_of((args, kwargs))
    if tensor is not call.lead:
        return call.function(tensor, *args, **kwargs)
    result = call.function(piece := call.piece, *args, **kwargs)
    return tensor if result is piece else call.join(result) if isinstance(result, torch.Tensor) else result


@rule_for("new_empty")
def _new_empty(call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """One that starts with the same dimensions is about to be filled from tensors that are cut alike."""
    shape, dim = sizes_in(args, {}), call.cut.dim
    if tuple(shape[: dim + 1]) != tensor.shape[: dim + 1]:
        return _new(call, tensor, *args, **kwargs)
    shape[dim] = call.piece.shape[dim]
    return call.join(call.piece.new_empty(shape, **kwargs))


@rule_for("new_zeros new_ones new_full")
def _new(call: Call, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return call.function(local_of(tensor), *args, **kwargs)


@rule_for("", F.dropout)
def _dropout(call: Call, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Every rank draws the whole mask, and keeps its piece. So they drop what one rank would, and stay in step."""
    if not training or p == 0:
        return input
    mask = F.dropout(torch.ones_like(outline_of(input), device=input.device), p)
    for team, cut in cuts_of(input).items():
        mask = team.join(team.piece(mask, cut), cut)
    return input.mul_(mask.clone()) if inplace else input * mask.clone()
