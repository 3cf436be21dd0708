"""Sends rows to the ranks that hold their experts, and brings the results back."""

import itertools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore import World
from zcore_moe_ep._grouped import Runs
from zcore_moe_ep._tokens import Permute


@attrs.define(eq=False)
class Team:
    """The ranks that together hold every expert, in the order of their experts."""

    world: World
    ranks: Sequence[int]
    _calls: "itertools.count[int]" = attrs.field(init=False, factory=itertools.count)

    def plan(self, layer: str, counts: torch.Tensor, needs_gradient: bool) -> "Plan":
        """Tell each rank how many rows its experts get from this one. This is the layer's one wait for the device."""
        subject = f"the experts of {layer}{'' if torch.is_grad_enabled() else ' without grad'}"
        with self.world.meet(self.ranks, subject, needs_gradient) as needs:
            outgoing = counts.view(len(self.ranks), -1)
            incoming = torch.empty_like(outgoing)
            dist.all_to_all_single(incoming, outgoing, group=self.world.group(self.ranks))
            sent, received = torch.stack([outgoing, incoming]).tolist()
        runs = Runs([sum(column) for column in zip(*received, strict=True)], incoming.sum(0), self.world.empty)
        name = f"call {next(self._calls)} of the experts of {layer}"
        return Plan(self, name, [*map(sum, sent)], [*map(sum, received)], incoming, runs, any(needs))


@attrs.frozen(eq=False)
class Plan:
    """How many rows each rank sends to each other in one exchange of tokens, and in its reverse."""

    _team: Team
    _name: str
    sent: list[int]
    """Rows, by rank."""
    _received: list[int]
    _incoming: torch.Tensor
    """Rows, by the rank that sends them and then by expert."""
    runs: Runs
    _anyone_needs_gradient: bool

    def out(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The rows of this rank's experts, by expert, and the order that put them so."""
        if self._anyone_needs_gradient and not rows.requires_grad:  # the others' gradients pass through this rank
            rows = rows.detach().requires_grad_()
        rows = _AllToAll.apply(rows, self._team, self.sent, self._received, f"the tokens of {self._name}")
        if len(self.runs.lengths) == 1:
            return rows, None
        experts = torch.arange(self._incoming.numel(), device=rows.device) % len(self.runs.lengths)
        order = experts.repeat_interleave(self._incoming.flatten(), output_size=len(rows)).argsort(stable=True)
        return Permute.apply(rows, order, False), order

    def back(self, rows: torch.Tensor, order: torch.Tensor | None) -> torch.Tensor:
        rows = rows if order is None else Permute.apply(rows, order, True)
        return _AllToAll.apply(rows, self._team, self._received, self.sent, f"the results of {self._name}")


class _AllToAll(torch.autograd.Function):
    """An exchange of rows. Its backward sends their gradients the opposite way."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, team: Team, sent: list[int], received: list[int], subject: str) -> Any:
        ctx.reverse = team, received, sent, f"the gradient of {subject}"
        ctx.writes_only_results = True  # so the rest of its block may be recomputed
        rows, result = rows.contiguous(), rows.new_empty(sum(received), rows.shape[1])
        leaving = sum(sent) - sent[team.ranks.index(team.world.rank)]
        team.world.events.moved("exchange", leaving * rows.shape[1] * rows.itemsize, subject)
        with team.world.meet(team.ranks, f"{subject}, in {rows.dtype}"):
            dist.all_to_all_single(result, rows, received, sent, team.world.group(team.ranks))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None, None
