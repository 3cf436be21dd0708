"""Works out a model's units and their sizes, without touching it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from zcore._errors import ZcoreError
from zcore._model.precision import Dtypes, choose_dtypes
from zcore._optim.kinds import states_per_weight
from zcore._runtime.units import group_parameters
from zcore._settings import Settings
from zcore._strategies.placement import UnitInfo
from zcore._strategies.topology import Mesh


@attrs.frozen(eq=False)
class Candidate:
    """A parameter that is about to become a weight."""

    name: str
    parameter: torch.nn.Parameter
    mesh: Mesh
    dtype: torch.dtype
    exact_dtype: torch.dtype
    shows_master: bool

    @property
    def shard_size(self) -> int:
        return -(-self.parameter.numel() // len(self.mesh.rows[0]))

    @property
    def gathered(self) -> int:
        return self.parameter.numel() // self.mesh.parts * self.dtype.itemsize

    @property
    def has_master(self) -> bool:
        return self.dtype != self.exact_dtype and (self.parameter.requires_grad or self.shows_master)

    def __str__(self) -> str:
        frozen = "" if self.parameter.requires_grad else ", frozen"
        strides = "" if self.parameter.is_contiguous() else f", strides {self.parameter.stride()}"
        meta = ", on the meta device" if self.parameter.is_meta else ""
        return f"{list(self.parameter.shape)} {self.parameter.dtype}{frozen}{strides}{meta}"


def describe_units(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    world_size: int = 1,
    precision: str = "fp32",
    unit_size: int | str | None = None,
    keep_fp32: Sequence[str] = (),
) -> list[UnitInfo]:
    """The units that `prepare` would make on that many ranks. The model may be on the meta device."""
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ZcoreError(f"world_size={world_size!r} is not valid. Give a number of ranks, 1 or more.")
    chosen: dict[str, Any] = {"precision": precision, "unit_size": unit_size, "keep_fp32": keep_fp32}
    mesh, settings = Mesh([range(world_size)]), Settings(**chosen)
    groups = survey(model, dict(model.named_parameters()), settings, lambda name, parameter: mesh)
    states = states_per_weight(optimizer)
    return [describe(group, states) for group in groups]


def survey(
    model: torch.nn.Module,
    parameters: Mapping[str, torch.nn.Parameter],
    settings: Settings,
    mesh: Callable[[str, torch.nn.Parameter], Mesh],
) -> list[list[Candidate]]:
    candidates = {}
    for name, dtypes in choose_dtypes(model, parameters, settings).items():
        parameter = parameters[name]
        holders = mesh(name, parameter)
        if dtypes.shows_master and holders.parts > 1:  # a topology computes with its part of what is gathered
            dtypes = Dtypes(dtypes.exact, dtypes.exact)
        candidates[parameter] = Candidate(name, parameter, holders, *dtypes)
    sizes = {parameter: candidate.gathered for parameter, candidate in candidates.items()}
    groups: dict[tuple[int, Mesh], list[Candidate]] = {}
    for index, members in enumerate(group_parameters(model, sizes, settings.unit_size)):
        for parameter in members:
            groups.setdefault((index, candidates[parameter].mesh), []).append(candidates[parameter])
    return list(groups.values())


def describe(group: Sequence[Candidate], states: Mapping[torch.Tensor, int]) -> UnitInfo:
    trained = {m: m.shard_size * m.exact_dtype.itemsize for m in group if m.parameter.requires_grad}
    return UnitInfo(
        name=group[0].name.rpartition(".")[0] or group[0].name,
        parameters=tuple(member.name for member in group),
        dtypes=tuple(member.dtype for member in group),
        gathered=sum(member.gathered for member in group),
        weights=sum(member.shard_size * member.dtype.itemsize for member in group),
        gradients=sum(trained.values()),
        masters=sum(m.shard_size * m.exact_dtype.itemsize for m in group if m.has_master),
        states=sum(size * states.get(member.parameter, 0) for member, size in trained.items()),
    )
