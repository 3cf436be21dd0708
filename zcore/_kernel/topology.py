"""The topology hook: which ranks hold each parameter, and which share a batch."""

import abc
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist

from zcore._kernel.axes import Axis, Mesh, Team
from zcore._kernel.observer import Events


class World(Protocol):
    """The engine's ranks, numbered from 0."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def hosts(self) -> Sequence[int]:
        """For each rank, the number of the host that it is on. They count from 0, in the order of the ranks."""

    @property
    def events(self) -> Events: ...

    @property
    def axes(self) -> Mapping[str, int]:
        """The size of each axis of the grid of ranks, the outermost first."""

    def team(self, axis: str) -> Team: ...

    def group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """A private process group. Its ranks first ask for it together, and the engine destroys it."""

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """The engine's `Allocator`."""

    def own_part(self, parameter: torch.Tensor) -> torch.Tensor:
        """This rank's part of a parameter whose mesh has parts, to compute with. Any other is returned as it is.

        The parameter itself stays whole to its user. Its gradient is the sum over all ranks, divided by their number.
        """

    def meet(self, ranks: Sequence[int], subject: str, value: Any = None) -> AbstractContextManager[list[Any]]:
        """Wait for some ranks inside a pass, and get the JSON value of each. Run their collectives in the block.

        `subject` completes "waits for". If a rank comes for another, or cannot come, the engine stops and says so.
        """


class TopologyStrategy(abc.ABC):
    """Arranges the ranks. It knows nothing of tiers."""

    def named_axes(self, hosts: Sequence[int]) -> Sequence[Axis]:
        """The axes that it needs in the grid of ranks. It is asked before `setup`, and is given `World.hosts`."""
        return ()

    def setup(self, world: World) -> None:
        """Called at launch on every rank. Raise a ZcoreError here if the ranks do not suit."""
        self.world = world

    def adapt(self, model: torch.nn.Module) -> None:  # noqa: B027
        """Change a model in place at each prepare, before it is sharded: have its layers exchange tokens, say."""

    def prepared(self, model: torch.nn.Module) -> None:  # noqa: B027
        """All ranks have accepted and sharded the model. `adapt` alone does not mean that."""

    @abc.abstractmethod
    def mesh(self, name: str, parameter: torch.nn.Parameter) -> Mesh:
        """The ranks that hold a parameter."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""
