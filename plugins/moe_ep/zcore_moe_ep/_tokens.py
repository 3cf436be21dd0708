"""Sorts tokens by their experts, and sums what comes back. Nothing here waits for the device."""

from typing import Any

import torch


def count(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """How often each expert is chosen. The choice `experts` means none."""
    flat = choices.flatten().long()
    return flat.new_zeros(experts + 1).scatter_add_(0, flat, torch.ones_like(flat))[:experts]


def sort(tokens: torch.Tensor, choices: torch.Tensor, kept: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each of the `kept` choices, by expert, and the place in `choices` that each came from."""
    order = choices.flatten().argsort(stable=True)[:kept]
    return _Repeat.apply(tokens, order, choices.shape[1]), order


def combine(rows: torch.Tensor, order: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Each token's weighted sum, in a fixed order, which `index_add` does not keep on a device."""
    return (_by_token(rows, order, *weights.shape) * weights.unsqueeze(-1)).sum(1).to(rows.dtype)


def _by_token(rows: torch.Tensor, order: torch.Tensor, tokens: int, choices: int) -> torch.Tensor:
    if len(rows) == tokens * choices:
        return Permute.apply(rows, order, True).unflatten(0, (tokens, choices))
    return rows.new_zeros(tokens * choices, rows.shape[1]).index_copy_(0, order, rows).unflatten(0, (tokens, choices))


class _Repeat(torch.autograd.Function):
    """`index_select`, with a gradient that is summed in a fixed order too."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, order: torch.Tensor, choices: int) -> torch.Tensor:
        ctx.places = order, len(tokens), choices
        ctx.writes_only_results = True  # so the rest of its block may be recomputed
        return tokens.index_select(0, order // choices)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _by_token(gradient, *ctx.places).sum(1), None, None


class Permute(torch.autograd.Function):
    """Autograd does not know that no row is taken twice, so it would add into zeros."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, order: torch.Tensor, undo: bool) -> torch.Tensor:
        ctx.reverse = order, not undo
        ctx.writes_only_results = True
        return rows.new_empty(rows.shape).index_copy_(0, order, rows) if undo else rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return Permute.apply(gradient, *ctx.reverse), None, None
