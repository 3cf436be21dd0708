"""Works out a model's units and their sizes, without touching it."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import torch

from zcore._kernel.placement import UnitInfo
from zcore._kernel.settings import Settings
from zcore._kernel.topology import Mesh
from zcore._kernel.transform import Transform
from zcore._runtime.model.grouping import group_parameters
from zcore._runtime.model.precision import Dtypes, choose_dtypes
from zcore._runtime.storage.wrapping import SizeOf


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


def survey(
    model: torch.nn.Module,
    parameters: Mapping[str, torch.nn.Parameter],
    settings: Settings,
    transforms: Sequence[Transform],
    mesh_of: Callable[[str, torch.nn.Parameter], Mesh],
) -> list[list[Candidate]]:
    """Some parameters of a model, by unit."""
    candidates = {}
    for name, dtypes in choose_dtypes(model, parameters, settings, transforms).items():
        parameter = parameters[name]
        mesh = mesh_of(name, parameter)
        if dtypes.shows_master and mesh.parts > 1:  # a topology computes with its part of what is gathered
            dtypes = Dtypes(dtypes.exact, dtypes.exact)
        candidates[parameter] = Candidate(name, parameter, mesh, *dtypes)
    sizes = {parameter: candidate.gathered for parameter, candidate in candidates.items()}
    groups: dict[tuple[int, Mesh], list[Candidate]] = {}
    for index, members in enumerate(group_parameters(model, sizes, settings.unit_size)):
        for parameter in members:
            groups.setdefault((index, candidates[parameter].mesh), []).append(candidates[parameter])
    return list(groups.values())


def describe_unit(group: Sequence[Candidate], states: Mapping[torch.Tensor, int], size_of: SizeOf) -> UnitInfo:
    """`states` has the number of tensors that the optimizer keeps for each parameter."""
    trained = [member for member in group if member.parameter.requires_grad]

    def exact_size(kind: str, member: Candidate) -> int:
        return size_of(kind, member.name, member.shard_size, member.exact_dtype)

    return UnitInfo(
        name=group[0].name.rpartition(".")[0] or group[0].name,
        parameters=tuple(member.name for member in group),
        dtypes=tuple(member.dtype for member in group),
        gathered=sum(member.gathered for member in group),
        weights=sum(member.shard_size * member.dtype.itemsize for member in group),
        gradients=sum(exact_size("gradients", member) for member in trained),
        masters=sum(exact_size("masters", member) for member in group if member.has_master),
        states=sum(exact_size("states", member) * states.get(member.parameter, 0) for member in trained),
    )
