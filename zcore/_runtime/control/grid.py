"""The ranks as a grid with named axes."""

import math
from collections.abc import Collection, Mapping, Sequence

import attrs
import torch

from zcore._kernel.axes import Axis
from zcore._kernel.errors import ZcoreError

DATA = "data"


@attrs.frozen
class Grid:
    """Ranks that differ only along the `shared` axes pass the same batch."""

    sizes: Mapping[str, int]
    """By axis, the outermost first."""
    ranks: Sequence[int]
    """In row-major order."""
    shared: tuple[str, ...] = ()

    def along(self, axes: Collection[str]) -> list[tuple[int, ...]]:
        """The groups of ranks that differ only along these axes."""
        names = list(self.sizes)
        order = sorted(range(len(names)), key=lambda dim: names[dim] in axes)
        grid = torch.tensor(self.ranks, device="cpu").view(*self.sizes.values()).permute(order)
        return list(map(tuple, grid.reshape(-1, math.prod(self.sizes[axis] for axis in axes)).tolist()))

    def group_of(self, rank: int, axes: Collection[str]) -> tuple[int, ...]:
        return next(group for group in self.along(axes) if rank in group)

    def share_of(self, rank: int) -> tuple[int, int]:
        """Which share of the data a rank reads, and how many there are."""
        groups = self.along(self.shared)
        return next(index for index, group in enumerate(groups) if rank in group), len(groups)


def make_grid(axes: Sequence[Axis], ranks: int) -> Grid:
    """The axes that share a batch are innermost, in their order, so the last has adjacent ranks."""
    _require_distinct(axes)
    shared = {axis.name: axis.size for axis in axes if axis.shares_batch}
    if len(unsized := [name for name, size in shared.items() if size is None]) > 1:
        raise ZcoreError(f"The topologies {' and '.join(unsized)} cannot each take all the ranks. Give them a size.")
    stated = math.prod(size or 1 for size in shared.values())
    if ranks % stated:
        product = " times ".join(f'"{name}" of size={size}' for name, size in shared.items() if size)
        divisors = ", ".join(str(each) for each in range(1, ranks + 1) if ranks % each == 0)
        raise ZcoreError(
            f"{ranks} rank{'s' * (ranks > 1)} cannot be divided into groups of {stated}, for the topology {product}. "
            f"Start a multiple of {stated} ranks, or choose sizes whose product is among: {divisors}."
        )
    inner = {name: size or ranks // stated for name, size in shared.items()}
    outer, left = {}, ranks // math.prod(inner.values())
    for axis in axes:
        if not axis.shares_batch and axis.size and left % axis.size == 0:
            outer[axis.name], left = axis.size, left // axis.size
    return Grid(outer | {DATA: left} | inner, range(ranks), _really_shared(axes, inner))


def adopt_grid(axes: Sequence[Axis], sizes: Mapping[str, int], ranks: Sequence[int]) -> Grid:
    """The user's own arrangement, which must have each axis that shares a batch."""
    _require_distinct(axes)
    for axis in axes:
        if axis.shares_batch and (axis.name not in sizes or axis.size not in (None, sizes[axis.name])):
            size = f" of size={axis.size}" if axis.size else ""
            raise ZcoreError(f'The topology needs an axis "{axis.name}"{size}, but the DeviceMesh has {dict(sizes)}.')
    return Grid(sizes, ranks, _really_shared(axes, sizes))


def _really_shared(axes: Sequence[Axis], sizes: Mapping[str, int]) -> tuple[str, ...]:
    return tuple(axis.name for axis in axes if axis.shares_batch and sizes[axis.name] > 1)


def _require_distinct(axes: Sequence[Axis]) -> None:
    names = [DATA, *(axis.name for axis in axes)]
    for axis in axes:
        if names.count(axis.name) > 1:
            raise ZcoreError(f'The topologies ask for the axis "{axis.name}" twice. List each topology once.')
        if axis.size is not None and (type(axis.size) is not int or axis.size < 1):
            raise ZcoreError(
                f'topology "{axis.name}": size={axis.size!r} is not valid. Give a number of ranks, 1 or more.'
            )
