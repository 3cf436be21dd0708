"""The default placement, offload and topology, and hybrid sharding."""

import itertools
from collections.abc import Sequence

import torch

from zcore import (
    Axis,
    Budget,
    Mesh,
    OffloadStrategy,
    PlacementStrategy,
    Step,
    TopologyStrategy,
    UnitInfo,
    UnitPlacement,
    World,
    ZcoreError,
)

_REPLICATE = "replicate"


class DevicePlacement(PlacementStrategy):
    """Everything stays on the device. A unit that no other rank shares stays whole, which takes no more room."""

    def place(self, units: Sequence[UnitInfo], budget: Budget) -> list[UnitPlacement]:
        return [UnitPlacement(keep_gathered=unit.gathered == unit.weights) for unit in units]


class NoOffload(OffloadStrategy):
    """The user's optimizer runs wherever its state is placed."""

    def update(self, step: Step) -> None:
        step.run(step.shards)


class DataTopology(TopologyStrategy):
    """Every parameter is sharded over all ranks."""

    def setup(self, world: World) -> None:
        super().setup(world)
        self._everyone = Mesh([range(world.size)])

    def mesh(self, name: str, parameter: torch.nn.Parameter) -> Mesh:
        return self._everyone


class HybridTopology(TopologyStrategy):
    """Shards within groups of `size` adjacent ranks, by default each machine's, and replicates across the groups."""

    def __init__(self, size: int | None = None) -> None:
        if size is not None and (isinstance(size, bool) or not isinstance(size, int) or size < 1):
            raise ZcoreError(f'topology "hybrid": size={size!r} is not valid. Give a number of ranks, 1 or more.')
        self._size = size

    def named_axes(self, hosts: Sequence[int]) -> Sequence[Axis]:
        runs = _runs(hosts)
        groups, left = divmod(len(hosts), self._size or runs[0])
        is_even = not left and (self._size or len(set(runs)) == 1)
        return [Axis(_REPLICATE, groups if is_even else None, shares_batch=False)]

    def setup(self, world: World) -> None:
        super().setup(world)
        if _REPLICATE in world.axes:
            self._mesh = Mesh(zip(*world.team(_REPLICATE).groups, strict=True))
            if self._size not in (None, size := len(self._mesh.rows[0])):
                raise ZcoreError(f'topology "hybrid" has size={self._size}, but the DeviceMesh has groups of {size}.')
            return
        size = self._size or _ranks_per_host(world)
        if world.size % size:
            sizes = ", ".join(str(each) for each in range(1, world.size + 1) if world.size % each == 0)
            raise ZcoreError(
                f'topology "hybrid": {world.size} ranks do not divide into groups of size={size}. Use one of {sizes}.'
            )
        self._mesh = Mesh(range(first, first + size) for first in range(0, world.size, size))

    def mesh(self, name: str, parameter: torch.nn.Parameter) -> Mesh:
        return self._mesh


def _runs(hosts: Sequence[int]) -> list[int]:
    return [len(list(ranks)) for _, ranks in itertools.groupby(hosts)]


def _ranks_per_host(world: World) -> int:
    runs = _runs(world.hosts)
    if len(set(runs)) > 1:
        raise ZcoreError(
            f'topology "hybrid": the hosts have unequal runs of adjacent ranks ({", ".join(map(str, runs))}). '
            "Start as many on each, or give a size."
        )
    return runs[0]
