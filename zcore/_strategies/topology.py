"""The topology hook: which ranks hold each parameter."""

import abc
from collections.abc import Callable, Iterable, Sequence

import attrs
import torch
import torch.distributed as dist


def _rows(rows: Iterable[Iterable[int]]) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(row) for row in rows)


@attrs.frozen
class Mesh:
    """The ranks that hold a parameter. Each row shards one copy of it, so each column replicates one shard.

    Ranks outside it hold another parameter under the same name, as with experts, and have a mesh of their own.
    The gradient is the sum over the mesh, divided by the world size.
    """

    rows: tuple[tuple[int, ...], ...] = attrs.field(converter=_rows)


@attrs.frozen(kw_only=True)
class World:
    """The engine's ranks, numbered from 0."""

    rank: int
    size: int
    group: Callable[[Sequence[int]], dist.ProcessGroup]
    """Gives a private process group of these ranks. All of them call it together, and the engine destroys it."""


class TopologyStrategy(abc.ABC):
    """Arranges the ranks. It knows nothing of tiers."""

    def setup(self, world: World) -> None:
        """Called at launch on every rank. Raise a ZcoreError here if the ranks do not suit."""
        self.world = world

    def adapt(self, model: torch.nn.Module) -> None:  # noqa: B027
        """Change a model in place before it is sharded: keep only this rank's experts, say."""

    @abc.abstractmethod
    def mesh(self, name: str, parameter: torch.nn.Parameter) -> Mesh:
        """The ranks that hold this rank's parameter of that name."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""
