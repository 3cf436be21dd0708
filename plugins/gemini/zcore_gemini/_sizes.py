"""How much memory an operator's results will take, known before it runs."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._products import grouped_shape

aten = torch.ops.aten
_REMEMBERED = 1 << 14  # calls with different shapes
_TORCHS = {"aten", "prim", "prims", "c10d", "_c10d_functional", "profiler"}
_DECODED = {torch.uint8: 8, torch.int8: 4}  # bytes for each element


def _alignments(scores: torch.Tensor, targets: object, frames: object, lengths: torch.Tensor, *rest: object) -> int:
    """CTC keeps a score for each frame and each label, and for the blanks around the labels."""
    return scores.shape[:2].numel() * (2 * int(lengths.max()) + 1) * scores.itemsize


# Operators whose size the meta device cannot tell. Most depend on values, which on the CPU can be counted first.
_COUNTED: dict[Any, Callable[..., int]] = {
    aten.nonzero.default: lambda mask: _count(mask) * mask.dim() * torch.int64.itemsize,
    aten.masked_select.default: lambda x, mask: _count(torch.broadcast_tensors(x, mask)[1]) * x.itemsize,
    aten.repeat_interleave.Tensor: lambda repeats: max(int(repeats.sum()), 0) * repeats.itemsize,
    aten._grouped_mm.default: lambda *args: grouped_shape(*args).numel() * args[0].itemsize,
    aten._ctc_loss.Tensor: _alignments,
}


class _Shape(NamedTuple):
    """A tensor among the arguments."""

    size: torch.Size
    dtype: torch.dtype


def is_only_a_view(op: Any) -> bool:
    """Most operators are. Some that say so may copy, or wrap new memory."""
    return private.declares_a_view(op) and not torch.is_inference_mode_enabled()  # there reshape arrives whole


@functools.cache
def is_left_unwritten(op: Any) -> bool:
    """Whether an operator only allocates its result."""
    return "empty" in private.name_of(op)


def size_of_results(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> int:
    """On the CPU. It is 0 where torch cannot say, and where only the operator's own work would tell."""
    if not _allocates(op):
        return 0
    try:
        tensors = private.operands(args, kwargs)
        if not (tensors or private.name_of(op)):  # nothing would lead a custom operator to its meta kernel
            return 0
        if not _is_for_the_cpu(tensors, kwargs.get("device")):
            return 0
        if op in _COUNTED:
            return _COUNTED[op](*args)
        if op is aten.index.Tensor:
            args = [args[0], [index for each in args[1] for index in _as_integers(each)]]
        elif _ignores_floats(op):  # a learning rate would make each step's calls new ones
            args = [1.0 if type(each) is float else each for each in args]
        return _on_the_meta_device(op, _shapes(args), tuple((key, _shapes(value)) for key, value in kwargs.items()))
    except (RuntimeError, TypeError, IndexError):  # a nested tensor has no shape, and an argument may have no hash
        return 0


def size_of_decoded(op: Any, args: Sequence[Any]) -> int:
    """Another library's operator on quantized codes may make all of them fp32. Two may share an unsigned byte."""
    if getattr(op, "namespace", "aten") in _TORCHS:
        return 0
    tensors = (each for each in args if isinstance(each, torch.Tensor))
    return max((each.numel() * _DECODED.get(each.dtype, 0) for each in tensors), default=0)


@functools.cache
def _allocates(op: Any) -> bool:
    """And whether it can be asked how much. Another library's operator can, if it has been made fit to compile."""
    name = private.name_of(op)
    is_custom = getattr(op, "namespace", "aten") not in _TORCHS and private.has_a_meta_kernel(op)
    if not (name or is_custom) or name in private.UNDECLARED_VIEWS:
        return False
    return any("Tensor" in str(each.type) and each.alias_info is None for each in private.schema_of(op).returns)


@functools.cache
def _ignores_floats(op: Any) -> bool:
    return torch.Tag.pointwise in op.tags


def _is_for_the_cpu(operands: Sequence[torch.Tensor], device: torch.device | str | None) -> bool:
    return all(each.is_cpu for each in operands) if device is None else torch.device(device).type == "cpu"


def _as_integers(index: torch.Tensor | None) -> list[torch.Tensor | None]:
    """A mask stands for one list of positions in each of its dimensions."""
    if index is None or index.dtype != torch.bool:
        return [index]
    return [torch.empty(_count(index), dtype=torch.int64, device="meta")] * index.dim()


def _count(mask: torch.Tensor) -> int:
    return int(mask.count_nonzero())


def _shapes(value: Any) -> Hashable:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided:
            raise TypeError("The size of a sparse result depends on its values.")
        return _Shape(value.shape, value.dtype)
    if isinstance(value, list | tuple):
        return tuple(map(_shapes, value))
    return None if isinstance(value, torch.Generator) else value


def _stand_in(value: Any) -> Any:
    if isinstance(value, _Shape):
        return torch.empty(value.size, dtype=value.dtype, device="meta")
    if isinstance(value, tuple):
        return [_stand_in(each) for each in value]
    return torch.device("meta") if isinstance(value, torch.device) else value


@functools.lru_cache(_REMEMBERED)
def _on_the_meta_device(op: Any, args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> int:
    options = {key: _stand_in(value) for key, value in kwargs if key != "pin_memory"}
    if any(argument.name == "device" and argument.kwarg_only for argument in private.schema_of(op).arguments):
        options["device"] = torch.device("meta")
    try:
        results = op(*_stand_in(args), **options)
    except Exception:  # the operator itself will say what is wrong, if anything is
        return _size_of_gradient(*args[1:2]) if private.name_of(op).endswith("_backward") else 0
    return sum(each.untyped_storage().nbytes() for each in private.tensors_in(results))


def _size_of_gradient(x: object = None) -> int:
    """A backward kernel takes the gradient of its output and then its input, whose size its result has."""
    return x.size.numel() * x.dtype.itemsize if isinstance(x, _Shape) else 0
