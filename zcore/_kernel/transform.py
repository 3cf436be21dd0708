"""The transform hook: changes to a model before it is sharded, to its autograd graph, and to how state is stored."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch

from zcore._kernel.tiers import MakeSlot, Slot, SlotInfo


class Graph(Protocol):
    """The autograd graph of the forward pass that has just ended. Hooks on its nodes may keep this object."""

    @property
    def nodes(self) -> Sequence[Any]:
        """From the outputs back to the leaves. They are found at first use, and only during `after_forward`."""

    @property
    def repeats(self) -> bool:
        """Whether another forward pass awaits the same backward, so that the engine takes gradients node by node."""

    @property
    def counts_memory(self) -> bool:
        """Whether there is a budget, or a placement that watches. Buffers should not be kept for reuse then."""

    def parameter_at(self, node: Any) -> torch.Tensor | None:
        """The prepared parameter whose gradient a node accumulates, if it is such a node."""

    def has_parts(self, parameter: torch.Tensor) -> bool:
        """Whether a topology has cut it into parts."""

    def empty(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Flat memory of a parameter's size, from the engine's `Allocator`."""

    def add_rows(self, parameter: torch.Tensor, rows: torch.Tensor) -> None:
        """During backward: add a sparse term to a gradient whose dense term autograd has yet to deliver."""


class Transform:
    """An engine has any number of these, and calls them in order. Every method is optional."""

    def adapt(self, model: torch.nn.Module) -> None:
        """Change a model in place at each prepare, before the topology does and before it is sharded."""

    def kept_in_fp32(self, module: torch.nn.Module, low: torch.dtype) -> Iterable[str]:
        """Patterns, as in the setting `keep_fp32`, of a module's fp32 parameters that must not be cast to `low`."""
        return ()

    def cast_by_autocast(self, module: torch.nn.Module) -> bool:
        """Whether autocast casts a module's weight at each use, as a linear layer's, so that it can travel in bf16."""
        return False

    def looping_methods(self, module: torch.nn.Module) -> Iterable[str]:
        """The names of a module's methods that call it many times, such as "generate". Weights stay gathered there."""
        return ()

    def prepared(self, model: torch.nn.Module) -> None:
        """All ranks have accepted and sharded the model."""

    def shares_batches(self, model: torch.nn.Module) -> None:
        """Follows `prepared` if ranks share a batch, so that the model may meet divided tensors: see `Team`."""

    def after_forward(self, graph: Graph) -> None:
        """A forward pass with gradients has ended. This is called at every step, so it should be quick."""

    def wrap_slot(self, info: SlotInfo, make: MakeSlot) -> Slot | None:
        """A slot of its own for a master weight or for optimizer state, or None to leave that as it is.

        Keep the bytes in slots from `make`; the engine then writes the values. It asks whenever such a shard is made,
        loaded or moved to another tier, and beforehand with slots on the meta device, to learn the size.
        """
        return None

    def close(self) -> None:
        """Give back whatever the transform holds. Called when the engine closes."""
