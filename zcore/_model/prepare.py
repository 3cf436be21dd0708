"""Shards a model's parameters and hands them to the runtime."""

import itertools
from collections.abc import Mapping, Sequence

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._model.hooks import PreparedModel
from zcore._model.precision import named_by
from zcore._model.survey import Candidate, describe, survey
from zcore._runtime.gradients import on_gradient
from zcore._runtime.initializer import obstacle
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Unit, Weight
from zcore._runtime.weights import ensure_master, working_store
from zcore._strategies.sharding import fresh
from zcore._strategies.tiers import MemorySlot
from zcore._strategies.topology import Mesh
from zcore._tensors.layout import Layout
from zcore._tensors.paged import PagedTensor, page, plain, take_local_gradient, whole_store
from zcore._tensors.sharded import ShardedParam
from zcore._tensors.store import Holders

_ADVICE = "Every rank must build the same model."


def prepare_model(runtime: Runtime, model: torch.nn.Module, states: Mapping[torch.Tensor, int]) -> None:
    """Every check comes first, so a model that is refused is left as it was."""
    party = runtime.party
    runtime.passes.take_the_lead(wanted=True)
    runtime.passes.end()
    runtime.writer.commit_draft()
    with party.all_or_none("prepare"):
        runtime.strategies.topology.adapt(model)
        groups = survey(model, _new_parameters(runtime, model), runtime.settings, runtime.strategies.topology.mesh)
        members = [member for group in groups for member in group]
        _check_meshes(members, party.size)
    buffers = {} if model in runtime.models else dict(model.named_buffers())
    facts = {f"the parameter {member.name}": str(member) for member in members}
    facts |= {f"the buffer {name}": f"{list(b.shape)} {b.dtype}{' meta' * b.is_meta}" for name, b in buffers.items()}
    facts["the order of parameters"] = " | ".join(" ".join(member.name for member in group) for group in groups)
    meshes: dict[Mesh, list[int]] = {group[0].mesh: [] for group in groups}
    for index, group in enumerate(groups):
        meshes[group[0].mesh].append(index)
    facts["the topology's meshes"] = "; ".join(f"{mesh} for units {units}" for mesh, units in meshes.items())
    # A watcher may move one rank's shards alone, and a budget would be charged for the other ranks' pages.
    may_share = not party.agree("prepare", facts, _ADVICE, value=runtime.counts_memory or None)
    with runtime.joint_work("prepare"):
        for mesh in meshes:
            runtime.holders(mesh)  # their communicators take memory, which the placement must not count as free
    infos = [describe(group, states) for group in groups]
    runtime.mover.incoming = sum(_host_bytes(member.parameter) for member in members)
    try:
        placements = runtime.placer.place(infos)
    finally:
        runtime.mover.incoming = 0
    for group, info, placement in zip(groups, infos, placements, strict=True):
        with runtime.together("prepare"):
            always_whole = runtime.settings.stage < 3 or placement.keep_gathered
            unit = Unit(len(runtime.units), info, runtime.holders(group[0].mesh), placement, always_whole)
            _fill(runtime, unit, group, states, may_share)
    with runtime.together("prepare"):
        unfilled = _move_buffers(runtime, model, list(buffers.values()))
    if model not in runtime.models:
        runtime.models[model] = PreparedModel(runtime, model, unfilled)
    runtime.models[model].refresh()
    runtime.strategies.topology.prepared(model)
    for pattern in runtime.settings.keep_fp32 if party.rank == 0 else ():
        if not any(named_by(each, [pattern]) for each in runtime.models):
            runtime.warnings.once(("keep_fp32", pattern), f'The pattern "{pattern}" in keep_fp32 matches no parameter.')


def _new_parameters(runtime: Runtime, model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ZcoreError(
                f"{name or 'The model'} is a TorchScript module, which cannot be hooked. Do not script it."
            )
    parameters = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, PagedTensor):
            if parameter._zcore_source.runtime is not runtime:
                raise ZcoreError(f"{name} belongs to another engine. Build a new model and load its state_dict().")
            if parameter._zcore_weight is not None:
                parameter._zcore_weight.data.cell.open()  # it may have been released
                continue
        if reason := obstacle(parameter):
            raise ZcoreError(f"The parameter {name} {reason}.")
        if private.has_accumulator_hooks(parameter):
            raise ZcoreError(f"{name} has a hook on its AccumulateGrad node, which prepare replaces. Add it later.")
        parameters[name] = parameter
    _refuse_overlap(dict(model.named_parameters()), dict(model.named_buffers()))
    return parameters


