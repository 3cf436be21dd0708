"""The activations hook: what autograd saves for backward, and where that waits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch

from zcore._kernel.placement import Memory, Watcher


class Stashed(Protocol):
    """Bytes that wait in a tier. Their room is given back when this is dropped."""

    @property
    def tier(self) -> str: ...

    def start_reading(self) -> Callable[[], torch.Tensor]:
        """Start bringing a copy to the device. What it returns waits for that, in the current stream's order."""


class Stash(Protocol):
    """The engine's tiers, streams and pinned buffers, for tensors that are not its own."""

    def put(self, values: torch.Tensor, name: str) -> Stashed | None:
        """Start copying a flat tensor to the nearest tier beyond the device that has room. None if none has."""

    def is_weight(self, tensor: torch.Tensor) -> bool:
        """Whether it is a prepared parameter, or a view or cast of one. To keep such a tensor takes no memory."""

    def gathered(self, weight: torch.Tensor) -> torch.Tensor:
        """Its values as a plain tensor, only to be read. They stay on the device while that lives."""

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """A quicker `op(*args, **kwargs)`, only for use inside the strategy's own `run`."""


class ActivationStrategy:
    """Decides what happens to activations between forward and backward. This class itself keeps them where they are.

    Ranks need not decide alike. `enter`, `leave`, `pack` and `run` are called only for passes that it follows.
    """

    sees_views: bool = True
    """If false, `run` may be spared operators that only make a view. They are half of all."""

    def setup(self, memory: Memory, stash: Stash, watcher: Watcher | None) -> Watcher | None:
        """Called at launch, with the placement's watcher. Returns the one that the engine is to use."""
        return watcher

    def prepared(self, model: torch.nn.Module) -> None:
        """All ranks have accepted and sharded the model."""

    def follows(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> bool:
        """A forward pass starts, with a call of this module. Returns whether to follow it."""
        return False

    def enter(self, module: torch.nn.Module) -> None:
        """A module that has weights, of its own or in its children, is called."""

    def leave(self, module: torch.nn.Module, output: Any) -> None:
        """Its call has ended. The output is None if it raised."""

    def pack(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Autograd saves a tensor, and calls the result to have it back. The engine checks for changes in place."""
        kept = tensor.detach() if tensor.requires_grad else tensor  # its graph would keep itself alive
        return lambda: kept

    def run(self, op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run an operator, before its weights are gathered. This goes on after the pass, until the next or a step.

        It may return NotImplemented instead. The engine then runs the operator as it is, as `Stash.run` does.
        """
        return op(*args, **kwargs)

    def before_step(self) -> bool:
        """Weights are about to change. Returns whether `run` is to go on, as for another model's pending backward."""
        return False

    def report(self) -> Mapping[str, Mapping[str, int]]:
        """For the last step: the bytes that were treated in each way, by module."""
        return {}

    def close(self) -> None:
        """Give back whatever the strategy holds. Called when the engine closes."""
