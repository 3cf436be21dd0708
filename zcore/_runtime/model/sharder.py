"""Turns a group of parameters into a unit: each is cut into shards, and becomes a paged tensor in place."""

from collections.abc import Mapping, Sequence
from typing import cast

import attrs
import torch

from zcore._kernel.axes import Mesh
from zcore._kernel.placement import Stage, UnitInfo, UnitPlacement
from zcore._kernel.sharded import ShardedParam
from zcore._kernel.sharding import ShardingStrategy
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.model.survey import Candidate
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.meshes import LocalMesh, Meshes
from zcore._runtime.storage.slots import MemorySlot
from zcore._runtime.storage.stores import Contents
from zcore._runtime.storage.tiers import Tiers
from zcore._runtime.storage.units import Inventory, Unit, Weight
from zcore._runtime.storage.wrapping import NO_STATE, ExpectedState
from zcore._runtime.tensor.backing import Backing
from zcore._runtime.tensor.paged import PagedTensor, page, plain, take_local_gradient, whole_store
from zcore._runtime.training.gradients import Gradients, on_gradient
from zcore._torch.autograd import hook_first_after_accumulation
from zcore._torch.layout import Layout


@attrs.define(eq=False)
class Sharder:
    """Rank 0's values win. Every method is collective."""

    _inventory: Inventory
    _meshes: Meshes
    _tiers: Tiers
    _stores: StoreFactory
    _editor: ShardEditor
    _gradients: Gradients
    _sharding: ShardingStrategy
    _stage: Stage
    backing: Backing

    def connect(self, mesh: Mesh) -> None:
        """Make its process groups."""
        self._meshes.of(mesh)

    def add_unit(
        self,
        group: Sequence[Candidate],
        info: UnitInfo,
        placement: UnitPlacement,
        states: Mapping[torch.Tensor, ExpectedState],
        may_share: bool,
    ) -> None:
        """With `may_share`, the sharding strategy provides the memory of shards that are on the device."""
        unit = Unit(len(self._inventory.units), info, self._meshes.of(group[0].holders), placement, self._stage)
        self._inventory.add_unit(unit)
        is_shared = may_share and self._tiers[placement.weights] is self._tiers["device"]
        memory = self._allocate(unit, group) if is_shared else {}
        for member in group:
            self._add_weight(unit, member, memory.pop(member, None)).states = states.get(member.parameter, NO_STATE)
        self._editor.refresh(unit.stores)

    def move_buffers(self, model: torch.nn.Module, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """To the device. Returns those that have come from the meta device, and so have no values."""
        new_of = {}
        for buffer in buffers:
            if buffer.is_meta:
                new_of[buffer] = torch.zeros_like(buffer, device=self._tiers.device)
                continue
            new_of[buffer] = (plain(buffer) if isinstance(buffer, PagedTensor) else buffer).to(self._tiers.device)
            if buffer.layout == torch.strided:
                layout = Layout.of(buffer)
                mine = layout.flatten(new_of[buffer].detach())
                first = self._meshes.from_rank_zero(mine)
                if not torch.equal(mine, first):  # an expanded buffer cannot be written, and rarely differs
                    new_of[buffer] = layout.view(first)
        for module in model.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                if new_of.get(buffer, buffer) is not buffer:
                    setattr(module, name, new_of[buffer])
        return [new for old, new in new_of.items() if old.is_meta]

    def _allocate(self, unit: Unit, group: Sequence[Candidate]) -> dict[Candidate, torch.Tensor]:
        memory: dict[Candidate, torch.Tensor] = {}
        for dtype in dict.fromkeys(member.dtype for member in group):
            members = [member for member in group if member.dtype == dtype]
            sizes = [member.shard_size for member in members]
            shards = self._sharding.allocate(sizes, dtype, self._tiers.device, unit.mesh.part.group)
            memory.update(zip(members, shards, strict=True))
        return memory

    def _add_weight(self, unit: Unit, member: Candidate, memory: torch.Tensor | None) -> Weight:
        """With no memory given, a shard that nothing else holds is kept, since a large one may not fit twice."""
        parameter = member.parameter
        gradient = take_local_gradient(parameter)
        layout = Layout.of(parameter).with_outermost(member.cut_dim)
        shard = self._rank_zeros_shard(parameter, layout, unit.mesh)
        device = self._tiers[unit.placement.weights].device
        is_held = (early := whole_store(parameter)) is not None and isinstance(early.exact.shard.slot, MemorySlot)
        values = shard.to(device, member.dtype, copy=is_held) if memory is None else memory.copy_(shard)
        store = self._stores.weight(unit, member.name, layout, values, member.cut_dim)
        weight = self._inventory.add_weight(parameter, store, member.exact_dtype)
        weight.shows_master = member.shows_master
        weight.axis = member.mesh.axis if weight.has_parts else None
        if member.has_master:
            self._stores.ensure_master(weight, shard)
        store.mark(Contents.UNFILLED if parameter.is_meta else Contents.VALUES)
        if not isinstance(parameter, PagedTensor):
            ShardedParam(cast(torch.nn.Parameter, parameter)).release()  # frees the whole tensor's memory
        page(parameter, store.exact if member.shows_master else store, self.backing)
        vars(parameter)["_zcore_weight"] = weight
        if (parameter.is_floating_point() or parameter.is_complex()) and not member.has_format:
            hook_first_after_accumulation(parameter, on_gradient)
        if gradient is not None:
            self._gradients.adopt(weight, gradient)
        return weight

    def _rank_zeros_shard(self, parameter: torch.Tensor, layout: Layout, mesh: LocalMesh) -> torch.Tensor:
        if parameter.is_meta:
            return torch.zeros(mesh.shard_size(parameter.numel()), dtype=parameter.dtype, device="cpu")
        store = whole_store(parameter)  # if it was made under engine.init()
        if store is not None and store.mesh is mesh:
            return store.exact.shard.values()
        if store is not None and isinstance(parameter, PagedTensor):  # another engine's init() may have made it
            whole = store.layout.view(parameter._zcore_backing.exact_copy(store.exact))
            return self._meshes.cut(layout.flatten(whole), mesh)
        flat = self._meshes.from_rank_zero(layout.flatten(plain(parameter)), self._tiers.device)
        return self._meshes.cut(flat, mesh)
