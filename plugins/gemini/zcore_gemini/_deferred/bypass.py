"""A result from tiles leads past the graph of its deferred operands. This says when nobody could tell."""

from collections.abc import Sequence

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.bypassed import Bypassed
from zcore_gemini._deferred.checkpointed import Run
from zcore_gemini._deferred.formula import Formula
from zcore_gemini._deferred.tensor import Deferred


def bypass(formula: Formula, operands: Sequence[torch.Tensor], run: Run | None) -> Bypassed | None:
    """None if gradients would not flow through the formula as through the graph."""
    if not torch.is_grad_enabled():
        return Bypassed()
    if any(origin.is_watched for origin in formula.origins) or (run is not None and not _is_repeatable(formula, run)):
        return None
    if any(each.tensor.requires_grad != each.required_grad for each in formula.given.values()):
        return None
    deferred = [each for each in operands if isinstance(each, Deferred)]
    if any(each.requires_grad and each.grad_fn is None for each in deferred):
        return None
    bypassed, numbers = Bypassed(), set[int]()
    leaves = {each.tensor.grad_fn for each in formula.given.values()}
    for node in private.nodes_behind(deferred, min(origin.first_node for origin in formula.origins), leaves):
        variable = getattr(node, "variable", None)
        if private.is_custom(node) or isinstance(variable, Deferred):
            return None
        if variable is None:  # a parameter gets its gradient either way
            bypassed.add(node)
            numbers.update(private.numbers_within(node))
    bypassed.saved += [each for origin in formula.origins for each in origin.saved or () if each.node in numbers]
    return None if bypassed.has_hooks() else bypassed


def _is_repeatable(formula: Formula, run: Run) -> bool:
    """Whether the second run of a checkpointed function can be made to take this result from tiles too."""
    if not run.is_source_of(formula.origins):
        return False
    if run.is_a_repeat:
        return all(origin.was_bypassed_in_its_run for origin in formula.origins)
    return not private.checkpoints_selectively()
