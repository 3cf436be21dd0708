"""Walks the autograd graph of a forward pass."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from zcore._runtime.divided.tensor import local_of
from zcore._runtime.tensor.paged import weight_of
from zcore._torch.autograd import AccumulateGrad, node_number


def tensors_of(value: object, depth: int, objects: bool = True, pieces: bool = True) -> Iterator[torch.Tensor]:
    """With `pieces`, it gives this rank's piece of a divided tensor, which is what has memory and a graph."""
    if isinstance(value, torch.Tensor):
        yield local_of(value) if pieces else value
    elif depth and not isinstance(value, torch.nn.Module):
        members: Any = value.values() if isinstance(value, Mapping) else value
        if members is value and not isinstance(value, list | tuple):
            members = getattr(value, "__dict__", {}).values() if objects else ()
        for member in members:
            yield from tensors_of(member, depth - 1, objects, pieces)


def nodes_behind(output: object, first: int = 0) -> list[Any]:
    """The nodes that lead to an output's tensors, back to the one with that number. It includes the leaves."""
    queue: list[Any] = list({tensor.grad_fn for tensor in tensors_of(output, depth=4)} - {None})
    seen, nodes = {None, *queue}, []
    for node in queue:
        if type(node) is AccumulateGrad:
            nodes.append(node)
        elif node_number(node) >= first:
            nodes.append(node)
            for earlier, _ in node.next_functions:
                if earlier not in seen:
                    seen.add(earlier)
                    queue.append(earlier)
    return nodes


def parameter_at(node: Any) -> Any:
    """The prepared parameter whose gradient a node accumulates, if it is such a node."""
    return node.variable if isinstance(node, AccumulateGrad) and weight_of(node.variable) is not None else None
