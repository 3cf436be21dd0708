"""The placement hook: which tier holds what."""

import abc
import enum
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch


class Stage(enum.IntEnum):
    """ZeRO's stages, each named for the last thing that it shards. Only this class compares them."""

    OPTIMIZER = 1
    GRADIENTS = 2
    WEIGHTS = 3

    @property
    def shards_weights(self) -> bool:
        """If not, weights stay whole on the device, and each shard is a part of its whole."""
        return self >= Stage.WEIGHTS

    @property
    def reduces_in_backward(self) -> bool:
        """If not, gradients stay whole until they are first needed."""
        return self >= Stage.GRADIENTS


@attrs.frozen(kw_only=True)
class UnitInfo:
    """Parameters that travel together. Sizes are bytes on this rank."""

    name: str
    parameters: tuple[str, ...]
    """Their names in the model."""
    dtypes: tuple[torch.dtype, ...] = ()
    """The one that each is gathered in."""
    gathered: int
    """The weights while whole."""
    weights: int
    """The shards of the weights."""
    gradients: int
    """The shards of the gradients."""
    masters: int
    """The fp32 copies that mixed precision adds. They live with the optimizer's state."""
    states: int
    """The optimizer's state: what its class is known to keep, or what it has kept if that is more."""

    @property
    def whole_gradients(self) -> int:
        return self.gradients * self.gathered // max(self.weights, 1)


@attrs.frozen(kw_only=True)
class Budget:
    """The memory that a placement has to work with."""

    stage: Stage = attrs.field(converter=Stage)
    capacities: Mapping[str, int]
    """Bytes by tier, on the rank that has least."""
    reserved: Mapping[str, int] = attrs.Factory(dict)
    """How much of each the ranks' watchers want left free of shards."""
    device_is_host: bool = False
    """Whether "device" and "host" are the same memory, as they are on the CPU."""
    state_tier: str | Mapping[str, float] | None = None
    """Where the offload strategy keeps optimizer state, whatever the placement says."""
    micro_batches: int = 1
    """The most backward passes that a step has lately had."""
    transfers_copy: bool = True
    """Whether a gather or a reduction needs room for its result beside its input. A lone rank's may not."""

    def room(self, tier: str) -> int:
        return self.capacities[tier] - self.reserved.get(tier, 0)

    def state_tiers(self, units: Sequence[UnitInfo]) -> dict[int, str]:
        """`state_tier` by unit, if there is one. Shares are made up of whole units, the largest first."""
        shares = {self.state_tier: 1.0} if isinstance(self.state_tier, str) else self.state_tier or {}
        total = sum(unit.gradients for unit in units)
        left, tiers = {tier: share * total for tier, share in shares.items() if share}, {}
        for index in sorted(range(len(units)), key=lambda index: -units[index].gradients) if left else ():
            tier = tiers[index] = max(left, key=left.__getitem__)
            left[tier] -= units[index].gradients
        return tiers


@attrs.frozen(kw_only=True)
class UnitPlacement:
    """The tier of each of a unit's shards, by name."""

    weights: str = "device"
    gradients: str = "device"
    optimizer: str = "device"
    keep_gathered: bool = False
    """Whether the whole weights stay on the device between uses, as they always do at stages 1 and 2."""
    prefetch: bool = True
    """Whether its transfers overlap computation. If not, it is whole only while its module runs."""
    keep_gradients: bool = False
    """Whether its whole gradients add up on the device over a step's micro-batches, and are reduced in the last."""


@attrs.frozen(kw_only=True)
class Period:
    """From the moment control enters a unit's module to the next such moment."""

    unit: int
    module: str
    backward: bool


@attrs.frozen(kw_only=True)
class Holdings:
    """What the engine holds in one tier, in logical bytes."""

    weights: int
    """Each weight once: at its shard's size, or whole while it is gathered."""
    masters: int
    gradients: int
    states: int
    buffers: int
    """The models' own."""
    placed: Sequence[torch.Tensor]
    """The memory of all that stays where the placement put it. Read its sizes only, and do not keep it."""
    passing: Sequence[torch.Tensor]
    """The rest: weights while they are gathered, gradients that are not yet reduced, and buffers."""


