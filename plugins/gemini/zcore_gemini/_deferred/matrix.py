"""The storage that a deferred tensor and its views share: a formula at first, and values if it has to be made."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.checkpointed import Checkpoints
from zcore_gemini._deferred.formula import Call, Formula, Given, Leaf, Node, Origin, call
from zcore_gemini._deferred.tiles import Tiling

STALE = (
    "These logits were never made whole, because they did not fit, and the weights or inputs that they follow from "
    "have changed since. The same holds for an MLP's wide tensors. Take what you need from them, such as their argmax, "
    'before optimizer.step(); or use activations="keep".'
)
_MOST_STAGES = 64  # each write to a part adds work to every tile, so a loop of them has to end in real values


class _Window(NamedTuple):
    """Where a view lies in a matrix. Strides are counted in rows."""

    sizes: list[int]
    strides: list[int]
    first_row: int
    columns: slice


class Room(Protocol):
    """What deferred tensors ask of the budget."""

    checkpoints: Checkpoints

    def tiling(self, formula: Formula, rows: int) -> Tiling: ...

    def make_if_it_fits(self, formula: Formula, rows: int, needs_gradient: bool) -> bool:
        """Make all that leads to it, if it could then be reduced with nothing evicted. Returns whether it did."""

    def tiled(self, formula: Formula, tiling: Tiling, tensors: Sequence[torch.Tensor]) -> None: ...

    def claim_early_gradients(self, formula: Formula, tiling: Tiling) -> bool:
        """Returns whether a sum may find its gradients now, and hold them until backward."""

    def made(self, origins: frozenset[Origin]) -> None:
        """All the values that follow from these were needed after all."""

    def known_values(self) -> Mapping[Node, torch.Tensor]:
        """Those of the matrices that have both a formula and values."""


@attrs.define(eq=False)
class Matrix:
    """Its rows lie one after another.

    One that was made because it fitted has both values and its formula. If the rest of the loss does not fit after all,
    a further term can still be computed in tiles, and the values can be dropped.
    """

    rows: int
    width: int
    dtype: torch.dtype
    room: Room
    formula: Formula | None
    """None once it no longer gives the values, or once they had to be made."""
    origins: frozenset[Origin]
    values: torch.Tensor | None = None

    @property
    def size(self) -> int:
        return self.rows * self.width * self.dtype.itemsize

    def make(self) -> torch.Tensor:
        if self.values is None:
            self.values = self.compute(self.valid_formula(), self.rows)
            # A second run has to end in the first one's tiles, even if a logger reads it on the way.
            if not all(origin.has_fitted or origin.is_a_repeat for origin in self.origins):
                self.formula = None
            self.room.made(self.origins)
        return self.values

    def compute(self, formula: Formula, rows: int) -> torch.Tensor:
        tensors = [each.tensor for each in formula.given.values()]
        with torch.inference_mode(False), torch.no_grad():
            return self.room.tiling(formula, rows).compute(tensors, self.room.known_values())[0]

    def has_a_formula(self) -> bool:
        """One that still gives its values."""
        return self.formula is not None and not any(each.has_changed() for each in self.formula.given.values())

    def is_pending(self) -> bool:
        """Whether it has not been made, and still could be."""
        return self.values is None and self.has_a_formula()

    def is_spare(self) -> bool:
        """Whether dropping its values would free their memory, and lose nothing."""
        return self.values is not None and self.has_a_formula() and not private.memory_is_shared(self.values)

    def valid_formula(self) -> Formula:
        if self.formula is None or not self.has_a_formula():
            raise zcore.ZcoreError(STALE)
        return self.formula

    def formula_for(self, view: torch.Tensor, device: torch.device) -> Formula | None:
        """For a view whose last dimension lies within one row. Its other dimensions, flattened, are the rows."""
        if (self.values is not None and not self.has_a_formula()) or (window := self._window(view)) is None:
            return None
        formula, columns = _pick(self.valid_formula(), *window[:3], device), window.columns
        if view.shape[-1] < self.width:
            formula = attrs.evolve(formula, node=Call(lambda tile: tile[:, columns], [formula.node]))
        return formula

    def write(
        self, view: torch.Tensor, device: torch.device, function: Callable[..., Any], others: Sequence[Formula]
    ) -> bool:
        """Put `function(view, *others)` in the place of such a view, in the formula. Returns whether it could."""
        old, window = self.valid_formula(), self._window(view)
        if window is None or any(size > 1 and not stride for size, stride in zip(*window[:2], strict=True)):
            return False
        if view.is_contiguous() and view.shape[-1] == self.width and view.numel() == self.rows * self.width:
            new = call(function, [old, *others], self.width)
            new = attrs.evolve(new, stages=new.stages + 1)  # autograd may save a copy of the old values
        else:
            places = torch.full([self.rows], -1, device=device)  # of each row in the view
            in_the_view = places.as_strided(*window[:3])
            in_the_view.copy_(torch.arange(in_the_view.numel(), device=device).view(window.sizes))
            is_outside, places = given(places[:, None] < 0, [self.rows]), places.clamp(min=0)
            operands = [old, is_outside, *(each.pick(places) for each in others)]
            new = call(functools.partial(_with_a_part_replaced, function, window.columns), operands, self.width)
            new = attrs.evolve(new, stages=new.stages + 2)
            if new.stages > _MOST_STAGES:
                return False
        for origin in new.origins:
            origin.was_written = True
        self.formula, self.origins = new, new.origins
        return True

    def _window(self, view: torch.Tensor) -> _Window | None:
        if not view.dim() or not view.numel():
            return None
        *leading, width = view.shape
        strides = [stride * (size > 1) for size, stride in zip(view.shape, view.stride(), strict=True)]
        row, column = divmod(int(view.storage_offset()), self.width)
        if strides[-1] > 1 or (width > 1 and not strides[-1]) or column + width > self.width:
            return None
        if any(stride % self.width for stride in strides[:-1]):
            return None
        return _Window(leading, [stride // self.width for stride in strides[:-1]], row, slice(column, column + width))


def _with_a_part_replaced(
    function: Callable[..., Any], columns: slice, tile: torch.Tensor, is_outside: torch.Tensor, *others: torch.Tensor
) -> torch.Tensor:
    """Choosing the rows would make the host wait. So the function runs on all, with ones for those outside the part."""
    old, result = tile[:, columns], tile.clone()
    result[:, columns] = torch.where(is_outside, old, function(old.masked_fill(is_outside, 1), *others))
    return result


def given(tensor: torch.Tensor, leading: Any = None) -> Formula:
    """A tensor that exists. With `leading`, it has rows, which are repeated to that shape. Else it is used whole."""
    leaf = Leaf(by_rows=leading is not None)
    formula = Formula(leaf, {leaf: Given.of(tensor)}, has_a_graph=True)
    if not (torch.is_grad_enabled() and tensor.requires_grad):
        formula = formula.detached()
    if leading is None:
        return formula
    own = [1] * (len(leading) + 1 - tensor.dim()) + list(tensor.shape[:-1])
    strides = [math.prod(own[index + 1 :]) * (size > 1) for index, size in enumerate(own)]
    return _pick(formula, leading, strides, 0, tensor.device)


def _pick(formula: Formula, sizes: Any, strides: list[int], first: int, device: torch.device) -> Formula:
    """The rows that lie as the elements of a strided tensor would."""
    if all(size == 1 or strides[index] == math.prod(sizes[index + 1 :]) for index, size in enumerate(sizes)):
        return formula.pick(first) if first else formula
    last = first + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    return formula.pick(torch.arange(last + 1, device=device).as_strided(sizes, strides, first).reshape(-1))


def without_autocast(function: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator that was seen beneath autocast, whose casts are in the formula already."""

    def exactly(*operands: torch.Tensor) -> Any:
        with private.no_autocast():
            return function(*operands)

    return exactly
