"""An element-wise optimizer steps on this rank's shards, and its state is sharded like the weights."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from zcore._kernel.checkpoints import StoredTensor
from zcore._kernel.errors import ZcoreError
from zcore._kernel.limits import LIMITS
from zcore._kernel.offload import OffloadStrategy, ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._runtime.control.observers import Observers
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.background import Background, Deferred
from zcore._runtime.exchange.edits import Edit
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.optimizer.forecast import Forecast, version_of
from zcore._runtime.optimizer.joint import Apply, DividedUpdater, JointUpdate
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.shard_step import ShardStep
from zcore._runtime.optimizer.snapshots import snapshot
from zcore._runtime.optimizer.stand_ins import PartialSteps
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.local_shards import local_shard, read_shard
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.slots import ShardSlot
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.tiers import StateTier, Tiers
from zcore._runtime.storage.units import Inventory, Unit, Weight
from zcore._runtime.tensor.paged import paged_beside, plain, whole_store

_COUNTERS = ("step", "mu_product", "eta", "mu")  # tells them from the state of a scalar parameter


class ElementwiseUpdater(DividedUpdater):
    """It describes each parameter's shards to the offload strategy, which updates them."""

    def __init__(
        self,
        members: Members,
        joint: JointUpdate,
        offload: OffloadStrategy,
        inventory: Inventory,
        tiers: Tiers,
        stores: StoreFactory,
        meshes: Meshes,
        residency: Residency,
        history: History,
        background: Background,
        anticipation: Anticipation,
        observers: Observers,
    ) -> None:
        super().__init__(members, joint)
        self._offload, self._inventory, self._tiers = offload, inventory, tiers
        self._stores, self._meshes, self._residency, self._observers = stores, meshes, residency, observers
        self._history, self._background = history, background
        self._forecast: Forecast | None = None
        if offload.anticipates:
            self._forecast = Forecast(self._optimizer, offload, anticipation, background, self._describe_early)

    def divide(self, members: Sequence[Member]) -> None:
        for member in members:
            self._shard_state(member.weight, self._optimizer.state.get(member.parameter, {}))

    def own_copy(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Only of scalars. The rest is about to be cut into shards, which copies it."""
        return snapshot(state_dict, self._optimizer, lambda tensor: tensor if tensor.dim() else tensor.clone())

    def state_facts(self) -> dict[str, str]:
        state = self._optimizer.state
        return {f"the state of {m.weight.name}": str(list(state.get(m.parameter, ()))) for m in self._members.all()}

    def check_loaded(self) -> None:
        for member in self._members.all():
            for key, value in self._optimizer.state.get(member.parameter, {}).items():
                if isinstance(value, torch.Tensor) and value.dim() and value.shape != member.parameter.shape:
                    raise ZcoreError(
                        f'The saved "{key}" of {member.weight.name} has shape {list(value.shape)}, but the parameter '
                        f"has {list(member.parameter.shape)}. Load the state of the same model."
                    )

    def _plan(self, partial: PartialSteps, stepping: Sequence[Member]) -> Apply:
        shards = {self._describe(member): member for member in stepping}
        return functools.partial(self._update_in_turns, partial, shards)

    def _update_in_turns(self, partial: PartialSteps, shards: Mapping[ShardUpdate, Member], edit: Edit) -> None:
        """An offload may work on many shards at once, so those that share a slot, as by `.data =`, take turns."""
        if self._forecast is not None:
            self._forecast.note_step(shards.values())
        while shards:
            now, later = _without_shared_slots(shards)
            self._update(partial, now, edit)
            if later:
                self._background.finish()
            shards = {self._describe(member): member for member in later}

    def _update(self, partial: PartialSteps, shards: Mapping[ShardUpdate, Member], edit: Edit) -> None:
        batch = LIMITS.update_batch(unit.info for unit in self._inventory.units)
        step = ShardStep(partial, shards, batch, self._observers, self._tiers.device)
        self._offload.update(step)
        step.finish()
        for member in shards.values() if self._tiers.device.type != "cpu" else ():
            self._count_copies(member.weight)
        for shard, member in shards.items():
            self._show_state(member, shard.state)
            edit.written(member.weight.data)
        for shard in shards if self._forecast is not None else ():
            for slot in _changed_slots(shard):  # the offload may have gone past it, to the tier's own
                slot.note_write()
        if step.deferred:
            self._start(step.deferred, {shard: member.weight.unit for shard, member in shards.items()})

    def _start(self, deferred: Sequence[Deferred], units: Mapping[ShardUpdate, Unit]) -> None:
        order = self._history.order_of_use()
        for shard in (shard for each in deferred for shard in each.shards):
            units[shard].is_updated_late = True
        self._background.start(
            [Deferred(sorted(shards, key=lambda shard: order[units[shard]]), work) for shards, work in deferred]
        )

    def _count_copies(self, weight: Weight) -> None:
        """What must cross between host and device, for an update where the state is."""
        assert weight.grad is not None
        there, data, tiers = self._tiers[weight.unit.placement.optimizer].device, weight.data, self._tiers
        for shard in (weight.grad.shard, data.exact.shard):
            self._observers.copied(tiers[shard.tier].device, there, shard.nbytes, weight.name)
        for store in data.family:  # torch converts on the host, so the device sends the exact dtype
            size = (store if there.type == "cpu" else data.exact).shard.nbytes
            self._observers.copied(there, tiers[store.shard.tier].device, size, weight.name)

    def _describe(self, member: Member) -> ShardUpdate:
        weight = member.weight
        assert weight.grad is not None
        if weight.grad.may_be_shared:  # one update may apply the factor in place, and the other would apply it again
            weight.grad.shard.apply_factor()
        state = self._optimizer.state.get(member.parameter, {})
        stores = self._shard_state(weight, state)
        return self._shard_update(member, weight.grad, state | {key: store.shard for key, store in stores.items()})

    def _describe_early(self, member: Member) -> ShardUpdate | None:
        """None if the script has replaced some of the state, which only the step can cut into shards."""
        weight, state = member.weight, dict(self._optimizer.state.get(member.parameter, {}))
        for key, value in state.items():
            if (store := _store_of_state(weight, value)) is not None:
                state[key] = store.shard
            elif isinstance(value, torch.Tensor) and value.dim():
                return None
        gradient = weight.grad or weight.pending
        return None if gradient is None else self._shard_update(member, gradient, state)

    def _shard_update(self, member: Member, gradient: Store, state: dict[str, Any]) -> ShardUpdate:
        weight, data = member.weight, member.weight.data
        shard = ShardUpdate(
            name=f"{weight.name} ({weight.index})",
            options=member.options,
            numel=data.shard_numel,
            weight=data.exact.shard,
            working=None if data.master is None else data.shard,
            grad=gradient.shard,
            grad_scale=gradient.shard.factor,
            state=state,
            tier=StateTier(self._tiers, weight.unit, weight.name, type(self._optimizer)),
            parameter=weight.name,
            unit=weight.unit.name,
            dtype=data.exact.dtype,
        )
        if self._forecast is not None:
            shard.version = version_of(shard)
        return shard

    def _show_state(self, member: Member, updated: Mapping[str, Any]) -> None:
        """Put what the offload has left into the optimizer's state, with a paged tensor for each slot."""
        state = self._optimizer.state[member.parameter]
        for key in state.keys() - updated.keys():
            del state[key]
        for key, value in updated.items():
            store = getattr(state.get(key), "_zcore_source", None)
            if isinstance(store, Store) and store.shard is value:
                self._residency.forget(store)
            elif isinstance(value, Slot):
                state[key] = paged_beside(member.weight, self._stores.state_in(member.weight, key, value))
            else:
                state[key] = value
        if not state:
            del self._optimizer.state[member.parameter]

    def _shard_state(self, weight: Weight, state: dict[str, Any]) -> dict[str, Store]:
        """Shard whatever is still whole in a parameter's state, and return the stores of all of it. Collective."""
        data, stores = weight.data, {}
        for key, value in state.items():
            if (store := _store_of_state(weight, value)) is not None:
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
                flat = self._meshes.from_rank_zero(data.layout.flatten(plain(value).to_dense()), data.device)
                stores[key] = self._stores.state(weight, key, self._meshes.cut(flat, data.mesh), type(self._optimizer))
                state[key] = paged_beside(weight, stores[key])
        return stores

    def _reads_later(self, weight: Weight, stored: StoredTensor) -> bool:
        has_an_element_for_each = stored.shape == weight.data.layout.shape and bool(stored.shape or stored.was_sharded)
        if has_an_element_for_each:
            stored.check(local_shard(weight.data))
        return has_an_element_for_each

    def _read(self, weight: Weight, key: str, stored: StoredTensor) -> torch.Tensor:
        shard = read_shard(stored, weight.data)
        return paged_beside(weight, self._stores.state(weight, key, shard, type(self._optimizer)))


def _changed_slots(shard: ShardUpdate) -> list[ShardSlot]:
    """Those that its update changes. The working weights go with `weight`."""
    return [slot for slot in (shard.weight, *shard.state.values()) if type(slot) is ShardSlot]


def _without_shared_slots(shards: Mapping[ShardUpdate, Member]) -> tuple[dict[ShardUpdate, Member], list[Member]]:
    """The shards that write to no slot of an earlier one, and the parameters of the others."""
    first, others, taken = dict[ShardUpdate, Member](), list[Member](), set[Slot]()
    for shard, member in shards.items():
        slots = _changed_slots(shard)
        if taken.isdisjoint(slots):
            first[shard] = member
        else:
            others.append(member)
        taken.update(slots)
    return first, others


def _store_of_state(weight: Weight, value: object) -> Store | None:
    """That of a value in the optimizer's state, if it is cut just as the weight is, and is no gradient's."""
    store, data = whole_store(value), weight.data
    return store if type(store) is Store and (store.layout, store.mesh) == (data.layout, data.mesh) else None
