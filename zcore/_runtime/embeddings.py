"""Adds the rows that a tied embedding looked up to the gradient of its other use, in place.

Autograd would fill a second table with zeros and put the sum in a third. On the host, where fresh memory costs page
faults, that is a tenth of GPT-2's step. On a device it is cheap, and finding the distinct rows would be a wait.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._runtime.graph import weight_at

_LARGE = 1 << 20  # elements


def is_large_table(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dim() == 2 and parameter.numel() >= _LARGE


def take_rows(nodes: Sequence[Any]) -> None:
    lookups: dict[Any, list[Any]] = {}  # by the table's leaf
    for node in [node for node in nodes if type(node) is private.EmbeddingBackward]:
        weight = weight_at(leaf := node.next_functions[0][0])
        if weight is not None and is_large_table(weight.parameter) and weight.data.part is weight.data:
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
            hooks = private.hook_counter(
                node.register_prehook, node.register_hook, leaf.register_prehook, leaf.register_hook
            )
            node.register_prehook(functools.partial(_take, leaf, running, hooks))


@private.uncompiled
def _note(running: list[int], gradients: tuple[torch.Tensor | None, ...]) -> None:
    running[:] = [private.backward_number()]


@private.uncompiled
def _take(
    leaf: Any, running: list[int], hooks: Callable[[], int], gradients: tuple[torch.Tensor | None]
) -> tuple[None] | None:
    """Only where the other use has run in this backward, so that a dense gradient is on its way."""
    weight, (gradient,) = weight_at(leaf), gradients
    if running != [private.backward_number()] or gradient is None or torch.is_grad_enabled():
        return None
    if type(gradient) is not torch.Tensor or hooks() > 1 or not private.only_accumulates(leaf):
        return None
    if (found := private.looked_up_rows(private.current_node())) is None:
        return None
    indices, padding = found
    weight.data.runtime.loss_scale.require_scaled_backward()
    with private.unobserved():
        rows, places = indices.unique(return_inverse=True)
        sums = torch.ops.aten.embedding_dense_backward(gradient, places, len(rows), -1, False)
        kept = rows != padding if padding < 1 << 63 else slice(None)  # -1 comes as an unsigned number
        shape = weight.data.layout.shape
        sparse = torch.sparse_coo_tensor(rows[None, kept], sums[kept], shape, is_coalesced=True, check_invariants=False)
        weight.data.runtime.gradients.hold_rows(weight, sparse.to(weight.exact_dtype))
    return (None,)
