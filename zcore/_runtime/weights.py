"""Makes the stores of a weight: its working values and its master."""

from typing import TYPE_CHECKING

import torch

from zcore._runtime.units import Unit, Weight
from zcore._tensors.layout import Layout
from zcore._tensors.store import Store

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime


def working_store(runtime: "Runtime", unit: Unit, name: str, layout: Layout, shard: torch.Tensor) -> Store:
    cell = runtime.mover.put(unit, "weights", shard)
    store = Store(runtime, name, layout, shard.dtype, runtime.device, unit.holders, cell)
    runtime.shelf.add(store).join(unit)
    return store


def state_store(weight: Weight, name: str, shard: torch.Tensor) -> Store:
    """A store with a weight's layout, in the tier of its optimizer state."""
    data, runtime = weight.data, weight.data.runtime
    cell = runtime.mover.put(weight.unit, "optimizer", shard)
    return runtime.shelf.add(Store(runtime, name, data.layout, shard.dtype, data.device, data.holders, cell))


def ensure_master(weight: Weight, shard: torch.Tensor | None = None) -> None:
    """Give a low-precision weight its fp32 master. A frozen one gets it only when it is first trained."""
    data = weight.data
    if data.master is None and data.dtype != weight.exact_dtype:
        values = data.payload if shard is None else shard
        data.set_master(state_store(weight, weight.name, values.to(weight.exact_dtype)))


def remember_unedited(store: Store) -> None:
    """Keep a master as it is before a first edit, since SAM or an EMA will put back a low-precision copy of it."""
    master = store.master or (store if store.working() else None)
    if master is not None and master.unedited is None and (unit := (master.working() or store).unit) is not None:
        master.unedited = store.runtime.mover.put(unit, "optimizer", master.payload.clone())


def with_low_bits(store: Store, shard: torch.Tensor) -> torch.Tensor:
    """Where low-precision values are what a weight's master rounds to, or did before it was edited, keep that."""
    master = store.master
    if master is None:
        return shard
    result = shard.to(master.dtype)
    for slot in (master.cell, master.unedited):
        if slot is not None:
            known = slot.read().to(shard.device)
            result = torch.where(shard == known.to(store.dtype), known, result)
    return result
