"""Which operators give a deferred result on a deferred tensor, and the formula of that result."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.formula import Formula, call
from zcore_gemini._deferred.layouts import as_rows, order_of_the_result
from zcore_gemini._deferred.matrix import given, without_autocast
from zcore_gemini._deferred.tensor import Deferred, View
from zcore_gemini._retry import is_random

aten = torch.ops.aten
_OVER_A_ROW = {aten._softmax.default, aten._log_softmax.default}
_COPIES = {aten._to_copy.default, aten.clone.default}
_FILLS = {aten.fill_.Scalar, aten.fill_.Tensor, aten.zero_.default, aten.copy_.default}
_FILLS_BY_INDEX = {aten.index_put_.default, aten.index_fill_.int_Scalar}
_PICKS = {aten.index.Tensor, aten.index_select.default}
_DROPOUT = aten.native_dropout.default
_UNTAGGED = {"gelu", "hardswish", "masked_fill", "mish", "threshold"}
"""They are element-wise, though torch does not say so of each of their forms."""
_MASKS = (torch.bool, torch.uint8)


@functools.cache
def works_by_rows(op: Any) -> bool:
    if op in {*_OVER_A_ROW, *_COPIES, *_FILLS, *_FILLS_BY_INDEX, *_PICKS, _DROPOUT}:
        return True
    name = private.name_of(op).removesuffix("_")
    if not name or not (torch.Tag.pointwise in op.tags or name in _UNTAGGED) or is_random(op):
        return False
    schema = private.schema_of(op)
    return len(schema.returns) == 1 and not any(each.is_out for each in schema.arguments)


@attrs.define(eq=False)
class RowWise:
    """Each method returns None for a call that needs the values."""

    _is_ordinary: Callable[[torch.Tensor], bool]
    """Whether a tensor that exists can be part of a formula."""
    _new: Callable[[Formula, Sequence[int], torch.dtype], Deferred]

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For an operator that `works_by_rows`, and has a deferred operand."""
        if op in _PICKS:
            return self._pick(op, args)
        if op in _FILLS_BY_INDEX:
            return self._fill_by_index(op, *args)
        if op is _DROPOUT:
            return self._dropout(*args)
        wide = next(each for each in args if isinstance(each, Deferred))
        if not wide.dim() or not _keeps_the_kind(wide, kwargs):
            return None
        if private.schema_of(op).is_mutable:
            return self._write(op, args, kwargs) if args[0] is wide else None
        if op in _OVER_A_ROW and args[1] not in (-1, wide.dim() - 1):
            return None
        if (order := order_of_the_result(op, args, kwargs)) == sorted(order):
            return self._map(op, args, kwargs, wide.shape, None)
        # As in `logits.transpose(1, 2) / 2`, whose result is transposed too.
        result = self._map(op, args, kwargs, wide.shape, lambda each: each.permute(order))
        return None if result is None else result.permute([order.index(dim) for dim in range(wide.dim())])

    def _map(
        self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shape: torch.Size, view: View | None
    ) -> Deferred | None:
        if (operands := self._operands(args, shape, view)) is None:
            return None
        (function, dtype), shape = _on_a_tile(op, args, kwargs), _viewed(shape, view)
        return self._new(call(function, operands, shape[-1]), shape, dtype)

    def _write(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Deferred | None:
        target = args[0]
        if not _may_be_written(target):
            return None
        if op is aten.copy_.default and _is_the_same_view(target, args[1]):  # the end of `logits[:, 1:] /= 2`
            return target
        view = None if target.stride(-1) == 1 else as_rows(target)
        if (operands := self._operands(args, target.shape, view)) is None:
            return None
        function, _ = _on_a_tile(op, args, kwargs)
        return target if target.matrix.write(target.layout_only(view), target.device, function, operands[1:]) else None

    def _fill_by_index(self, op: Any, target: torch.Tensor, *args: Any) -> Deferred | None:
        """As in `logits[..., banned] = -inf` and `logits[is_padding] = 0`."""
        if not isinstance(target, Deferred) or not target.dim():
            return None
        if op is aten.index_put_.default:
            indices, value, *accumulates = args
        else:
            dim, index, number = args
            indices, accumulates = [None] * (dim % target.dim()) + [index], []
            value = torch.scalar_tensor(number, dtype=target.dtype)
        if any(isinstance(each, Deferred) for each in (value, *indices)):
            return None
        is_indexed = [each is not None for each in indices for _ in range(_dimensions_of(each))]
        shape = [size if used else 1 for size, used in zip(target.shape, is_indexed, strict=False)]
        if value.dim() or value.requires_grad or any(accumulates) or math.prod(shape) > _small(target.shape):
            return None
        mask = torch.zeros(shape + [1] * (target.dim() - len(shape)), dtype=torch.bool, device=target.device)
        aten.index_put_.default(mask, indices, mask.new_ones(()))
        return self._write(aten.masked_fill_.Tensor, [target, mask, value], {})

    def _dropout(self, wide: Deferred, probability: float, is_training: bool | None) -> Any:
        """The mask is drawn whole, since tiles would draw other random numbers."""
        if is_training is False or not wide.is_contiguous() or (formula := wide.formula()) is None:
            return None
        _, mask = _DROPOUT(wide.new_empty(wide.shape), probability, is_training)
        scale = 0.0 if probability == 1 else 1 / (1 - probability)
        function = without_autocast(lambda tile, kept: aten.native_dropout_backward(tile, kept, scale))
        formula = call(function, [formula, given(mask, wide.shape[:-1])], wide.shape[-1])
        return self._new(formula, wide.shape, wide.dtype), mask

    def _pick(self, op: Any, args: Sequence[Any]) -> Deferred | None:
        """As in `logits[mask]`."""
        wide = args[0]
        formula = wide.formula() if isinstance(wide, Deferred) else None
        if formula is None or any(isinstance(each, Deferred) for each in private.operands(args[1:], {})):
            return None
        if op is aten.index_select.default:
            used = args[1] % wide.dim() + 1
            args = [wide, used - 1, args[2]]
        else:
            used = sum(map(_dimensions_of, args[1]))
        if used >= wide.dim():
            return None
        rows = op(torch.arange(math.prod(wide.shape[:-1]), device=wide.device).view(wide.shape[:-1]), *args[1:])
        if not rows.numel():
            return None
        return self._new(formula.pick(rows.reshape(-1)), (*rows.shape, wide.shape[-1]), wide.dtype)

    def _operands(self, args: Sequence[Any], shape: torch.Size, view: View | None) -> list[Formula] | None:
        """Those of the tensors among the arguments, broadcast to that shape and then viewed."""
        operands = [self._operand(each, shape, view) for each in args if isinstance(each, torch.Tensor)]
        return None if None in operands else list(filter(None, operands))

    def _operand(self, tensor: torch.Tensor, shape: torch.Size, view: View | None) -> Formula | None:
        if isinstance(tensor, Deferred):
            return tensor.formula(view) if tensor.shape == shape else None
        sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
        if tensor.dim() > len(shape) or any(own not in (1, size) for own, size in sizes):
            return None
        is_a_number = not tensor.dim() and type(tensor) is torch.Tensor  # which may be on the host
        if not (is_a_number or self._is_ordinary(tensor)):
            return None
        dims, shape = len(shape), _viewed(shape, view)
        copy = _copy_if_small(tensor, _small(shape))
        tensor = tensor if copy is None else copy
        if view is not None and tensor.dim():
            if copy is None:  # a view that is made here, beneath autograd, would have no graph
                return None
            tensor = view(copy[(None,) * (dims - copy.dim())])
        if math.prod(tensor.shape[:-1]) > 1:
            return given(tensor, shape[:-1])
        return call(torch.flatten, [given(tensor)]) if tensor.dim() > 1 else given(tensor)


def _keeps_the_kind(wide: Deferred, kwargs: Mapping[str, Any]) -> bool:
    """Whether the real result would be an ordinary tensor on this device."""
    if private.operands((), kwargs) or kwargs.get("pin_memory") or kwargs.get("layout") not in (None, torch.strided):
        return False
    is_in_rows = kwargs.get("memory_format") in (None, torch.preserve_format, torch.contiguous_format)
    return is_in_rows and (kwargs.get("device") or wide.device) == wide.device


def _viewed(shape: torch.Size, view: View | None) -> torch.Size:
    return shape if view is None else view(torch.empty(shape, device="meta")).shape


def _dimensions_of(index: torch.Tensor | None) -> int:
    """How many it stands for, in a tensor's index."""
    return index.dim() if index is not None and index.dtype in _MASKS else 1


def _small(shape: torch.Size) -> int:
    """The elements of one row or one column."""
    return max(math.prod(shape[:-1]), math.prod(shape[-1:]))


def _copy_if_small(tensor: torch.Tensor, most: int) -> torch.Tensor | None:
    """The user may fill a constant again, even through numpy. What has been expanded is copied once."""
    if type(tensor) is not torch.Tensor or tensor.requires_grad:
        return None
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.clone() if distinct.numel() <= most else None


def _may_be_written(target: Deferred) -> bool:
    """Whether it has only a formula, and any graph that this has will see the write."""
    matrix = target.matrix
    if not matrix.is_pending() or target.dtype != matrix.dtype:
        return False
    return not matrix.valid_formula().has_a_graph or (torch.is_grad_enabled() and target.requires_grad)


def _is_the_same_view(target: Deferred, source: torch.Tensor) -> bool:
    if not isinstance(source, Deferred) or source.matrix is not target.matrix:
        return False
    first, second = (
        (each.shape, each.stride(), each.storage_offset(), each.dtype, each.requires_grad) for each in (target, source)
    )
    return first == second


def _on_a_tile(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Callable[..., Any], torch.dtype]:
    """The operator as a function of its tensors' tiles, and the dtype of its result."""
    places = [place for place, each in enumerate(args) if isinstance(each, torch.Tensor)]
    constants = [None if place in places else each for place, each in enumerate(args)]
    if op in _OVER_A_ROW:
        constants[1] = -1
    function = without_autocast(functools.partial(_apply, op, constants, places, dict(kwargs)))
    with private.no_dispatch():
        return function, function(*(_stand_in(args[place]) for place in places)).dtype


def _apply(op: Any, constants: list[Any], places: list[int], kwargs: dict[str, Any], *tiles: torch.Tensor) -> Any:
    args = list(constants)
    for place, tile in zip(places, tiles, strict=True):
        args[place] = tile
    if private.schema_of(op).is_mutable:
        args[0] = args[0].clone()
    return op(*args, **kwargs)


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """One that takes no memory, and gives a result of the same dtype."""
    return torch.ones([0, 1] if tensor.dim() else [], dtype=tensor.dtype, device=tensor.device)
