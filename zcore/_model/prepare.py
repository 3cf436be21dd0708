"""Shards a model's parameters and hands them to the runtime."""

import itertools
from collections.abc import Mapping, Sequence

import attrs
import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._model.budget import check_budget, place
from zcore._model.hooks import PreparedModel
from zcore._runtime.gradients import on_gradient
from zcore._runtime.initializer import obstacle
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Unit, Weight, group_parameters
from zcore._runtime.weights import ensure_master, working_store
from zcore._settings import DTYPES
from zcore._strategies.placement import UnitInfo
from zcore._strategies.topology import Mesh
from zcore._tensors.layout import Layout
from zcore._tensors.paged import PagedTensor, page, plain, take_local_gradient, whole_store
from zcore._tensors.sharded import ShardedParam
from zcore._tensors.store import Holders

_ADVICE = "Every rank must build the same model."


@attrs.frozen(eq=False)
class _Candidate:
    """A parameter that is about to become a weight."""

    name: str
    parameter: torch.nn.Parameter
    mesh: Mesh
    dtype: torch.dtype
    exact_dtype: torch.dtype

    @property
    def shard_size(self) -> int:
        return -(-self.parameter.numel() // len(self.mesh.rows[0]))

    def __str__(self) -> str:
        frozen = "" if self.parameter.requires_grad else ", frozen"
        strides = "" if self.parameter.is_contiguous() else f", strides {self.parameter.stride()}"
        return f"{list(self.parameter.shape)} {self.parameter.dtype}{frozen}{strides}"


def prepare_model(runtime: Runtime, model: torch.nn.Module, states_per_weight: int) -> None:
    """Every check comes first, so a model that is refused is left as it was."""
    party = runtime.party
    runtime.passes.end()
    runtime.writer.commit_draft()
    with party.all_or_none("prepare"):
        if model not in runtime.models:
            runtime.strategies.topology.adapt(model)
        candidates = _candidates(runtime, model)
    buffers = {} if model in runtime.models else dict(model.named_buffers())
    facts = {f"the parameter {candidate.name}": str(candidate) for candidate in candidates.values()}
    facts |= {f"the buffer {name}": f"{list(buffer.shape)} {buffer.dtype}" for name, buffer in buffers.items()}
    groups = _split_by_mesh(runtime, model, candidates)
    facts["the order of parameters"] = " | ".join(" ".join(member.name for member in group) for group in groups)
    meshes = party.agree("prepare", facts, _ADVICE, value=[mesh.rows for mesh in _meshes(groups)])
    _check_meshes(meshes)
    infos = [_describe(group) for group in groups]
    placements = place(runtime, infos)
    with party.all_or_none("prepare"):
        check_budget(runtime, infos, placements, states_per_weight)
    for group, info, placement in zip(groups, infos, placements, strict=True):
        with runtime.together("prepare"):
            always_whole = runtime.settings.stage < 3 or placement.keep_gathered
            unit = Unit(len(runtime.units), info.name, runtime.holders(group[0].mesh), placement, always_whole)
            _fill(runtime, unit, group)
    with runtime.together("prepare"):
        _move_buffers(runtime, model, list(buffers.values()))
    if model not in runtime.models:
        runtime.models[model] = PreparedModel(runtime, model)
    runtime.models[model].refresh()


def _candidates(runtime: Runtime, model: torch.nn.Module) -> dict[torch.nn.Parameter, _Candidate]:
    low = DTYPES[runtime.settings.precision]
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ZcoreError(
                f"{name or 'The model'} is a TorchScript module, which cannot be hooked. Do not script it."
            )
    # Buffers are not cast, and torch's kernels want a norm's weights in the dtype of its statistics.
    norms = [module for module in model.modules() if isinstance(module, private.NormWithStatistics)]
    uncast = {parameter for module in norms for parameter in module.parameters()}
    candidates = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, PagedTensor):
            if parameter._zcore_source.runtime is not runtime:
                raise ZcoreError(f"{name} belongs to another engine. Build a new model and load its state_dict().")
            if parameter._zcore_weight is not None:
                continue
        if reason := obstacle(parameter):
            raise ZcoreError(f"The parameter {name} {reason}.")
        if private.has_accumulator_hooks(parameter):
            raise ZcoreError(
                f"{name} has a hook on its AccumulateGrad node, which prepare replaces. Add it afterwards."
            )
        cast = low != torch.float32 and parameter.is_floating_point() and parameter not in uncast
        dtypes = (low, torch.float32) if cast else (parameter.dtype, parameter.dtype)
        candidates[parameter] = _Candidate(name, parameter, runtime.strategies.topology.mesh(name, parameter), *dtypes)
    _refuse_overlap(dict(model.named_parameters()), dict(model.named_buffers()))
    return candidates


