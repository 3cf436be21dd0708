"""The ranks that a topology is shown while a job is planned. Every other rank does just what this one does."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import zcore
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.shapes import Shape


class MirrorWorld:
    """A `zcore.World` with no processes. It is its own process groups and its own `Events`."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size, self.hosts, self.events = size, [0] * size, self
        self.axes = {"data": size}
        self.own_parts: dict[torch.Tensor, torch.Tensor] = {}
        self.exchanged = 0
        """The bytes that the topology has said that it sends."""

    def group(self, ranks: Sequence[int]) -> Any:
        return _MirrorGroup()

    def empty(self, numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return Shape.of(torch.empty(numel, dtype=dtype, device="meta")).new_empty(numel)

    def own_part(self, parameter: torch.Tensor) -> torch.Tensor:
        return self.own_parts.get(parameter, parameter)

    @contextlib.contextmanager
    def meet(self, ranks: Sequence[int], subject: str, value: Any = None) -> Iterator[list[Any]]:
        yield [value] * len(ranks)

    def moved(self, link: str, size: int, subject: str) -> None:
        self.exchanged += size


class _MirrorGroup:
    """Whatever the collective, what comes in is what went out."""

    def __getattr__(self, collective: str) -> Callable[..., None]:
        def exchange(incoming: Any, outgoing: Any, *options: Any) -> None:
            if type(incoming) is type(outgoing) is torch.Tensor and incoming.shape == outgoing.shape:
                incoming.copy_(outgoing)

        return exchange


def divide(model: torch.nn.Module, job: Job, world: Any) -> dict[str, int]:
    """Have the expert topology adapt a model, if the job has it. Returns the number of parts of each parameter."""
    if job.expert_size is None:
        return {}
    if "expert" not in (topologies := zcore.installed("topology")):
        raise zcore.ZcoreError('--expert-size needs the topology "expert". Install it with: pip install zcore-moe-ep')
    topology = topologies["expert"](size=job.expert_size)
    topology.setup(world)
    topology.adapt(model)
    return {name: topology.mesh(name, parameter).parts for name, parameter in model.named_parameters()}
