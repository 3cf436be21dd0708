"""The models, parameters and meshes that cannot be sharded, each with a message that says what to do."""

import itertools
from collections.abc import Mapping, Sequence

import torch

from zcore._kernel.axes import Mesh
from zcore._kernel.errors import ZcoreError
from zcore._runtime.messages import UNRECORDABLE, Warnings
from zcore._runtime.model.survey import Candidate
from zcore._runtime.tensor.backing import Backing
from zcore._runtime.tensor.formats import tensors_behind
from zcore._runtime.tensor.paged import PagedTensor
from zcore._runtime.training.initializer import is_early, obstacle_to_sharding
from zcore._torch.autograd import has_accumulator_hooks
from zcore._torch.layout import Layout
from zcore._torch.modules import inside_ddp
from zcore._torch.tensors import storage_id


def new_parameters(model: torch.nn.Module, backing: Backing) -> dict[str, torch.nn.Parameter]:
    """Those that the engine with this backing has yet to prepare."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and next(module.parameters(), None) is not None:
            raise ZcoreError(
                f"{name or 'The model'} is a TorchScript module, which cannot be hooked. Do not script it."
            )
    parameters = {}
    for name, parameter in model.named_parameters():
        if _is_prepared(name, parameter, backing):
            continue
        if reason := obstacle_to_sharding(parameter):
            raise ZcoreError(f"The parameter {name} {reason}.")
        if has_accumulator_hooks(parameter):
            raise ZcoreError(f"{name} has a hook on its AccumulateGrad node, which prepare replaces. Add it later.")
        parameters[name] = parameter
    _refuse_overlap(dict(model.named_parameters()), dict(model.named_buffers()))
    return parameters


def _is_prepared(name: str, parameter: torch.Tensor, backing: Backing) -> bool:
    for tensor in tensors_behind(parameter).values():
        if isinstance(tensor, PagedTensor):
            if tensor._zcore_backing is not backing and not is_early(tensor):
                raise ZcoreError(f"{name} belongs to another engine. Build a new model and load its state_dict().")
            if tensor._zcore_weight is not None:
                tensor._zcore_weight.data.shard.open()  # it may have been released
                return True
    return False


def check_meshes(members: Sequence[Candidate], size: int, axes: Mapping[str, Sequence[Sequence[int]]]) -> None:
    """`axes` has the groups of ranks along each axis that shares a batch."""
    for mesh, member in {member.mesh: member for member in members}.items():
        if sorted(itertools.chain(*mesh.rows)) != list(range(size)) or len(set(map(len, mesh.rows))) > 1:
            problem = f"must have rows of one length, and name each of the {size} ranks once"
        elif mesh.parts < 1 or len(mesh.rows[0]) % mesh.parts:
            problem = f"has rows that do not divide into {mesh.parts} parts"
        elif mesh.axis is not None and mesh.parts > 1 and not _lies_along(mesh, axes.get(mesh.axis)):
            problem = f'does not have its parts along an axis "{mesh.axis}" that shares a batch'
        else:
            continue
        raise ZcoreError(f"The topology gave {member.name} the mesh {mesh.rows}, which {problem}.")
    for member in members:
        if member.has_format and member.mesh.parts > 1:
            raise ZcoreError(f"The topology cuts {member.name} into parts, but it is quantized. Leave it unquantized.")
        if not Layout.of(member.parameter).divides_into(member.mesh.parts, member.mesh.dim):
            raise ZcoreError(
                f"The topology cuts {member.name}, which is {member}, into {member.mesh.parts} parts. It must have a "
                f"dimension {member.mesh.dim}, with a length that they divide."
            )


def _lies_along(mesh: Mesh, groups: Sequence[Sequence[int]] | None) -> bool:
    if groups is None or len(groups[0]) != mesh.parts:
        return False
    part_of = {rank: place * mesh.parts // len(row) for row in mesh.rows for place, rank in enumerate(row)}
    return all(part_of[rank] == part for group in groups for part, rank in enumerate(group))


def _refuse_overlap(parameters: Mapping[str, torch.Tensor], buffers: Mapping[str, torch.Tensor]) -> None:
    spans = []
    for name, tensor in {**parameters, **buffers}.items():
        if torch.nn.parameter.is_lazy(tensor):
            raise ZcoreError(f"The buffer {name} has no values yet. Fill it before prepare.")
        if tensor.layout == torch.strided and tensor.numel():
            last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
            start = tensor.storage_offset() * tensor.itemsize
            spans.append((storage_id(tensor), start, start + (last + 1) * tensor.itemsize, name))
    for (storage, _, end, name), (other_storage, start, _, other) in itertools.pairwise(sorted(spans)):
        if storage == other_storage and start < end and (name in parameters or other in parameters):
            raise ZcoreError(
                f"{name} and {other} share memory, which sharding would undo. "
                "Tie them by using one Parameter in both places, or clone one of them."
            )


def refuse_recording() -> None:
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        tool = "torch.jit.trace" if torch.jit.is_tracing() else "torch.export"
        raise ZcoreError(f"{tool} {UNRECORDABLE}")


def check_tools(warnings: Warnings) -> None:
    """At the start of a forward pass: refuse, or warn of, the tools that a sharded model does not suit."""
    refuse_recording()
    if inside_ddp():
        warnings.once(
            "DDP",
            "A prepared model is wrapped in DistributedDataParallel, which keeps every gradient whole and reduces "
            "it a second time, so the saving of memory and most of the speed are lost. The engine averages "
            "gradients itself: remove the wrapper. If a Trainer has added it, use zcore_transformers.Trainer.",
        )