def _refuse_overlap(parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
    spans = []
    for name, tensor in {**parameters, **buffers}.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ZcoreError(f"The buffer {name} has no values yet. Fill it before prepare.")
        if tensor.layout == torch.strided and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.storage_offset() * tensor.itemsize
            spans.append((private.storage_id(tensor), start, start + (last + 1) * tensor.itemsize, name))
    for (storage, _, end, name), (other_storage, start, _, other) in itertools.pairwise(sorted(spans)):
        if storage == other_storage and start < end and (name in parameters or other in parameters):
            raise ZcoreError(
                f"{name} and {other} share memory, which sharding would undo. "
                "Tie them by using one Parameter in both places, or clone one of them."
            )


def _split_by_mesh(
    runtime: Runtime, model: torch.nn.Module, candidates: Mapping[torch.nn.Parameter, _Candidate]
) -> list[list[_Candidate]]:
    sizes = {parameter: parameter.numel() * candidate.dtype.itemsize for parameter, candidate in candidates.items()}
    groups: dict[tuple[int, Mesh], list[_Candidate]] = {}
    for index, parameters in enumerate(group_parameters(model, sizes, runtime.settings.unit_size)):
        for parameter in parameters:
            groups.setdefault((index, candidates[parameter].mesh), []).append(candidates[parameter])
    return list(groups.values())


def _meshes(groups: Sequence[Sequence[_Candidate]]) -> list[Mesh]:
    return list(dict.fromkeys(group[0].mesh for group in groups))


def _check_meshes(by_rank: Sequence[Sequence[Sequence[Sequence[int]]]]) -> None:
    meshes = [[Mesh(rows) for rows in own] for own in by_rank]
    for rank, own in enumerate(meshes):
        for place_in_list, mesh in enumerate(own):
            ranks = [member for row in mesh.rows for member in row]
            if rank not in ranks or len(set(ranks)) < len(ranks) or len({len(row) for row in mesh.rows}) > 1:
                problem = f"must have rows of one length, and name rank {rank} and every other rank at most once"
            elif not all(0 <= other < len(meshes) for other in ranks):
                problem = f"names ranks beyond the {len(meshes)} that there are"
            elif any(meshes[other][place_in_list : place_in_list + 1] != [mesh] for other in ranks):
                problem = "is not the one that its other ranks were given"
            else:
                continue
            raise ZcoreError(f"The topology gave rank {rank} the mesh {mesh.rows}, which {problem}.")


def _describe(group: Sequence[_Candidate]) -> UnitInfo:
    trained = [member for member in group if member.parameter.requires_grad]
    return UnitInfo(
        name=group[0].name.rpartition(".")[0] or group[0].name,
        gathered=sum(member.parameter.numel() * member.dtype.itemsize for member in group),
        weights=sum(member.shard_size * member.dtype.itemsize for member in group),
        gradients=sum(member.shard_size * member.exact_dtype.itemsize for member in trained),
        masters=sum(m.shard_size * m.exact_dtype.itemsize for m in trained if m.dtype != m.exact_dtype),
    )


def _fill(runtime: Runtime, unit: Unit, group: Sequence[_Candidate]) -> None:
    device = runtime.tiers[unit.placement.weights].device
    scale = runtime.loss_scale.value
    memory: dict[_Candidate, torch.Tensor] = {}
    for dtype in dict.fromkeys(member.dtype for member in group):
        members = [member for member in group if member.dtype == dtype]
        shards = runtime.sharding.allocate([m.shard_size for m in members], dtype, device, unit.holders.group)
        memory.update(zip(members, shards, strict=True))
    for member in group:
        parameter = member.parameter
        gradient = take_local_gradient(parameter)
        layout, shard = Layout.of(parameter), _first_holders_shard(runtime, parameter, unit.holders)
        store = working_store(runtime, unit, member.name, layout, memory.pop(member).copy_(shard))
        weight = Weight(parameter, store, unit, len(runtime.weights), member.exact_dtype)
        if parameter.requires_grad:
            ensure_master(weight, shard)
        if not isinstance(parameter, PagedTensor):
            ShardedParam(parameter).release()
        page(parameter, store)
        vars(parameter)["_zcore_weight"] = weight
        unit.weights.append(weight)
        runtime.weights.append(weight)
        if parameter.is_floating_point() or parameter.is_complex():
            private.hook_first_after_accumulation(parameter, on_gradient)
        if gradient is not None:
            runtime.gradients.hold(weight, gradient.detach().to(runtime.device, member.exact_dtype) * scale)
    runtime.units.append(unit)
    runtime.unit_sizes.append(unit.size)
    runtime.pager.refresh(unit.stores)


def _first_holders_shard(runtime: Runtime, parameter: torch.Tensor, holders: Holders) -> torch.Tensor:
    store = whole_store(parameter)
    if store is not None and store.holders is holders:
        return store.exact.payload
    flat = Layout.of(parameter).flatten(plain(parameter)).to(runtime.device)
    return runtime.shard_of(runtime.from_first_holder(flat, holders), holders)


def _move_buffers(runtime: Runtime, model: torch.nn.Module, buffers: Sequence[torch.Tensor]) -> None:
    everyone = runtime.holders(Mesh([range(runtime.party.size)]))
    moved = {}
    for buffer in buffers:
        moved[buffer] = (plain(buffer) if isinstance(buffer, PagedTensor) else buffer).to(runtime.device)
        if buffer.layout == torch.strided:
            layout = Layout.of(buffer)
            mine = layout.flatten(moved[buffer].detach())
            first = runtime.from_first_holder(mine, everyone)
            if not torch.equal(mine, first):  # an expanded buffer cannot be written, and rarely differs
                moved[buffer] = layout.view(first)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if moved.get(buffer, buffer) is not buffer:
                setattr(module, name, moved[buffer])
