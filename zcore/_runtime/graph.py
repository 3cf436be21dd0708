"""Walks the autograd graph of a forward pass."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from zcore import _torch_private as private


def tensors_of(value: object, depth: int, objects: bool = True) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, torch.nn.Module):
        members: Any = value.values() if isinstance(value, Mapping) else value
        if members is value and not isinstance(value, list | tuple):
            members = getattr(value, "__dict__", {}).values() if objects else ()
        for member in members:
            yield from tensors_of(member, depth - 1, objects)


def nodes_behind(output: object, first: int = 0) -> list[Any]:
    """The nodes that lead to an output's tensors, back to the one with that number. It includes the leaves."""
    queue: list[Any] = list({tensor.grad_fn for tensor in tensors_of(output, depth=4)} - {None})
    seen, nodes = {None, *queue}, []
    for node in queue:
        if type(node) is private.AccumulateGrad:
            nodes.append(node)
        elif private.node_number(node) >= first:
            nodes.append(node)
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    queue.append(earlier)
    return nodes


def weight_at(node: Any) -> Any:
    """The weight whose gradient a node accumulates, if it is such a node."""
    return getattr(node.variable, "_zcore_weight", None) if isinstance(node, private.AccumulateGrad) else None


def take_gradients_early(nodes: Iterable[Any]) -> None:
    """Autograd keeps a weight's gradient whole until its last use, which after two forwards is a model later."""
    for node in nodes:
        leaves = [(slot, leaf) for slot, (leaf, _) in enumerate(node.next_functions) if weight_at(leaf)]
        if leaves:
            node.register_hook(functools.partial(_take, leaves))


@private.uncompiled
def _take(leaves: list[tuple[int, Any]], gradients: tuple[Any, ...], incoming: object) -> tuple[Any, ...]:
    left = list(gradients)
    for slot, leaf in leaves:
        weight, gradient = weight_at(leaf), left[slot]
        if gradient is not None and not gradient.requires_grad and private.only_accumulates(leaf):
            with private.unobserved():
                owned = gradient.clone()  # the node may pass the same tensor on to its other inputs
            weight.data.runtime.gradients.arrive(weight, owned)
            left[slot] = None
    return tuple(left)
