"""Makes each kind of store, with its shard in the right tier."""

import weakref

import attrs
import torch

from zcore._kernel.tiers import Slot
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.slots import ShardSlot
from zcore._runtime.storage.stores import EarlyStore, GradientStore, Store
from zcore._runtime.storage.tiers import Tiers, describe
from zcore._runtime.storage.units import MasterStore, Unit, Weight, WeightStore
from zcore._torch.layout import Layout


@attrs.define(eq=False)
class StoreFactory:
    """Whatever gives a store its key must be called on all ranks alike, after a meeting."""

    _tiers: Tiers
    _catalog: Catalog
    _meshes: Meshes

    def weight(self, unit: Unit, name: str, layout: Layout, values: torch.Tensor, cut_dim: int | None) -> WeightStore:
        shard = self._tiers.put(unit, describe("weights", name, values), values)
        store = self._catalog.add(WeightStore(name, layout, values.dtype, self._tiers.device, unit.mesh, shard))
        store.cut_dim = cut_dim
        store.join(unit)
        return store

    def early(self, name: str, whole: torch.Tensor, on_the_host: bool = False) -> EarlyStore:
        """Shard rank 0's values over all ranks, by default on the device where they are. Collective."""
        layout, mesh = Layout.of(whole), self._meshes.of_everyone()
        flat = self._meshes.from_rank_zero(layout.flatten(whole))
        values = flat if len(mesh.row) == 1 else self._meshes.cut(flat, mesh)
        values = values.cpu() if on_the_host else values
        shard = self._tiers.put_early(name, values, is_borrowed=values is flat)
        return self._catalog.add(EarlyStore(name, layout, whole.dtype, whole.device, mesh, shard))

    def pending_gradient(self, weight: Weight, values: torch.Tensor, factor: float = 1.0) -> GradientStore:
        """It has no key yet, because ranks get their first gradients at different times. See `enrol`."""
        data, dtype = weight.data, weight.exact_dtype
        values = values if values.dtype is dtype else values.to(dtype)
        shard = self._tiers.put(weight.unit, describe("gradients", weight.name, values), values, factor)
        return GradientStore(f"{weight.name}.grad", data.layout, dtype, data.device, data.mesh, shard)

    def enrol(self, gradient: GradientStore) -> GradientStore:
        return self._catalog.add(gradient)

    def state(self, weight: Weight, key: str, values: torch.Tensor, optimizer: type) -> Store:
        """Optimizer state with one element for each of a weight's. Floating-point values take the exact dtype."""
        values = values.to(weight.exact_dtype) if values.is_floating_point() else values
        slot = self._tiers.put(weight.unit, describe("states", weight.name, values, key, optimizer), values)
        return self.state_in(weight, key, slot)

    def state_in(self, weight: Weight, key: str, slot: Slot) -> Store:
        """Likewise, for a slot that an offload has filled."""
        data, shard = weight.data, slot if isinstance(slot, ShardSlot) else ShardSlot(slot)
        dtype = (shard.info or shard.read()).dtype
        return self._catalog.add(Store(f"{key} of {weight.name}", data.layout, dtype, data.device, data.mesh, shard))

    def zeros_like(self, store: Store, unit: Unit) -> Store:
        """For a gradient, or for optimizer state."""
        assert store.shard.info is not None
        shard = self._tiers.put(unit, store.shard.info, None)
        return self._catalog.add(type(store)(store.name, store.layout, store.dtype, store.device, store.mesh, shard))

    def ensure_master(self, weight: Weight, values: torch.Tensor | None = None) -> None:
        """Give a low-precision weight its fp32 master. A frozen one gets it only when it is first trained."""
        data, dtype = weight.data, weight.exact_dtype
        if data.master is None and data.dtype != dtype:
            values = (data.shard.values() if values is None else values).to(dtype)
            shard = self._tiers.put(weight.unit, describe("masters", weight.name, values), values)
            master = self._catalog.add(MasterStore(weight.name, data.layout, dtype, data.device, data.mesh, shard))
            master.working, master.contents = weakref.ref(data), data.contents
            data.master = master

    def remember_unedited(self, store: Store) -> None:
        """Keep a master as it is before a first edit, since SAM or an EMA will put back a low-precision copy of it."""
        master = store.exact
        if isinstance(master, MasterStore) and master.unedited is None and (working := master.working()) is not None:
            values = master.shard.values().clone()
            master.unedited = self._tiers.put(working.unit, describe("masters", master.name, values), values)


def with_low_bits(store: Store, values: torch.Tensor) -> torch.Tensor:
    """Where low-precision values are what a weight's master rounds to, or did before it was edited, keep that."""
    master = store.master if isinstance(store, WeightStore) else None
    if master is None:
        return values
    result = values.to(master.dtype)
    for slot in (master.shard, master.unedited):
        if slot is not None:
            known = slot.read().to(values.device)
            result = torch.where(values == known.to(store.dtype), known, result)
    return result
