"""Has the gradients of large linear layers on the host computed into reused memory.

malloc maps each one afresh, and its page faults take as long as a third of the product.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._runtime.graph import weight_at
from zcore._runtime.units import Weight

_ALWAYS_FRESH = 1 << 25  # bytes, with glibc


def is_large_matrix(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu and parameter.dim() == 2 and parameter.nbytes >= _ALWAYS_FRESH


def reuse_memory(nodes: Sequence[Any]) -> None:
    for node in [node for node in nodes if type(node) in private.PRODUCT_NODES]:
        last = node.next_functions[-1][0]
        weight = weight_at(last.next_functions[0][0] if type(last) is private.TransposeBackward else last)
        if weight is not None and is_large_matrix(weight.parameter) and not private.unpacks_by_a_hook(node):
            mode = _IntoThePool(weight)
            node.register_prehook(functools.partial(_enter, mode))
            node.register_hook(functools.partial(_leave, mode))


class _IntoThePool(private.DispatchMode):
    def __init__(self, weight: Weight) -> None:
        super().__init__()
        self._weight = weight

    @private.uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        data = self._weight.data
        if op is torch.ops.aten.mm.default and all(type(each) is torch.Tensor and not each.is_sparse for each in args):
            left, right = args
            if left.size(0) * right.size(1) == data.numel:
                memory = data.runtime.allocator(self._weight.unit)(data.numel, left.dtype, left.device)
                return torch.mm(left, right, out=memory.view(left.size(0), right.size(1)))
        return op(*args, **kwargs or {})


@private.uncompiled
def _enter(mode: _IntoThePool, gradients: object) -> None:
    """If the node raises, autograd itself puts the thread's modes back."""
    if not torch.is_grad_enabled():
        private.enter_if_alone(mode)


@private.uncompiled
def _leave(mode: _IntoThePool, results: object, gradients: object) -> None:
    private.leave_if_entered(mode)
