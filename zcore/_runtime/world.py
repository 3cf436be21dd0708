"""The `World` that a topology is given. It does not keep the engine alive."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._errors import CLOSED, ZcoreError
from zcore._ranks.groups import Groups
from zcore._ranks.party import Party
from zcore._strategies.sharding import fresh
from zcore._tensors.paged import PagedTensor, repoint

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime


class EngineWorld:
    def __init__(self, party: Party, groups: Groups) -> None:
        self.rank, self.size, self._party, self._groups = party.rank, party.size, party, groups
        self.hosts = party.roll.hosts

    def group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        return self._groups.of(ranks)

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        runtime = cast("Runtime | None", self._party.member())
        return (runtime.pool.empty if runtime and runtime.placer.watcher is None else fresh)(numel, dtype, device)

    def own_part(self, parameter: torch.Tensor) -> torch.Tensor:
        return _OwnPart.apply(parameter) if has_parts(parameter) else parameter

    @contextlib.contextmanager
    def meet(self, ranks: Sequence[int], subject: str, value: Any = None) -> Iterator[list[Any]]:
        runtime = cast("Runtime | None", self._party.member())
        if runtime is None:
            raise ZcoreError(CLOSED)
        if self.rank not in ranks or len(set(ranks)) < len(ranks) or not 0 <= min(ranks) <= max(ranks) < self.size:
            raise ZcoreError(f"Rank {self.rank} of {self.size} cannot meet the ranks {list(ranks)} for {subject}.")
        if runtime.settings.stage > 1:
            runtime.passes.current()
        notes = self._party.huddles.meet(ranks, subject, [runtime.passes.progress(), value])
        # On a device, the block's collectives would queue behind a gather that one of these ranks has yet to issue.
        for progress, _ in notes:
            runtime.passes.catch_up(*progress)
        with runtime.joint_work(subject, transient=True):
            yield [value for _, value in notes]


def has_parts(parameter: torch.Tensor) -> bool:
    weight = getattr(parameter, "_zcore_weight", None)
    return weight is not None and weight.data.part is not weight.data


class _OwnPart(torch.autograd.Function):
    """The gradient goes straight to the engine, since autograd would want it in the whole parameter's shape."""

    @staticmethod
    def forward(ctx: Any, parameter: PagedTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        weight = ctx.weight = parameter._zcore_weight
        assert weight is not None
        part: Any = parameter.detach()  # it shares the version counter
        repoint(part, weight.data.part)
        return part

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> None:
        if gradient is not None and ctx.weight.parameter.requires_grad:
            if not private.only_accumulates(ctx.next_functions[0][0]):
                raise ZcoreError(
                    f"This rank computes the gradient of only its own part of {ctx.weight.name}, so neither a hook on "
                    "it nor torch.autograd.grad can have that gradient. Call backward(), and read .grad."
                )
            ctx.weight.data.runtime.gradients.arrive(ctx.weight, gradient)
