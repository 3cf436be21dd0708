"""Works out a model's units and their sizes, without touching it."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._optim.kinds import states_per_weight
from zcore._runtime.units import group_parameters
from zcore._settings import DTYPES, Settings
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

    @property
    def shard_size(self) -> int:
        return -(-self.parameter.numel() // len(self.mesh.rows[0]))

    @property
    def gathered(self) -> int:
        return self.parameter.numel() // self.mesh.parts * self.dtype.itemsize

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
) -> list[UnitInfo]:
    """The units that `prepare` would make on that many ranks. The model may be on the meta device."""
    if isinstance(world_size, bool) or not isinstance(world_size, int) or world_size < 1:
        raise ZcoreError(f"world_size={world_size!r} is not valid. Give a number of ranks, 1 or more.")
    mesh, settings = Mesh([range(world_size)]), Settings(precision=precision, unit_size=unit_size)  # type: ignore[arg-type]
    groups = survey(model, dict(model.named_parameters()), settings, lambda name, parameter: mesh)
    states = states_per_weight(optimizer)
    return [describe(group, states) for group in groups]


def survey(
    model: torch.nn.Module,
    parameters: Mapping[str, torch.nn.Parameter],
    settings: Settings,
    mesh: Callable[[str, torch.nn.Parameter], Mesh],
) -> list[list[Candidate]]:
    low = DTYPES[settings.precision]
    # Buffers are not cast, and torch's kernels want a norm's weights in the dtype of its statistics.
    norms = [module for module in model.modules() if isinstance(module, private.NormWithStatistics)]
    uncast = {parameter for module in norms for parameter in module.parameters()}
    candidates = {}
    for name, parameter in parameters.items():
        cast = low != torch.float32 and parameter.is_floating_point() and parameter not in uncast
        dtypes = (low, torch.float32) if cast else (parameter.dtype, parameter.dtype)
        candidates[parameter] = Candidate(name, parameter, mesh(name, parameter), *dtypes)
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
        gathered=sum(member.gathered for member in group),
        weights=sum(member.shard_size * member.dtype.itemsize for member in group),
        gradients=sum(trained.values()),
        masters=sum(size for member, size in trained.items() if member.dtype != member.exact_dtype),
        states=sum(size * states.get(member.parameter, 0) for member, size in trained.items()),
    )
