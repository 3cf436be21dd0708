"""A result from tiles leads past the graph of its deferred operands. This says when nobody could tell."""

from collections.abc import Sequence

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.formula import Formula
from zcore_gemini._deferred.hooks import NodeHooks
from zcore_gemini._deferred.tensor import Deferred


def bypass(formula: Formula, operands: Sequence[torch.Tensor]) -> NodeHooks | None:
    """The hooks that would be left out. None if gradients would not flow through the formula as through the graph."""
    hooks = NodeHooks()
    if not torch.is_grad_enabled():
        return hooks
    if private.is_under_checkpoint() or any(origin.is_watched for origin in formula.origins):
        return None
    if any(each.tensor.requires_grad != each.required_grad for each in formula.given.values()):
        return None
    deferred = [each for each in operands if isinstance(each, Deferred)]
    if any(each.requires_grad and each.grad_fn is None for each in deferred):
        return None
    leaves = {each.tensor.grad_fn for each in formula.given.values()}
    for node in private.nodes_behind(deferred, min(origin.first_node for origin in formula.origins), leaves):
        variable = getattr(node, "variable", None)
        if private.is_custom(node) or isinstance(variable, Deferred):
            return None
        if variable is None:  # a parameter gets its gradient either way
            hooks.watch(node)
    return None if hooks.has_any() else hooks