def _refuse_overlap(parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
    spans = []
    for name, tensor in {**parameters, **buffers}.items():
        if torch.nn.parameter.is_lazy(tensor):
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


def _host_bytes(parameter: torch.Tensor) -> int:
    store = whole_store(parameter)
    if store is None:
        return parameter.nbytes * parameter.is_cpu
    return store.payload.nbytes * parameter.is_cpu if isinstance(store.cell.slot, MemorySlot) else 0


def _check_meshes(members: Sequence[Candidate], size: int) -> None:
    for mesh, member in {member.mesh: member for member in members}.items():
        if sorted(itertools.chain(*mesh.rows)) != list(range(size)) or len(set(map(len, mesh.rows))) > 1:
            problem = f"must have rows of one length, and name each of the {size} ranks once"
        elif mesh.parts < 1 or len(mesh.rows[0]) % mesh.parts:
            problem = f"has rows that do not divide into {mesh.parts} parts"
        else:
            continue
        raise ZcoreError(f"The topology gave {member.name} the mesh {mesh.rows}, which {problem}.")
    for member in members:
        if not Layout.of(member.parameter).divides_into(member.mesh.parts):
            raise ZcoreError(
                f"The topology cuts {member.name}, which is {member}, into {member.mesh.parts} parts. It must be "
                "contiguous, with a first dimension that they divide."
            )


def _fill(
    runtime: Runtime, unit: Unit, group: Sequence[Candidate], states: Mapping[torch.Tensor, int], may_share: bool
) -> None:
    runtime.units.append(unit)
    device = runtime.tiers[unit.placement.weights].device
    scale = runtime.loss_scale.value
    memory: dict[Candidate, torch.Tensor] = {}
    for dtype in dict.fromkeys(member.dtype for member in group):
        members = [member for member in group if member.dtype == dtype]
        sizes = [member.shard_size for member in members]
        if may_share and runtime.tiers[unit.placement.weights] is runtime.tiers["device"]:
            shards = runtime.sharding.allocate(sizes, dtype, device, unit.holders.part.group)
        else:
            shards = [fresh(size, dtype, device) for size in sizes]
        memory.update(zip(members, shards, strict=True))
    for member in group:
        parameter = member.parameter
        gradient = take_local_gradient(parameter)
        layout, shard = Layout.of(parameter), _rank_zeros_shard(runtime, parameter, unit.holders)
        store = working_store(runtime, unit, member.name, layout, memory.pop(member).copy_(shard))
        weight = Weight(parameter, store, unit, next(runtime.weight_numbers), member.exact_dtype)
        weight.states, weight.shows_master = states.get(parameter, 0), member.shows_master
        if member.has_master:
            ensure_master(weight, shard)
        store.fill(unfilled=parameter.is_meta)
        if not isinstance(parameter, PagedTensor):
            ShardedParam(parameter).release()
        page(parameter, store.exact if member.shows_master else store)
        vars(parameter)["_zcore_weight"] = weight
        unit.weights.append(weight)
        runtime.weights.append(weight)
        if parameter.is_floating_point() or parameter.is_complex():
            private.hook_first_after_accumulation(parameter, on_gradient)
        if gradient is not None:
            runtime.gradients.hold(weight, gradient.detach().to(runtime.device, member.exact_dtype) * scale)
    runtime.pager.refresh(unit.stores)


def _rank_zeros_shard(runtime: Runtime, parameter: torch.Tensor, holders: Holders) -> torch.Tensor:
    if parameter.is_meta:
        return torch.zeros(holders.shard_size(parameter.numel()), dtype=parameter.dtype, device="cpu")
    store = whole_store(parameter)
    if store is not None and store.holders is holders:
        return store.exact.payload
    if store is not None:
        return runtime.shard_of(runtime.pager.exact_copy(store.exact), holders)
    flat = Layout.of(parameter).flatten(plain(parameter)).to(runtime.device)
    return runtime.shard_of(runtime.from_rank_zero(flat), holders)


def _move_buffers(runtime: Runtime, model: torch.nn.Module, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns those that have come from the meta device."""
    moved = {}
    for buffer in buffers:
        if buffer.is_meta:
            moved[buffer] = torch.zeros_like(buffer, device=runtime.device)
            continue
        moved[buffer] = (plain(buffer) if isinstance(buffer, PagedTensor) else buffer).to(runtime.device)
        if buffer.layout == torch.strided:
            layout = Layout.of(buffer)
            mine = layout.flatten(moved[buffer].detach())
            first = runtime.from_rank_zero(mine)
            if not torch.equal(mine, first):  # an expanded buffer cannot be written, and rarely differs
                moved[buffer] = layout.view(first)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if moved.get(buffer, buffer) is not buffer:
                setattr(module, name, moved[buffer])
    return [new for old, new in moved.items() if old.is_meta]
