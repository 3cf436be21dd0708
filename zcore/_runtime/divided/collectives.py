"""Collectives on plain tensors, which autograd can go through. See the note on shares."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.distributed as dist


class Link(Protocol):
    """The ranks of a team, as a collective needs them."""

    size: int

    def exchange(self, subject: str, sent: torch.Tensor) -> AbstractContextManager[dist.ProcessGroup]:
        """The block runs one collective on the group that it is given."""


def summed(tensor: torch.Tensor, link: Link, subject: str) -> torch.Tensor:
    return _Sum.apply(tensor, link, subject)


def exchanged(
    flat: torch.Tensor, link: Link, sent: Sequence[int], received: Sequence[int], subject: str
) -> torch.Tensor:
    """Send each rank the next so many elements, and return what they have sent, end to end."""
    return _AllToAll.apply(flat, link, sent, received, subject)


def with_mean_gradient(tensor: torch.Tensor, link: Link) -> torch.Tensor:
    return _MeanGradient.apply(tensor, link)


class _Sum(torch.autograd.Function):
    """An all-reduce, which is its own transpose."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, link: Link, subject: str) -> torch.Tensor:
        ctx.reverse, ctx.writes_only_results = (link, f"the gradient of {subject}"), True
        total = tensor.clone(memory_format=torch.contiguous_format)
        total = total if type(total) is torch.Tensor else _with_memory(total)
        with link.exchange(subject, total) as group:
            dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _Sum.apply(gradient, *ctx.reverse), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *others: None) -> torch.Tensor:
        return _Sum.apply(tangent, *ctx.reverse)


class _AllToAll(torch.autograd.Function):
    """Its backward sends the gradients the opposite way."""

    @staticmethod
    def forward(
        ctx: Any, flat: torch.Tensor, link: Link, sent: Sequence[int], received: Sequence[int], subject: str
    ) -> torch.Tensor:
        ctx.reverse, ctx.writes_only_results = (link, received, sent, f"the gradient of {subject}"), True
        flat = flat.contiguous() if type(flat) is torch.Tensor else _with_memory(flat)
        result = flat.new_empty(sum(received))
        incoming, outgoing = ([count * flat.itemsize for count in counts] for counts in (received, sent))
        with link.exchange(subject, flat) as group:  # as bytes, since a backend has only some of the dtypes
            dist.all_to_all_single(result.view(torch.uint8), flat.view(torch.uint8), incoming, outgoing, group)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: torch.Tensor, *others: None) -> torch.Tensor:
        link, received, sent, subject = ctx.reverse
        return _AllToAll.apply(tangent, link, sent, received, subject)


class _MeanGradient(torch.autograd.Function):
    """Changes nothing in forward."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, link: Link) -> torch.Tensor:
        ctx.link = link
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return summed(gradient, ctx.link, "the gradient of an input") / ctx.link.size, None


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """A paged weight, or logits that are made on demand, have none for a backend to read."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
