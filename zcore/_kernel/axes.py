"""How ranks are arranged: the mesh of a parameter, the named axes of the job, and tensors that an axis divides."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import attrs
import torch


def _rows(rows: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(row) for row in rows)


@attrs.frozen
class Mesh:
    """The ranks that hold a parameter. Each row shards one copy of it, so each column replicates one shard.

    It names every rank once, and is the same on all of them.
    """

    rows: tuple[tuple[int, ...], ...] = attrs.field(converter=_rows)
    parts: int = 1
    """Cuts one dimension of the parameter, and each row, into this many equal runs, as experts are divided.

    A run of ranks shards its part, and gathers and reduces only that: see `World.own_part`.
    """
    dim: int = 0
    """The dimension that is cut. It becomes the outermost one in the parameter's memory."""
    axis: str | None = None
    """The axis that the parts lie along. A module that looks such a parameter up in a pass gets a divided tensor."""


@attrs.frozen
class Axis:
    """A dimension of the grid of ranks, as a topology asks for it."""

    name: str
    size: int | None = None
    """None takes it from the user's `DeviceMesh`, or else takes all the ranks that are left."""
    shares_batch: bool = True
    """An axis that does not is only a name for a part of the axis "data", and is left out where it does not fit."""
    before_gather: Callable[[str, torch.Tensor], None] | None = None
    """Is told of a function that needs all of a divided tensor, and of that tensor. It may refuse by raising."""


class Cut(NamedTuple):
    """How a divided tensor's dimension is shared out: rank `i` of the team has `bounds[i]` up to `bounds[i + 1]`."""

    dim: int
    bounds: tuple[int, ...]
    repeats: int = 1
    """The dimension is this many runs, each cut alike, as when a batch of sequences is flattened into rows."""


class Team(Protocol):
    """The ranks along one axis that this rank is among.

    Where they share a batch, they can divide tensors. A *divided tensor* has its whole shape, and each rank holds one
    *piece* of it. Functions of torch run on the pieces where they can, and otherwise on the whole. Every rank of the
    team must make the same calls, and gradients flow through all of them.
    """

    @property
    def ranks(self) -> Sequence[int]: ...

    @property
    def index(self) -> int:
        """This rank's place among them."""

    @property
    def groups(self) -> Sequence[Sequence[int]]:
        """The ranks of every team along the axis."""

    def mesh(self, dim: int) -> Mesh:
        """Cuts a parameter's dimension along the axis. The ranks that have the same part shard it."""

    def divide(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Divide a tensor that all the ranks have, as evenly as can be. One with too few rows for all stays whole."""

    def cut_of(self, tensor: object) -> Cut | None:
        """None unless this team has divided it."""

    def piece(self, tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
        """What this rank has of a tensor under a cut, whether it is whole or divided in any way."""

    def join(self, piece: torch.Tensor, cut: Cut) -> torch.Tensor:
        """The divided tensor that the ranks' pieces make. Nothing is sent."""

    def whole(self, tensor: torch.Tensor) -> torch.Tensor:
        """All of a tensor, on each rank. One that this team has not divided is returned as it is."""

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """The sum over the ranks."""
