"""`engine.prepare`, for a model: survey it, agree on it, place its units, shard them, and hook its modules."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import attrs
import torch

from zcore._kernel.axes import Mesh
from zcore._kernel.errors import ZcoreError
from zcore._kernel.topology import TopologyStrategy
from zcore._kernel.transform import Transform
from zcore._runtime.control.grid import Grid
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import SAME_MODEL, is_interrupt
from zcore._runtime.model.late_precision import LatePrecision
from zcore._runtime.model.mixed_dtypes import match_input_dtypes
from zcore._runtime.model.models import PreparedModels
from zcore._runtime.model.refusals import check_meshes, new_parameters
from zcore._runtime.model.sharder import Sharder
from zcore._runtime.model.survey import Candidate, describe_unit, survey
from zcore._runtime.storage.slots import MemorySlot
from zcore._runtime.storage.wrapping import ExpectedState
from zcore._runtime.tensor.formats import adapt_formats, follow_inner_tensors
from zcore._runtime.tensor.paged import whole_store
from zcore._runtime.training.initializer import make_whole
from zcore._runtime.training.placer import Placer
from zcore._runtime.training.writer import Writer


@attrs.define(eq=False)
class Preparer:
    """Every check comes first, so a model that is refused is left as it was."""

    _sync: Sync
    _passes: Passes
    _placer: Placer
    _sharder: Sharder
    _writer: Writer
    _topology: TopologyStrategy
    _grid: Grid
    _transforms: Sequence[Transform]
    _precision: LatePrecision
    _models: PreparedModels

    def prepare(
        self, model: torch.nn.Module, optimizer: str, check: Callable[[], Mapping[torch.Tensor, ExpectedState]]
    ) -> None:
        """Collective. `check` refuses bad arguments, or gives the state to expect for each parameter."""
        sync, sharder = self._sync, self._sharder
        with sync.all_or_none("prepare"):
            states = check()
        settings = self._precision.settings
        facts = {"the optimizer": optimizer, "the precision": settings.precision}
        sync.agree("prepare", facts, "Pass the same on every rank.")
        self._passes.take_the_lead(wanted=True)
        self._writer.commit_draft()
        with sync.all_or_none("prepare"):
            groups = self._survey(model)
        members = [member for group in groups for member in group]
        buffers = {} if model in self._models else dict(model.named_buffers())
        budgets = sync.agree("prepare", _facts(groups, buffers), SAME_MODEL, value=self._placer.counts_memory or None)
        # CPU ranks on one machine may keep their shards in memory that they share. But not if any of them counts its
        # memory: a watcher may move one rank's shards alone, and a budget would be charged for the others' pages.
        may_share = not budgets
        self._make_alike([member.parameter for member in members])
        with sync.change("prepare"):
            for group in groups:
                sharder.connect(group[0].holders)  # communicators take memory, which a placement must not count as free

        infos = [describe_unit(group, states, self._placer.size_of) for group in groups]
        self._placer.expect(states)
        placements = self._placer.place(infos, incoming=sum(_host_bytes(member.parameter) for member in members))
        with sync.indivisible("prepare"), self._refusing_if_interrupted(model):
            for group, info, placement in zip(groups, infos, placements, strict=True):
                with sync.change("prepare"):
                    sharder.add_unit(group, info, placement, states, may_share=may_share)
            with sync.change("prepare"):
                unfilled = sharder.move_buffers(model, list(buffers.values()))
            self._hook(model, unfilled)
        if sync.rank == 0:
            self._models.warn_of_idle_patterns()

    @contextlib.contextmanager
    def _refusing_if_interrupted(self, model: torch.nn.Module) -> Iterator[None]:
        """A new model has no hooks yet that would say that the engine has stopped, and may have lost a weight."""
        is_new = model not in self._models
        try:
            yield
        except BaseException as error:
            if is_new and is_interrupt(error):
                model.register_forward_pre_hook(_refuse_half_prepared, prepend=True)
                model.register_state_dict_pre_hook(_refuse_half_prepared)
            raise

    def _hook(self, model: torch.nn.Module, unfilled: Sequence[torch.Tensor]) -> None:
        for parameter in model.parameters():
            follow_inner_tensors(parameter, self._passes.device)
        if self._precision.settings.low_dtype is not None:
            match_input_dtypes(model, self._transforms)
        self._models.follow(model, unfilled)
        self._topology.prepared(model)
        for transform in self._transforms:
            transform.prepared(model)
            if self._grid.shared:
                transform.shares_batches(model)

    def _make_alike(self, parameters: Sequence[torch.Tensor]) -> None:
        """After `engine.undo_init` on some ranks only, the others make those parameters whole too."""
        mine = sum(1 << index for index, each in enumerate(parameters) if whole_store(each) is None)
        whole = functools.reduce(operator.or_, (int(mask, 16) for mask in self._sync.agree("prepare", value=hex(mine))))
        for index, parameter in enumerate(parameters):
            if whole >> index & 1:
                make_whole(parameter)

    def _survey(self, model: torch.nn.Module) -> list[list[Candidate]]:
        for transform in self._transforms:
            transform.adapt(model)
        self._topology.adapt(model)
        adapt_formats(model, self._passes.device)
        parameters = new_parameters(model, self._sharder.backing)
        groups = survey(model, parameters, self._precision.settings, self._transforms, self._topology.mesh)
        axes = {name: self._grid.along([name]) for name in self._grid.shared}
        check_meshes([member for group in groups for member in group], self._sync.size, axes)
        return groups


def _refuse_half_prepared(*arguments: object) -> NoReturn:
    raise ZcoreError(
        "An interrupt has left this model half prepared, and its engine has stopped. Launch and build the model again."
    )


def _facts(groups: Sequence[Sequence[Candidate]], buffers: Mapping[str, torch.Tensor]) -> dict[str, str]:
    facts = {f"the parameter {member.name}": str(member) for group in groups for member in group}
    facts |= {f"the buffer {name}": f"{list(b.shape)} {b.dtype}{' meta' * b.is_meta}" for name, b in buffers.items()}
    facts["the order of parameters"] = " | ".join(" ".join(member.name for member in group) for group in groups)
    meshes: dict[Mesh, list[int]] = {}
    for index, group in enumerate(groups):
        for mesh in dict.fromkeys(member.mesh for member in group):
            meshes.setdefault(mesh, []).append(index)
    return facts | {"the topology's meshes": "; ".join(f"{mesh} for units {units}" for mesh, units in meshes.items())}


def _host_bytes(parameter: torch.Tensor) -> int:
    store = whole_store(parameter)
    if store is None:
        return parameter.nbytes * parameter.is_cpu
    return store.shard.values().nbytes * parameter.is_cpu if isinstance(store.shard.slot, MemorySlot) else 0
