"""Makes the stores of a weight: its working values and its master."""

from typing import TYPE_CHECKING

import torch

from zcore._runtime.units import Unit, Weight
from zcore._tensors.layout import Layout
from zcore._tensors.store import Cell, Store

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime


def working_store(runtime: "Runtime", unit: Unit, name: str, layout: Layout, shard: torch.Tensor) -> Store:
    cell = Cell(runtime.tiers[unit.placement.weights].put(shard))
    store = Store(runtime, name, layout, shard.dtype, runtime.device, unit.holders, cell)
    store.unit = unit
    return runtime.shelf.add(store)


def state_store(weight: Weight, name: str, shard: torch.Tensor) -> Store:
    """A store with a weight's layout, in the tier of its optimizer state."""
    data, runtime = weight.data, weight.data.runtime
    cell = Cell(runtime.tiers[weight.unit.placement.optimizer].put(shard))
    return runtime.shelf.add(Store(runtime, name, data.layout, shard.dtype, data.device, data.holders, cell))


def ensure_master(weight: Weight, shard: torch.Tensor | None = None) -> None:
    """Give a low-precision weight its fp32 master. A frozen one gets it only when it is first trained."""
    data = weight.data
    if data.master is None and data.dtype != weight.exact_dtype:
        values = data.payload if shard is None else shard
        data.set_master(state_store(weight, weight.name, values.to(weight.exact_dtype)))
