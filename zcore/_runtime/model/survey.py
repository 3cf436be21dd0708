"""Works out a model's units and their sizes, without touching it."""

from collections.abc import Callable, Mapping, Sequence

import attrs
import torch

from zcore._kernel.axes import Mesh
from zcore._kernel.placement import UnitInfo
from zcore._kernel.settings import Settings
from zcore._kernel.transform import Transform
from zcore._runtime.model.grouping import group_parameters
from zcore._runtime.model.precision import Dtypes, choose_dtypes
from zcore._runtime.storage.wrapping import NO_STATE, ExpectedState, SizeOf
from zcore._runtime.tensor.formats import inner_tensors, tensors_behind


@attrs.frozen(eq=False)
class Candidate:
    """A parameter, or an inner tensor of one, that is about to become a weight."""

    name: str
    parameter: torch.Tensor
    mesh: Mesh
    dtype: torch.dtype
    exact_dtype: torch.dtype
    shows_master: bool = False
    has_format: bool = False
    """Whether it is all or part of a quantized weight, which no precision casts."""

    @property
    def holders(self) -> Mesh:
        """Its unit's mesh. One unit may have weights that are cut along different dimensions."""
        return Mesh(self.mesh.rows, self.mesh.parts)

    @property
    def cut_dim(self) -> int | None:
        return self.mesh.dim if self.mesh.parts > 1 else None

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
    ordinary = {name: parameter for name, parameter in parameters.items() if inner_tensors(parameter) is None}
    chosen = choose_dtypes(model, ordinary, settings, transforms)
    candidates: dict[torch.nn.Parameter, list[Candidate]] = {}
    inner: set[torch.Tensor] = set()  # two weights may share one
    for name, parameter in parameters.items():
        mesh = mesh_of(name, parameter)
        if (dtypes := chosen.get(name)) is None:
            own = {name + suffix: each for suffix, each in tensors_behind(parameter).items() if each not in inner}
            inner.update(own.values())
            candidates[parameter] = [Candidate(n, t, mesh, t.dtype, t.dtype, has_format=True) for n, t in own.items()]
            continue
        if dtypes.shows_master and mesh.parts > 1:  # a topology computes with its part of what is gathered
            dtypes = Dtypes(dtypes.exact, dtypes.exact)
        candidates[parameter] = [Candidate(name, parameter, mesh, *dtypes)]
    sizes = {parameter: sum(each.gathered for each in own) for parameter, own in candidates.items()}
    groups: dict[tuple[int, Mesh], list[Candidate]] = {}
    for index, members in enumerate(group_parameters(model, sizes, settings.unit_size)):
        for candidate in (each for parameter in members for each in candidates[parameter]):
            groups.setdefault((index, candidate.holders), []).append(candidate)
    return list(groups.values())


def describe_unit(
    group: Sequence[Candidate], states: Mapping[torch.Tensor, ExpectedState], size_of: SizeOf
) -> UnitInfo:
    """`states` has what the optimizer keeps for each parameter."""
    trained = [member for member in group if member.parameter.requires_grad]

    def exact_size(kind: str, member: Candidate) -> int:
        return size_of(kind, member.name, member.shard_size, member.exact_dtype, None)

    def size_of_state(member: Candidate) -> int:
        count, optimizer = states.get(member.parameter, NO_STATE)
        return count * size_of("states", member.name, member.shard_size, member.exact_dtype, optimizer)

    return UnitInfo(
        name=group[0].name.rpartition(".")[0] or group[0].name,
        parameters=tuple(member.name for member in group),
        dtypes=tuple(member.dtype for member in group),
        gathered=sum(member.gathered for member in group),
        weights=sum(member.shard_size * member.dtype.itemsize for member in group),
        gradients=sum(exact_size("gradients", member) for member in trained),
        masters=sum(exact_size("masters", member) for member in group if member.has_master),
        states=sum(map(size_of_state, trained)),
    )
