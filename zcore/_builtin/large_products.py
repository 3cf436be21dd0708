"""Has the gradients of large linear layers on the host computed into reused memory.

malloc maps each one afresh, and its page faults take as long as a third of the product.
"""

import functools
from typing import Any

import torch

from zcore import Graph, Transform
from zcore._torch.autograd import PRODUCT_NODES, TransposeBackward, unpacks_by_a_hook
from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import DispatchMode, enter_if_alone, leave_if_entered

_ALWAYS_FRESH = 1 << 25  # bytes, with glibc


class LargeProducts(Transform):
    """It does nothing unless a model has a large matrix on the host, and there is no budget."""

    _has_large_matrix = False

    def prepared(self, model: torch.nn.Module) -> None:
        self._has_large_matrix |= any(map(_is_large_matrix, model.parameters()))

    def after_forward(self, graph: Graph) -> None:
        if not self._has_large_matrix or graph.counts_memory:
            return
        for node in [node for node in graph.nodes if type(node) in PRODUCT_NODES]:
            last = node.next_functions[-1][0]
            matrix = graph.parameter_at(last.next_functions[0][0] if type(last) is TransposeBackward else last)
            if matrix is not None and _is_large_matrix(matrix) and not unpacks_by_a_hook(node):
                mode = _IntoThePool(graph, matrix)
                node.register_prehook(functools.partial(_enter, mode))
                node.register_hook(functools.partial(_leave, mode))


def _is_large_matrix(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dim() == 2 and parameter.nbytes >= _ALWAYS_FRESH


class _IntoThePool(DispatchMode):
    """While one node runs, it gives the product that is a matrix's gradient its memory."""

    def __init__(self, graph: Graph, matrix: torch.Tensor) -> None:
        super().__init__()
        self._graph, self._matrix = graph, matrix

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.mm.default and all(type(each) is torch.Tensor and not each.is_sparse for each in args):
            left, right = args
            if left.size(0) * right.size(1) == self._matrix.numel():
                memory = self._graph.empty(self._matrix, left.dtype)
                return torch.mm(left, right, out=memory.view(left.size(0), right.size(1)))
        return op(*args, **kwargs or {})


@uncompiled
def _enter(mode: _IntoThePool, gradients: object) -> None:
    """If the node raises, autograd itself puts the thread's modes back."""
    if not torch.is_grad_enabled():
        enter_if_alone(mode)


@uncompiled
def _leave(mode: _IntoThePool, results: object, gradients: object) -> None:
    leave_if_entered(mode)
