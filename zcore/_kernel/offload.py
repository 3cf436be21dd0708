"""The offload hook: how and where a shard is updated."""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch

from zcore._kernel.observer import Events
from zcore._kernel.tiers import MakeSlot, Slot, SlotInfo, Tier


@attrs.define(eq=False, kw_only=True)
class ShardUpdate:
    """This rank's share of one parameter's step, or a piece of that. Its slots all have `numel` elements."""

    name: str
    """Stands for the parameter. A piece, made with `attrs.evolve`, keeps it."""
    options: dict[str, Any]
    """The parameter's group in the optimizer: `lr` and the rest."""
    numel: int
    weight: Slot
    """What the optimizer updates: the fp32 master under mixed precision."""
    working: Slot | None
    """The low-precision weights, if there are any. The update writes the new weights here too."""
    grad: Slot
    grad_scale: float | torch.Tensor
    """The true gradient is `grad` times this, which averages, unscales and clips it."""
    state: dict[str, Any]
    """The optimizer's state under its own keys. A value with one element per weight is a Slot."""
    tier: Tier
    """Where new state goes."""
    parameter: str = ""
    """Its name in the model."""
    unit: str = ""
    """The name of its unit."""
    dtype: torch.dtype = torch.float32
    """That of `weight`."""
    version: object = None
    """If the offload `anticipates`: it is equal until a slot is written, moved or replaced, or a step ends."""

    def new_state(self, key: str, dtype: torch.dtype, values: torch.Tensor | None = None) -> Slot:
        """A slot in `tier` that knows what it holds, for `state[key]`. With no values, it holds zeros."""
        info = SlotInfo(kind="states", parameter=self.parameter, key=key, numel=self.numel, dtype=dtype)
        return self.tier.new_slot(info, values)


class Step(Protocol):
    """One step of an element-wise optimizer."""

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    @property
    def shards(self) -> Sequence[ShardUpdate]:
        """The parameters that have a gradient."""

    @property
    def events(self) -> Events: ...

    @property
    def device(self) -> torch.device:
        """The one that this rank computes on."""

    def run(self, shards: Sequence[ShardUpdate]) -> None:
        """Update these shards with the optimizer's own code. They may be changed copies, or pieces in their order."""

    def defer(
        self, shards: Sequence[ShardUpdate], work: Callable[[Iterator[ShardUpdate]], Iterable[ShardUpdate]]
    ) -> None:
        """Have these shards updated on another thread, after `step()` has returned. Defer the same on every rank.

        `work` is given them in the order of their next use, and yields each once its slots hold the new values. Until
        then, any other use of those slots waits. It may only read and write slots: note the options and set the
        shards' `state` beforehand.
        """


class OffloadStrategy(abc.ABC):
    """Updates shards. It knows nothing of modules or collectives."""

    state_tier: str | Mapping[str, float] | None = None
    """The tier for optimizer state and master weights, or the share of each tier. It overrides the placement."""

    tolerance: float = 0.0
    """For a lossy strategy: the error of its updates, relative to their size. The conformance kit allows for it."""

    anticipates: bool = False
    """Whether `anticipate` is to be called."""

    def tiers(self) -> Mapping[str, Tier]:
        """Further tiers by name, which placement may then use as well. Called once, at launch."""
        return {}

    def wrap_slot(self, info: SlotInfo, make: MakeSlot) -> Slot | None:
        """As `Transform.wrap_slot`, and after all of those. So the strategy gets its own slots after a load too."""
        return None

    @abc.abstractmethod
    def update(self, step: Step) -> None:
        """Update each of the step's shards once, by any means or through `step.run`."""

    def anticipate(self, optimizer: torch.optim.Optimizer, shards: Sequence[ShardUpdate]) -> None:  # noqa: B027
        """Called on another thread during backward, with one unit's shards whose gradients are probably complete.

        It may only read. `update` may use what it has worked out, where the version, options and scale are the same.
        """

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""
