"""The storage that a deferred tensor and its views share: a formula at first, and values if it has to be made."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.formula import Call, Formula, Given, Leaf
from zcore_gemini._deferred.tiles import Tiling

STALE = (
    "These logits were never made whole, because they did not fit, and the weights or inputs that they follow from "
    "have changed since. Take what you need from them, such as their argmax, before optimizer.step(); "
    'or use activations="keep".'
)


class Room(Protocol):
    """What deferred tensors ask of the budget."""

    def tiling(self, formula: Formula, rows: int) -> Tiling: ...

    def has_room_for(self, formula: Formula) -> bool:
        """Whether it could be made whole, and differentiated, with nothing evicted."""

    def tiled(self, formula: Formula) -> None: ...


@attrs.define(eq=False)
class Matrix:
    """Its rows lie one after another."""

    rows: int
    width: int
    dtype: torch.dtype
    room: Room
    formula: Formula | None
    """None once it has been made, or can no longer be."""
    values: torch.Tensor | None = None

    def make(self) -> torch.Tensor:
        if self.values is None:
            self.values, self.formula = self.compute(self.valid_formula(), self.rows), None
        return self.values

    def compute(self, formula: Formula, rows: int) -> torch.Tensor:
        with torch.inference_mode(False), torch.no_grad():
            return self.room.tiling(formula, rows).compute([each.tensor for each in formula.given.values()])[0]

    def valid_formula(self) -> Formula:
        formula = self.formula
        if formula is None or any(private.version_of(tensor) != version for tensor, version in formula.given.values()):
            raise zcore.ZcoreError(STALE)
        return formula

    def formula_for(self, view: torch.Tensor) -> Formula | None:
        """For a view whose last dimension lies within one row. Its other dimensions, flattened, are the rows."""
        if self.values is not None or not view.dim() or not view.numel():
            return None
        *leading, width = view.shape
        strides = [stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
        row, column = divmod(int(view.storage_offset()), self.width)
        if strides[-1] > 1 or (width > 1 and not strides[-1]) or column + width > self.width:
            return None
        if any(stride % self.width for stride in strides[:-1]):
            return None
        formula = _pick(self.valid_formula(), leading, [stride // self.width for stride in strides[:-1]], row, view)
        if width < self.width:
            formula = attrs.evolve(formula, node=Call(lambda tile: tile[:, column : column + width], [formula.node]))
        return formula


def given(tensor: torch.Tensor, leading: Any = None) -> Formula:
    """A tensor that exists. With `leading`, it has rows, which are repeated to that shape. Else it is used whole."""
    leaf = Leaf(by_rows=leading is not None)
    formula = Formula(leaf, {leaf: Given(tensor, private.version_of(tensor))})
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        formula = formula.detached()
    if leading is None:
        return formula
    own = [1] * (len(leading) + 1 - tensor.dim()) + list(tensor.shape[:-1])
    strides = [math.prod(own[index + 1 :]) * (size > 1) for index, size in enumerate(own)]
    return _pick(formula, leading, strides, 0, tensor)


def _pick(formula: Formula, sizes: Any, strides: list[int], first: int, like: torch.Tensor) -> Formula:
    """The rows that lie as the elements of a strided tensor would."""
    if all(size == 1 or strides[index] == math.prod(sizes[index + 1 :]) for index, size in enumerate(sizes)):
        return formula.pick(first) if first else formula
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return formula.pick(torch.arange(last + 1, device=like.device).as_strided(sizes, strides, first).reshape(-1))


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that was seen beneath autocast, whose casts are in the formula already."""

    def exactly(*operands: torch.Tensor) -> Any:
        with private.no_autocast():
            return function(*operands)

    return exactly
