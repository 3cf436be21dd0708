"""Finds how much memory a reduction would take with no tiles, by running it and its backward on a few made-up rows."""

from collections.abc import Collection
from typing import Any, NamedTuple

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.formula import Call, Evaluation, Formula, Node, Origin, Pick, Rows
from zcore_gemini._meters import LiveBytes

_ROWS = 8  # enough that a vector for all rows, such as the weights of the classes, counts for little
# A rehearsal has no views. These are the copies of the logits that their nodes have at once in backward.
_VIEW_COPIES, _WRITE_COPIES = 2, 4


class Needs(NamedTuple):
    """In bytes."""

    forward: int
    """The most that the reduction itself adds to its operands."""
    saved: int
    """What the graph then holds, of the reduction and of all that leads to it."""
    backward: int
    """The most at once, with what is still saved."""


class Claim:
    """What the backward of a reduction takes, together with those of the same logits that came before it."""

    def __init__(self, needs: Needs, origins: Collection[Origin]) -> None:
        whole, saved = sum(each.size for each in origins), max(each.saved_bytes for each in origins)
        own = max(saved + needs.backward, _VIEW_COPIES * whole)
        if any(each.was_written for each in origins):
            own = max(own + whole, _WRITE_COPIES * whole)
        earlier = max(each.backward_bytes for each in origins)
        self._origins, self._saved, self._alone = origins, saved + needs.saved, max(own, earlier)
        self.backward = max(own, earlier + whole)  # its gradient waits for those of the earlier reductions

    def record(self) -> None:
        for origin in self._origins:
            origin.saved_bytes, origin.backward_bytes = self._saved, self._alone


def rehearse(formula: Formula, rows: int, device: torch.device) -> Needs | None:
    """No weight is read, and the host waits for nothing. None if it fails on made-up values, as by dividing by zero."""
    try:
        forward, saved, backward = _for_each_row(formula, device)
    except RuntimeError:
        return None
    most = max(rows, *(origin.rows for origin in formula.origins))  # what comes before a choice of rows has them all
    return Needs(forward * rows, saved * most, backward * most)


def _for_each_row(formula: Formula, device: torch.device) -> Needs:
    assert isinstance(formula.node, Call)
    counter, tile = _Counter(device), slice(0, _ROWS)
    evaluation, meter = _MadeUp(formula, device), counter.meter
    seeds = evaluation.seeds
    own_hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach)
    with own_hooks, torch.autograd.set_detect_anomaly(False), counter:
        for operand in formula.node.operands:
            evaluation.of(operand, tile)
        meter.reset_peak()
        before = meter.used()
        results = [each for each in private.tensors_in(evaluation.of(formula.node, tile)) if each.requires_grad]
        forward = meter.peak() - before
        del evaluation
        meter.reset_peak()
        saved = meter.used()
        if results:
            torch.autograd.grad(results, seeds, [torch.ones_like(each) for each in results], allow_unused=True)
    return Needs(*(size // _ROWS for size in (forward, saved, meter.peak())))


class _MadeUp(Evaluation):
    """Every float is one and every integer zero, which is a valid target and a valid index."""

    def __init__(self, formula: Formula, device: torch.device) -> None:
        tensors: dict[Node, torch.Tensor] = {}
        self.seeds: list[torch.Tensor] = []
        """The scalars that all gradients lead to."""
        for leaf, given in formula.given.items():
            like = given.tensor
            shape = (_ROWS, like.shape[-1]) if leaf.by_rows else like.shape
            tensors[leaf] = self._repeated(shape, like.dtype, like.device, like.requires_grad)
        self._products = {
            each.node: self._repeated((_ROWS, each.width), each.dtype, device, each.has_a_graph)
            for each in (origin.product for origin in formula.origins)
            if each is not None
        }
        super().__init__(lambda leaf, _: tensors[leaf])

    def _repeated(self, shape: Any, dtype: torch.dtype, device: torch.device, has_a_graph: bool) -> torch.Tensor:
        seed = torch.full((), dtype.is_floating_point, dtype=dtype, device=device, requires_grad=has_a_graph)
        self.seeds += [seed] if has_a_graph else []
        return seed.expand(shape)

    def _compute(self, node: Node, rows: Rows) -> Any:
        if node in self._products:
            return self._products[node].clone()
        if not isinstance(node, Pick):
            return super()._compute(node, rows)
        source = self.of(node.source, rows)
        is_copied = isinstance(node.rows, torch.Tensor) and source.shape[:-1] == (_ROWS,)  # not one row for all
        return source[torch.arange(_ROWS, device=source.device)] if is_copied else source


class _Counter(private.TorchDispatchMode):
    """Counts what the operators under it allocate."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.meter = LiveBytes(device)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.meter.note_result(op, result := op(*args, **kwargs or {}))
        return result
