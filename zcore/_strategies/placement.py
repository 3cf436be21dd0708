"""The placement hook: which tier holds what."""

import abc
from collections.abc import Mapping, Sequence

import attrs


@attrs.frozen(kw_only=True)
class UnitInfo:
    """Parameters that travel together. Sizes are bytes on this rank."""

    name: str
    gathered: int
    """The weights while whole."""
    weights: int
    """The shards of the weights."""
    gradients: int
    """The shards of the gradients."""
    masters: int
    """The fp32 copies that mixed precision adds. They live with the optimizer's state."""


@attrs.frozen(kw_only=True)
class Budget:
    stage: int
    capacities: Mapping[str, int]
    """Bytes by tier. Where the device is the CPU, "device" and "host" are the same memory."""


@attrs.frozen(kw_only=True)
class UnitPlacement:
    """The tier of each of a unit's shards, by name."""

    weights: str = "device"
    gradients: str = "device"
    optimizer: str = "device"
    keep_gathered: bool = False
    """Whether the whole weights stay on the device between uses, as they always do at stages 1 and 2."""


class PlacementStrategy(abc.ABC):
    """Decides where things live. It moves nothing and knows nothing of collectives."""

    @abc.abstractmethod
    def place(self, units: Sequence[UnitInfo], budget: Budget) -> Sequence[UnitPlacement]:
        """A placement for each unit of a model that is being prepared. All ranks adopt rank 0's answer."""

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""