class Memory(Protocol):
    """One rank's tiers.

    A unit's parts are "weights", "gradients" and "optimizer". If its placement keeps whole weights or whole gradients,
    those are the parts "gathered" and "unreduced".
    """

    @property
    def device(self) -> torch.device: ...

    @property
    def capacities(self) -> Mapping[str, int]:
        """This rank's. Unless it is stated, the device's is measured again before each placement."""

    @property
    def enforced(self) -> bool:
        """Whether the device's allocator itself raises `torch.OutOfMemoryError` at the capacity."""

    @property
    def busy(self) -> bool:
        """Whether this thread is in the middle of the engine's own work, where an error may stop the engine."""

    def keep_margin(self) -> None:
        """Unless `device_memory` is stated, keep the allocator from filling the device. Call it in `watch`.

        The device's capacity is lowered by a margin, for what libraries such as NCCL take outside the allocator.
        """

    def setting(self, tier: str) -> str:
        """A tier's limit as the user knows it, such as `device_memory=2GB`."""

    def overhead(self) -> int:
        """The bytes of the host's capacity that the process now uses for anything but the engine's models."""

    def has_room(self, size: int) -> bool:
        """Whether the process's resident memory could grow by that much within `host_memory`."""

    def holdings(self, tier: str) -> Holdings: ...

    def placed(self, tier: str) -> Mapping[tuple[int, str], int]:
        """The size of each unit's part that belongs in a tier now, whether or not it has been made yet."""

    def evict(self, unit: int, part: str, tier: str) -> None:
        """Move a part to another tier until the next placement. No other rank need do so.

        "gathered" is let go, and "unreduced" is sent to its owners.
        """

    def release(self) -> bool:
        """Let go of weights that linger after their use. Returns whether there were any."""

    def stop_overlapping(self) -> bool:
        """Give up room that transfers hold, for the rest of this pass. Returns whether there was any. It is slow."""


class Watcher(abc.ABC):
    """Follows one rank's use of memory, so that a placement can be revised."""

    intercepts: bool = False
    """Whether operators go through `run`. It is read before a forward pass and after each placement."""
    sees_views: bool = True
    """If false, `run` may be spared operators that only make a view. It is read at launch."""

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator on plain tensors: any of the training thread's and autograd's, and of the engine's."""
        return op(*args, **kwargs)

    def rests(self) -> bool:
        """A forward pass, a backward pass or an update is about to start. True keeps its operators from `run`."""
        return False

    def enter(self, period: Period) -> None:  # noqa: B027
        """A period starts. Its unit has not been gathered for it yet."""

    def note_placements(  # noqa: B027
        self, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget
    ) -> None:
        """The ranks have adopted rank 0's answer, which may differ from this rank's. Nothing has moved yet."""

    @abc.abstractmethod
    def before_step(self) -> bool:
        """The gradients are complete. Returns whether this rank wants a new placement before the update."""

    @abc.abstractmethod
    def reserved(self) -> Mapping[str, int]:
        """The bytes of each tier that a placement should leave free."""


class PlacementStrategy(abc.ABC):
    """Decides where things live. It knows nothing of collectives."""

    default_activations: str = "keep"
    """The default of the setting `activations` under this placement."""

    @abc.abstractmethod
    def place(self, units: Sequence[UnitInfo], budget: Budget) -> Sequence[UnitPlacement]:
        """A placement for each unit of the engine's models. All ranks adopt rank 0's answer.

        It is asked at each `prepare`; and, if there is a watcher, when one asks or the units' sizes change.
        """

    def watch(self, memory: Memory) -> Watcher | None:
        """Called once, at launch."""
        return None

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""
