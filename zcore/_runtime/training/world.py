"""The `zcore.World` that a topology is given."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._kernel.sharding import Allocator
from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.subgroups import SubgroupMeetings
from zcore._runtime.divided.cuts import even_cut
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.messages import CLOSED
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import PagedTensor, repoint, weight_of
from zcore._runtime.training.teams import EngineTeam
from zcore._torch.autograd import only_accumulates


class EngineWorld:
    """The topology is kept until the engine has closed, so this holds the passes weakly, and no model through them."""

    def __init__(
        self,
        peers: Peers,
        groups: ProcessGroups,
        passes: Passes,
        meetings: SubgroupMeetings,
        teams: Mapping[str, EngineTeam],
        empty: Allocator,
    ) -> None:
        self.rank, self.size, self.hosts = peers.rank, peers.size, peers.cluster.hosts
        self._health, self._groups, self._passes, self._empty = peers.health, groups, weakref.ref(passes), empty
        self._meetings, self.events = meetings, peers.observers
        self._teams, self.axes = teams, {name: team.size for name, team in teams.items()}

    def team(self, axis: str) -> EngineTeam:
        if axis not in self._teams:
            raise ZcoreError(f'There is no axis "{axis}", only {", ".join(self._teams)}. Ask for it in named_axes().')
        return self._teams[axis]

    def group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        return self._groups.of(ranks)

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._empty(numel, dtype, device)

    def own_part(self, parameter: torch.Tensor) -> torch.Tensor:
        return _OwnPart.apply(parameter) if has_parts(parameter) else parameter

    @contextlib.contextmanager
    def meet(self, ranks: Sequence[int], subject: str, value: Any = None) -> Iterator[list[Any]]:
        passes = self._passes()
        if passes is None:
            raise ZcoreError(CLOSED)
        if self.rank not in ranks or len(set(ranks)) < len(ranks) or not 0 <= min(ranks) <= max(ranks) < self.size:
            raise ZcoreError(f"Rank {self.rank} of {self.size} cannot meet the ranks {list(ranks)} for {subject}.")
        passes.for_gradients()  # a backward's own meeting comes first
        with self.events.during("ranks", subject):
            notes = self._meetings.meet(ranks, subject, [passes.progress(), value])
        # On a device, the block's collectives would queue behind a gather that one of these ranks has yet to issue.
        for progress, _ in notes:
            passes.catch_up(*progress)
        with self._health.joint_work(subject, transient=True), self.events.during("exchange", subject):
            yield [value for _, value in notes]


def has_parts(parameter: torch.Tensor) -> bool:
    weight = weight_of(parameter)
    return weight is not None and weight.has_parts


def as_divided(weight: Weight, team: EngineTeam) -> torch.Tensor:
    """A weight whose parts lie along the team's axis."""
    dim = weight.data.cut_dim
    assert dim is not None
    return team.join(_OwnPart.apply(weight.parameter), even_cut(dim, weight.data.layout.shape[dim], team.size))


class _OwnPart(torch.autograd.Function):
    """The gradient goes straight to the engine, since autograd would want it in the whole parameter's shape."""

    @staticmethod
    def forward(ctx: Any, parameter: PagedTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.writes_only_results = True
        weight = ctx.weight = parameter._zcore_weight
        assert weight is not None
        part: Any = parameter.detach()  # it shares the version counter
        repoint(part, weight.data.part)
        return part

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> None:
        if gradient is not None and ctx.weight.parameter.requires_grad:
            if not only_accumulates(ctx.next_functions[0][0]):
                raise ZcoreError(
                    f"This rank computes the gradient of only its own part of {ctx.weight.name}, so neither a hook on "
                    "it nor torch.autograd.grad can have that gradient. Call backward(), and read .grad."
                )
            ctx.weight.parameter._zcore_backing.add_gradient(ctx.weight, gradient)
