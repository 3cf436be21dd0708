"""Computes a formula a few rows at a time, and its gradients likewise."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch

import zcore
from zcore_gemini._deferred.bypassed import Bypassed
from zcore_gemini._deferred.formula import Evaluation, Leaf, Node, Rows

_Gather = Callable[[torch.Tensor], torch.Tensor]
_WRITTEN = (
    "A weight or an input of logits that did not fit was written to between the loss and its backward, which has to "
    "compute them again. The same holds for a teacher's logits, and for an MLP that runs in tiles. Write to it after "
    'backward, or use activations="keep".'
)


@attrs.define(eq=False)
class Tiling:
    """A formula without its tensors, and how to divide its rows."""

    node: Node
    leaves: Sequence[Leaf]
    rows: int
    rows_at_once: int
    device: torch.device
    gathered: _Gather
    """Gives any tensor as a plain one. A weight is gathered once for all tiles."""
    computing: Callable[[], AbstractContextManager[None]]
    is_spoiled: bool = False
    """Whether one of its tensors has been written to since."""
    early_bytes: int = 0
    """Those of the gradients that it holds from forward until backward."""
    bypassed: Bypassed = attrs.Factory(Bypassed)

    def tiles(self) -> Iterator[slice]:
        count = -(-self.rows // self.rows_at_once)
        return (slice(self.rows * index // count, self.rows * (index + 1) // count) for index in range(count))

    def compute(
        self, tensors: Sequence[torch.Tensor], made: Mapping[Node, torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """With no graph. Each result has the rows as its first dimension. `made` has nodes whose values exist."""
        values = self.values(tensors, self.gathered)
        results: list[torch.Tensor] = []
        for tile in self.tiles():
            with self.computing():
                parts = _as_list(
                    Evaluation(lambda leaf, rows: _rows_of(values[leaf], leaf, rows), made).of(self.node, tile)
                )
            results = results or [part.new_empty(self.rows, *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[tile] = part
            del parts, part
        return results

    def values(self, tensors: Sequence[torch.Tensor], plain: _Gather) -> dict[Leaf, torch.Tensor]:
        pairs = zip(self.leaves, map(plain, tensors), strict=True)
        return {leaf: tensor.reshape(-1, tensor.shape[-1]) if leaf.by_rows else tensor for leaf, tensor in pairs}


class Tiled(torch.autograd.Function):
    """It saves only the leaves. Backward computes each tile again, and goes through that tile's own small graph."""

    @staticmethod
    def forward(ctx: Any, tiling: Tiling, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.tiling = tiling
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        results = tiling.compute(tensors)
        ctx.mark_non_differentiable(*(each for each in results if not each.is_floating_point()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *incoming: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        tensors = _saved(ctx)
        gradients = _gradients(ctx, tensors, incoming)
        ctx.tiling.bypassed.check_in_backward()  # now that a tile has had a graph
        return None, *_like(tensors, gradients)


class TiledSum(torch.autograd.Function):
    """The sum over all rows, as a loss is. Its gradients are known but for one factor, so they are found at once.

    That saves computing each tile twice. A second backward, and a second derivative, do as `Tiled` does.
    """

    @staticmethod
    def forward(ctx: Any, tiling: Tiling, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.tiling = tiling
        ctx.save_for_backward(*tensors)
        ones, results = torch.ones((), device=tiling.device).expand(tiling.rows), list[torch.Tensor]()
        # A tile's graph is gone again at once, so nobody's hooks need to move what it saves.
        with tiling.computing(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            ctx.gradients = _gradients(ctx, tensors, [ones], results.append)
        return exact_sum(torch.cat(results))

    @staticmethod
    def backward(ctx: Any, factor: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.tiling.bypassed.check_in_backward()
        tensors, gradients, ctx.gradients = _saved(ctx), ctx.gradients, None
        ctx.tiling.early_bytes = 0
        if gradients is None or torch.is_grad_enabled():
            return None, *_like(tensors, _gradients(ctx, tensors, [factor.expand(ctx.tiling.rows)]))
        return None, *_like(
            tensors, [None if each is None else each.mul_(factor.to(each.device)) for each in gradients]
        )


def exact_sum(values: torch.Tensor) -> torch.Tensor:
    return values.sum(dtype=torch.promote_types(values.dtype, torch.float32))


def is_tiled(node: Any) -> bool:
    return isinstance(getattr(node, "tiling", None), Tiling)


def _saved(ctx: Any) -> Sequence[torch.Tensor]:
    """Tiles save tensors that plain PyTorch does not, such as a teacher's weights, so its error needs more words."""
    try:
        return list(ctx.saved_tensors)
    except RuntimeError as error:
        if ctx.tiling.is_spoiled:
            raise RuntimeError(f"{error}\n{_WRITTEN}") from None
        raise


def _like(tensors: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    pairs = zip(tensors, gradients, strict=True)
    return [None if gradient is None else gradient.to(like.dtype).view(like.shape) for like, gradient in pairs]


def _gradients(
    ctx: Any,
    tensors: Sequence[torch.Tensor],
    incoming: Sequence[torch.Tensor | None],
    seen: Callable[[torch.Tensor], None] = lambda _: None,
) -> list[torch.Tensor | None]:
    """Those of the leaves. `seen` is given the first result of each tile."""
    tiling = ctx.tiling
    if tiling.is_spoiled:
        raise zcore.ZcoreError(_WRITTEN)
    wanted = {leaf for leaf, needed in zip(tiling.leaves, ctx.needs_input_grad[1:], strict=True) if needed}
    # A second derivative has to lead back to the tensors themselves.
    values = tiling.values(tensors, (lambda tensor: tensor) if torch.is_grad_enabled() else tiling.gathered)
    totals: dict[Leaf, torch.Tensor] = {}
    for tile in tiling.tiles():
        seen(_add_gradients(tiling.node, tile, values, wanted, incoming, totals))
    return [totals.get(leaf) for leaf in tiling.leaves]


def _add_gradients(
    node: Node,
    tile: slice,
    values: dict[Leaf, torch.Tensor],
    wanted: set[Leaf],
    incoming: Sequence[torch.Tensor | None],
    totals: dict[Leaf, torch.Tensor],
) -> torch.Tensor:
    """Returns the tile's first result."""
    pieces: list[tuple[Leaf, Rows, torch.Tensor]] = []
    keeps_graph = torch.is_grad_enabled()

    def read(leaf: Leaf, rows: Rows) -> torch.Tensor:
        piece = _rows_of(values[leaf], leaf, rows)
        if leaf in wanted:
            piece = piece.view_as(piece) if piece.requires_grad else piece.detach().requires_grad_()
            pieces.append((leaf, rows, piece))
        return piece

    with torch.enable_grad():
        outputs = _as_list(Evaluation(read).of(node, tile))
    pairs = [(o, each[tile]) for o, each in zip(outputs, incoming, strict=True) if each is not None and o.requires_grad]
    if not pairs:
        return outputs[0].detach()
    differentiate = functools.partial(torch.autograd.grad, create_graph=keeps_graph, allow_unused=True)
    gradients = differentiate([pair[0] for pair in pairs], [each[2] for each in pieces], [pair[1] for pair in pairs])
    for (leaf, rows, _), gradient in zip(pieces, gradients, strict=True):
        if gradient is None:
            continue
        if leaf not in totals:
            # All tiles add to a weight's gradient, which a half would round each time.
            exact = gradient.dtype if leaf.by_rows else torch.promote_types(gradient.dtype, torch.float32)
            totals[leaf] = torch.zeros_like(values[leaf], dtype=exact)
        if isinstance(rows, torch.Tensor) and leaf.by_rows:
            totals[leaf].index_add_(0, rows, gradient)
        else:
            _rows_of(totals[leaf], leaf, rows).add_(gradient)
    return outputs[0].detach()


def _rows_of(tensor: torch.Tensor, leaf: Leaf, rows: Rows) -> torch.Tensor:
    return tensor[rows] if leaf.by_rows else tensor


def _as_list(result: Any) -> list[torch.Tensor]:
    return [result] if isinstance(result, torch.Tensor) else list(result)
