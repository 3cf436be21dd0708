"""The default strategies."""

from collections.abc import Sequence

import torch

from zcore._strategies.offload import OffloadStrategy, Step
from zcore._strategies.placement import Budget, PlacementStrategy, UnitInfo, UnitPlacement
from zcore._strategies.topology import Mesh, TopologyStrategy, World


class DevicePlacement(PlacementStrategy):
    """Everything stays on the device."""

    def place(self, units: Sequence[UnitInfo], budget: Budget) -> list[UnitPlacement]:
        return [UnitPlacement()] * len(units)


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
