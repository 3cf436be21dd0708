"""What happens to the autograd graph when a forward pass ends: the engine's own hooks, and then each transform's."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.transform import Transform
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.units import Unit, Weight
from zcore._runtime.tensor.paged import weight_of
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.graph import parameter_at
from zcore._runtime.training.world import has_parts
from zcore._torch.autograd import only_accumulates
from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import unobserved


@attrs.define(eq=False)
class GraphHooks:
    """Walking the graph costs time, so it is done only if something asks for the nodes."""

    _passes: Passes
    _gradients: Gradients
    _pool: Pool
    _transforms: Sequence[Transform]
    _counts_memory: bool

    def attach(self, nodes: Callable[[], Sequence[Any]], units: Sequence[Unit]) -> None:
        repeats = self._passes.repeats(units)
        if repeats:
            _take_gradients_early(nodes())
        graph = _ForwardGraph(self._gradients, self._pool, nodes, repeats, self._counts_memory)
        try:
            for transform in self._transforms:
                transform.after_forward(graph)
        finally:
            graph.find_nodes = list  # a hook that kept its own node would be a cycle that is never collected


@attrs.define(eq=False)
class _ForwardGraph:
    """The `zcore.Graph` that a transform is given."""

    _gradients: Gradients
    _pool: Pool
    find_nodes: Callable[[], Sequence[Any]]
    repeats: bool
    counts_memory: bool

    @property
    def nodes(self) -> Sequence[Any]:
        return self.find_nodes()

    def parameter_at(self, node: Any) -> torch.Tensor | None:
        return parameter_at(node)

    def has_parts(self, parameter: torch.Tensor) -> bool:
        return has_parts(parameter)

    def empty(self, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return _weight(parameter).unit.allocator(self._pool)(parameter.numel(), dtype, parameter.device)

    def add_rows(self, parameter: torch.Tensor, rows: torch.Tensor) -> None:
        self._gradients.add_rows(_weight(parameter), rows)


def _weight(parameter: torch.Tensor) -> Weight:
    if (weight := weight_of(parameter)) is None:
        raise ZcoreError("A transform gave the graph a tensor that is not a prepared parameter. Use parameter_at().")
    return weight


def _take_gradients_early(nodes: Iterable[Any]) -> None:
    """Autograd keeps a weight's gradient whole until its last use, which after two forwards is a model later."""
    for node in nodes:
        leaves = [(slot, leaf) for slot, (leaf, _) in enumerate(node.next_functions) if parameter_at(leaf) is not None]
        if leaves:
            node.register_hook(functools.partial(_take, leaves))


@uncompiled
def _take(leaves: list[tuple[int, Any]], gradients: tuple[Any, ...], incoming: object) -> tuple[Any, ...]:
    left = list(gradients)
    for slot, leaf in leaves:
        parameter, gradient = leaf.variable, left[slot]
        if gradient is not None and not gradient.requires_grad and only_accumulates(leaf):
            with unobserved():
                owned = gradient.clone()  # the node may pass the same tensor on to its other inputs
            parameter._zcore_backing.add_gradient(parameter._zcore_weight, owned)
            left[slot] = None
    return tuple(left)
