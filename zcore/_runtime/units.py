"""Weights, and the units that they travel in."""

import weakref
from collections.abc import Mapping

import attrs
import torch

from zcore._strategies.placement import UnitInfo, UnitPlacement
from zcore._tensors.sharded import ShardedParam
from zcore._tensors.store import Cell, Holders, Store

PARTS = ("weights", "gradients", "optimizer")
_DEFAULT_UNITS = 32
_LARGEST_DEFAULT = 128 << 20


class Weight(ShardedParam):
    """A prepared parameter. A gradient is `unreduced`, then `pending`, and is `grad` once the ranks have met."""

    data: Store
    grad: Store | None

    def __init__(self, parameter: torch.nn.Parameter, data: Store, unit: "Unit", index: int, exact: torch.dtype):
        self.parameter, self.data, self.grad = parameter, data, None
        self.unit, self.index, self.name = unit, index, data.name
        self._no_swapping = weakref.ref(parameter)  # torch.utils.swap_tensors refuses a tensor that has one
        self.bit = 1 << len(unit.weights)
        self.exact_dtype = exact  # of its master, its gradient and its optimizer state
        self.states = 0  # the tensors of its size that its optimizer is known to keep
        self.unreduced: torch.Tensor | None = None
        self.rows: torch.Tensor | None = None  # a sparse term of `unreduced` that has yet to be added to it
        self.pending: Store | None = None
        self.grad_tensor: torch.Tensor | None = None  # what the user sees of `grad`
        self.finite: torch.Tensor | None = None  # under fp16: whether this rank's shard of `grad` has not overflowed
        self.shows_master = False  # under "bf16-mixed": the parameter is its fp32 master, and only casts use `data`
        self.spoiled = False  # an interrupt has left its gradient neither as it was nor as it should be

    def drop_memory(self) -> None:
        """Of all but its shards."""
        for store in (self.data, self.data.part, self.data.exact):
            store.hide()
        self.data.exact.unedited = None
        self.unreduced = self.rows = self.pending = self.grad = self.grad_tensor = None


@attrs.define(eq=False)
class Unit:
    index: int
    info: UnitInfo
    holders: Holders
    placement: UnitPlacement
    always_whole: bool
    weights: list[Weight] = attrs.Factory(list)
    pins: int = 0
    """The open `engine.gathered` blocks that cover it."""
    tiers: dict[str, str] = attrs.Factory(lambda self: {p: getattr(self.placement, p) for p in PARTS}, takes_self=True)
    """Where its parts are on this rank. An eviction makes that differ from the placement, which all ranks share."""
    cells: dict[str, weakref.WeakSet[Cell]] = attrs.Factory(lambda: {part: weakref.WeakSet() for part in PARTS})

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def stores(self) -> list[Store]:
        """What is gathered."""
        return [weight.data.part for weight in self.weights]


def group_parameters(
    model: torch.nn.Module, sizes: Mapping[torch.nn.Parameter, int], limit: int | None
) -> list[list[torch.nn.Parameter]]:
    """Cut a model into the largest subtrees, or runs of sibling subtrees, that are within the limit."""
    most = min(sum(sizes.values()) // _DEFAULT_UNITS or 1, _LARGEST_DEFAULT) if limit is None else limit
    unclaimed = dict(sizes)

    def visit(module: torch.nn.Module) -> list[tuple[list[torch.nn.Parameter], int]]:
        own = [([p], unclaimed.pop(p)) for p in module.parameters(recurse=False) if p in unclaimed]
        if own and (most == 0 or len(own) <= 2):  # a weight and its bias stay together
            own = [([p for (p,), _ in own], sum(size for _, size in own))]
        groups: list[tuple[list[torch.nn.Parameter], int]] = []
        joinable = False
        for pieces in [*([piece] for piece in own), *map(visit, module.children())]:
            if joinable and len(pieces) == 1 and most and groups[-1][1] + pieces[0][1] <= most:
                groups[-1][0].extend(pieces[0][0])
                groups[-1] = groups[-1][0], groups[-1][1] + pieces[0][1]
            elif pieces:
                groups += pieces
                joinable = len(pieces) == 1
        return groups

    return [parameters for parameters, _ in visit(model)]
