"""An optimizer that works tensor by tensor gets each one whole, on the one rank that owns it and keeps its state."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore._kernel.checkpoints import StoredTensor
from zcore._kernel.observer import Events
from zcore._runtime.control.observers import updating
from zcore._runtime.exchange.edits import Edit
from zcore._runtime.optimizer.joint import Apply, DividedUpdater, JointUpdate
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.owners import Owners
from zcore._runtime.optimizer.stand_ins import PartialSteps, stand_in
from zcore._runtime.storage.meshes import LocalMesh
from zcore._runtime.storage.sources import Parked
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.tiers import Tiers, describe
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import paged_beside, real, weight_of
from zcore._torch.layout import Layout


class PerTensorUpdater(DividedUpdater):
    """State that belongs in an added tier, or may be evicted or wrapped, is *parked* there between its uses."""

    def __init__(
        self, members: Members, joint: JointUpdate, owners: Owners, tiers: Tiers, events: Events, always_parks: bool
    ) -> None:
        super().__init__(members, joint)
        self._owners, self._tiers, self._events, self._always_parks = owners, tiers, events, always_parks

    def divide(self, members: Sequence[Member]) -> None:
        """Keep only the state that this rank owns."""
        state = self._optimizer.state
        self._owners.assign(member.weight for member in members)
        for member in members:
            if self._owners.is_mine(member.weight):
                own = state.get(member.parameter)
                self._owners.offer(member.weight, own)
                if own and not any(map(_parked, own.values())):
                    self._park(member.weight, own, {})
            else:
                state.pop(member.parameter, None)

    def state_elsewhere(self, weight: Weight) -> dict[str, Any] | None:
        return self._owners.fetch(weight)

    def forget(self, weight: Weight) -> None:
        super().forget(weight)
        self._owners.forget(weight)

    def owners(self) -> list[int | None]:
        weights = map(weight_of, self._members.parameters())
        return [None if weight is None else self._owners.first_rank(weight) for weight in weights]

    def holds(self, parameter: torch.Tensor) -> bool:
        weight = weight_of(parameter)
        if weight is not None and weight not in self._owners.of:
            self._owners.assign(member.weight for member in self._members.all())
        return weight is None or self._owners.is_mine(weight)

    def _plan(self, partial: PartialSteps, stepping: Sequence[Member]) -> Apply:
        self.divide(self._members.all())
        return functools.partial(self._update, partial, stepping)

    def _update(self, partial: PartialSteps, stepping: Sequence[Member], edit: Edit) -> None:
        """In rounds of one tensor for each rank, so that all work at once and little is whole."""
        queues: dict[tuple[LocalMesh, int], list[Member]] = {}
        for member in sorted(stepping, key=lambda member: -member.weight.data.numel):
            queues.setdefault((member.weight.unit.mesh, self._owners.of[member.weight]), []).append(member)
        for turn in itertools.zip_longest(*queues.values()):
            members = [member for member in turn if member is not None]
            with updating(self._events, (member.weight.unit.name for member in members)):
                self._round(partial, members, edit)
        if not any(self._owners.is_mine(member.weight) for member in stepping):
            partial.run([])  # its counters advance on every rank

    def _round(self, partial: PartialSteps, members: Sequence[Member], edit: Edit) -> None:
        mine, parked = {}, dict[Member, dict[str, Any]]()
        for member in members:
            weight, owner = member.weight, self._owners.of[member.weight]
            assert weight.grad is not None
            values, gradient = _collect(weight.data.exact, owner), _collect(weight.grad, owner)
            shards = len(weight.unit.mesh.row) - 1 if values is not None else 1  # each of weight, gradient and result
            self._events.moved("owners", 3 * shards * weight.grad.shard.nbytes, weight.name)
            if values is not None and gradient is not None:
                device = self._tiers[weight.unit.placement.optimizer].device
                values, gradient = (weight.data.layout.view(flat.to(device)) for flat in (values, gradient))
                mine[member] = stand_in(member, values, gradient, self._unpark(member, parked.setdefault(member, {})))
        for device in dict.fromkeys(each.tensor.device for each in mine.values()):
            partial.run(each for each in mine.values() if each.tensor.device == device)
        for member in members:
            weight, done = member.weight, mine.get(member)
            if done is not None and done.state:
                self._park(weight, done.state, parked[member])
                self._optimizer.state[member.parameter] = done.state
                self._owners.offer(weight, done.state)
            updated = None if done is None else done.tensor.detach()
            edit.write(weight.data, _spread(weight.data, self._owners.of[weight], updated))

    def _unpark(self, member: Member, parked: dict[str, Any]) -> dict[str, Any]:
        state = self._optimizer.state.get(member.parameter, {})
        parked.update({key: value for key, value in state.items() if _parked(value)})
        state.update({key: real(value) for key, value in parked.items()})
        return state

    def _park(self, weight: Weight, state: dict[str, Any], before: dict[str, Any]) -> None:
        """Give state to its tier. `before` has the tensors that were parked until this step, whose room is reused."""
        if weight.unit.tiers["optimizer"] not in self._tiers.added and not self._always_parks:
            return
        for key, value in state.items():
            if type(value) is torch.Tensor and value.dim() and value.layout == torch.strided:
                layout, source = Layout.of(value), _parked(before.get(key))
                flat = layout.flatten(value.detach())
                if source and (source.layout, source.dtype, source.device) == (layout, value.dtype, value.device):
                    source.slot.write(flat)
                    source.hide()
                    state[key] = before[key]
                else:
                    info = describe("states", weight.name, flat, key, type(self._optimizer))
                    slot = self._tiers.put(weight.unit, info, flat)
                    state[key] = paged_beside(weight, Parked(value, slot))

    def _reads_later(self, weight: Weight, stored: StoredTensor) -> bool:
        stored.check()
        return bool(stored.shape)

    def _read(self, weight: Weight, key: str, stored: StoredTensor) -> torch.Tensor:
        return stored.whole()


def _parked(value: object) -> Parked | None:
    return source if isinstance(source := getattr(value, "_zcore_source", None), Parked) else None


# The next two are all-to-alls with one sender or receiver, which more backends have than gather and scatter.


def _collect(store: Store, owner: int) -> torch.Tensor | None:
    """A store's whole values, on its owner."""
    mesh, shard = store.mesh, store.shard.values().to(store.device)
    everyone, one = _split_sizes(mesh, owner, shard.nbytes)
    rows = shard.new_empty(sum(everyone) // shard.itemsize)
    if len(shard):
        dist.all_to_all_single(rows.view(torch.uint8), shard.view(torch.uint8), everyone, one, mesh.group)
    unpadded = rows.view(mesh.parts, len(rows) // mesh.parts)[:, : store.numel // mesh.parts].flatten()
    return unpadded if owner == mesh.index else None


def _spread(store: Store, owner: int, values: torch.Tensor | None) -> torch.Tensor:
    """This rank's shard of the values that the owner has."""
    mesh, shard = store.mesh, torch.empty(store.shard_numel, dtype=store.exact.dtype, device=store.device)
    everyone, one = _split_sizes(mesh, owner, shard.nbytes)
    if len(shard):
        rows = shard.new_zeros(sum(everyone) // shard.itemsize)
        if values is not None:
            flat = store.layout.flatten(values).view(mesh.parts, -1)
            rows.view(len(flat), -1)[:, : flat.shape[1]] = flat
        dist.all_to_all_single(shard.view(torch.uint8), rows.view(torch.uint8), one, everyone, mesh.group)
    return shard


def _split_sizes(mesh: LocalMesh, owner: int, size: int) -> tuple[list[int], list[int]]:
    """What this rank exchanges with each other: as the owner, if it is, and as a holder of one shard."""
    places = range(len(mesh.row))
    return [size * (mesh.index == owner) for _ in places], [size * (place == owner) for place in places]
