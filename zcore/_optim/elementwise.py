"""An element-wise optimizer steps on this rank's shards, and its state is sharded like the weights."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from zcore._errors import ZcoreError
from zcore._optim.stand_ins import Member, PartialSteps, stand_in
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Unit, Weight
from zcore._runtime.weights import state_store
from zcore._strategies.offload import ShardUpdate
from zcore._strategies.tiers import MemorySlot, Slot
from zcore._tensors.paged import paged, plain, whole_store
from zcore._tensors.store import Cell, Store
from zcore._tiers.mover import StateTier

_BATCH = 1 << 25  # the most elements in one call
_COUNTERS = ("step", "mu_product", "eta", "mu")  # tells them from the state of a scalar parameter


def shard_state(runtime: Runtime, weight: Weight, state: dict[str, Any]) -> dict[str, Store]:
    """Shard whatever is still whole in a parameter's state, and return the stores of all of it. Collective."""
    data, stores = weight.data, {}
    for key, value in state.items():
        store = whole_store(value)
        if store is not None and (store.layout, store.holders, store.unit) == (data.layout, data.holders, None):
            stores[key] = store
        elif not isinstance(value, torch.Tensor) or value.shape != data.layout.shape:
            continue
        elif value.dim() or key not in _COUNTERS:
            if value.dtype == data.dtype != weight.exact_dtype and plain(value).unique().numel() > 1:
                warnings.warn(
                    f"Optimizer state was rounded to {value.dtype}. Pass the optimizer to engine.prepare before "
                    "its load_state_dict, to keep the state in fp32.",
                    stacklevel=2,
                )
            flat = data.layout.flatten(plain(value).to_dense()).to(runtime.device)
            shard = runtime.shard_of(runtime.from_rank_zero(flat), data.holders)
            shard = shard.to(weight.exact_dtype) if shard.is_floating_point() else shard
            stores[key] = state_store(weight, f"{key} of {weight.name}", shard)
            state[key] = paged(stores[key])
    return stores


class ShardStep:
    """The `Step` that an offload strategy is given."""

    def __init__(self, runtime: Runtime, steps: PartialSteps, members: Sequence[Member]) -> None:
        self._runtime, self._steps, self.optimizer = runtime, steps, steps.optimizer
        self._tiers = {unit: self._tier_of(unit) for unit in {member.weight.unit for member in members}}
        self._members = {self._describe(member): member for member in members}
        self.shards = list(self._members)
        self._named = {shard.name: member for shard, member in self._members.items()}
        # No more than backward has just had room for, which bounds the temporaries and the copies between tiers.
        self._batch = min(max(unit.info.gradients for unit in runtime.units) // 4, _BATCH)

    def run(self, shards: Sequence[ShardUpdate]) -> None:
        for batch in _batches(shards, self._batch):
            stand_ins = [self._stand_in(shard) for shard in batch]
            self._steps.run(stand_ins)
            for shard, done in zip(batch, stand_ins, strict=True):
                for slot in (shard.weight, shard.working):
                    if slot is not None:
                        slot.write(done.tensor.detach())
                shard.state = {key: self._keep(shard, key, value) for key, value in done.state.items()}

    def finish(self) -> None:
        """Show the state to the user as whole tensors, and to the other ranks."""
        runtime = self._runtime
        for shard, member in self._members.items():
            data, state = member.weight.data, self.optimizer.state[member.parameter]
            for key in state.keys() - shard.state.keys():
                del state[key]
            for key, value in shard.state.items():
                store = getattr(state.get(key), "_zcore_source", None)
                if type(store) is Store and store.cell is value:
                    runtime.pager.forget(store)
                elif not isinstance(value, Slot):
                    state[key] = value
                else:
                    cell = value if isinstance(value, Cell) else Cell(value)
                    name, dtype = f"{key} of {member.weight.name}", cell.dtype or cell.read().dtype
                    store = Store(runtime, name, data.layout, dtype, data.device, data.holders, cell)
                    state[key] = paged(runtime.shelf.add(store))
            if not state:
                del self.optimizer.state[member.parameter]

    def _describe(self, member: Member) -> ShardUpdate:
        weight, data = member.weight, member.weight.data
        assert weight.grad is not None
        state = self.optimizer.state.get(member.parameter, {})
        stores = shard_state(self._runtime, weight, state)
        return ShardUpdate(
            name=f"{weight.name} ({weight.index})",
            options=member.options,
            numel=data.shard_numel,
            weight=data.exact.cell,
            working=None if data.master is None else data.cell,
            grad=weight.grad.cell,
            grad_scale=weight.grad.cell.factor,
            state=state | {key: store.cell for key, store in stores.items()},
            tier=self._tiers[weight.unit],
        )

    def _tier_of(self, unit: Unit) -> StateTier:
        tier = self._runtime.tiers[unit.placement.optimizer]
        return StateTier(self._runtime.mover, unit, tier.device, tier.capacity)

    def _stand_in(self, shard: ShardUpdate) -> Any:
        member, device = self._named[shard.name], shard.tier.device
        if isinstance(shard.grad, Cell) and isinstance(shard.grad.slot, MemorySlot):  # in place, with no copy
            shard.grad.apply_factor()
            shard.grad_scale = 1.0
        gradient = Cell(MemorySlot(shard.grad.read().to(device)), shard.grad_scale).values()
        state = {key: value.read() if isinstance(value, Slot) else value for key, value in shard.state.items()}
        return stand_in(member, shard.weight.read().to(device), gradient, state)

    def _keep(self, shard: ShardUpdate, key: str, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.shape == (shard.numel,):
            slot = shard.state.get(key)
            if not isinstance(slot, Slot):
                return shard.tier.put(value.detach())
            slot.write(value)
            return slot
        contents = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(each, torch.Tensor) and each.dim() for each in contents):
            raise ZcoreError(
                f'{type(self.optimizer).__name__} is declared "elementwise", but its state "{key}" is neither a '
                'scalar nor one tensor of the parameter\'s shape. Declare it "per_tensor".'
            )
        return value


def _batches(shards: Sequence[ShardUpdate], most: int) -> Iterator[list[ShardUpdate]]:
    """Each is on one device, because some options suit only the host or only an accelerator."""
    batch: list[ShardUpdate] = []
    size = 0
    for shard in shards:
        if batch and (size + shard.numel > most or shard.tier.device != batch[0].tier.device):
            yield batch
            batch, size = [], 0
        batch.append(shard)
        size += shard.numel
    if batch:
        yield batch
