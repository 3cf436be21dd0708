"""Adds the rows that a tied embedding looked up to the gradient of its other use, in place.

Autograd would fill a second table with zeros and put the sum in a third. On the host, where fresh memory costs page
faults, that is a tenth of GPT-2's step. On a device it is cheap, and finding the distinct rows would be a wait.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zcore import Graph, Transform
from zcore._torch.autograd import (
    EmbeddingBackward,
    backward_number,
    current_node,
    hook_counter,
    looked_up_rows,
    only_accumulates,
)
from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import unobserved

_LARGE = 1 << 20  # elements


class TiedEmbeddings(Transform):
    """It does nothing unless a model has a large table on the host."""

    _has_large_table = False

    def prepared(self, model: torch.nn.Module) -> None:
        self._has_large_table |= any(map(_is_large_table, model.parameters()))

    def after_forward(self, graph: Graph) -> None:
        if self._has_large_table and not graph.repeats:
            _take_rows(graph)


def _is_large_table(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dim() == 2 and parameter.numel() >= _LARGE


def _take_rows(graph: Graph) -> None:
    nodes = graph.nodes
    lookups: dict[Any, list[Any]] = {}  # by the table's leaf
    for node in [node for node in nodes if type(node) is EmbeddingBackward]:
        table = graph.parameter_at(leaf := node.next_functions[0][0])
        if table is not None and _is_large_table(table) and not graph.has_parts(table):
            lookups.setdefault(leaf, []).append(node)
    users: dict[Any, list[Any]] = {}
    for node in nodes if lookups else ():
        for leaf, _ in node.next_functions:
            if leaf in lookups and node not in lookups[leaf]:
                users.setdefault(leaf, []).append(node)
    for leaf, others in users.items():
        # A hook that kept a later node would keep its own, in a cycle that is never collected.
        running: list[int] = []
        others[0].register_prehook(functools.partial(_note, running))
        for node in lookups[leaf]:
            hooks = hook_counter(node.register_prehook, node.register_hook, leaf.register_prehook, leaf.register_hook)
            node.register_prehook(functools.partial(_take, graph, leaf, running, hooks))


@uncompiled
def _note(running: list[int], gradients: tuple[torch.Tensor | None, ...]) -> None:
    running[:] = [backward_number()]


@uncompiled
def _take(
    graph: Graph, leaf: Any, running: list[int], hooks: Callable[[], int], gradients: tuple[torch.Tensor | None]
) -> tuple[None] | None:
    """Only where the other use has run in this backward, so that a dense gradient is on its way."""
    table, (gradient,) = leaf.variable, gradients
    if running != [backward_number()] or gradient is None or torch.is_grad_enabled():
        return None
    if type(gradient) is not torch.Tensor or hooks() > 1 or not only_accumulates(leaf):
        return None
    if (found := looked_up_rows(current_node())) is None:
        return None
    indices, padding = found
    with unobserved():
        rows, places = indices.unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(gradient, places, len(rows), -1, False)
        kept = rows != padding if padding < 1 << 63 else slice(None)  # -1 comes as an unsigned number
        shape = table.shape
        sparse = torch.sparse_coo_tensor(rows[None, kept], sums[kept], shape, is_coalesced=True, check_invariants=False)
        graph.add_rows(table, sparse)
    return (None,)
