"""An optimizer that works tensor by tensor gets each one whole, on the one rank that owns it and keeps its state."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore._checkpoint.classes import Classes
from zcore._optim import parcels
from zcore._optim.stand_ins import Member, PartialSteps, stand_in
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight
from zcore._tensors.layout import Layout
from zcore._tensors.paged import paged, real
from zcore._tensors.store import Holders, Parked, Store


class Owners:
    def __init__(self, runtime: Runtime, optimizer: torch.optim.Optimizer, name: str) -> None:
        self._runtime, self._optimizer, self._name = runtime, optimizer, name
        self._owners: dict[Weight, int] = {}  # places in the row of its holders
        self._loads: collections.Counter[tuple[Holders, int]] = collections.Counter()

    def divide(self, members: Sequence[Member]) -> None:
        """Give new parameters to the least loaded ranks, and keep only the state that this rank owns."""
        state = self._optimizer.state
        for member in sorted(members, key=lambda member: -member.weight.data.numel):
            weight, holders = member.weight, member.weight.unit.holders
            if weight not in self._owners:
                self._owners[weight] = min(range(len(holders.row)), key=lambda index: self._loads[holders, index])
                self._loads[holders, self._owners[weight]] += weight.data.numel
            if self.is_mine(weight):
                own = state.get(member.parameter)
                self._offer(weight, own)
                if own and not any(map(_parked, own.values())):
                    self._park(weight, own, {})
            else:
                state.pop(member.parameter, None)

    def forget(self, weight: Weight) -> None:
        if weight in self._owners:
            self._loads[weight.unit.holders, self._owners.pop(weight)] -= weight.data.numel
            self._runtime.shelf.parcels.pop(self._key(weight), None)

    def is_mine(self, weight: Weight) -> bool:
        return self._owners[weight] == weight.unit.holders.index

    def first_rank(self, weight: Weight) -> int:
        """Its owner in the first row of its mesh."""
        return weight.unit.holders.mesh.rows[0][self._owners[weight]]

    def state_elsewhere(self, weight: Weight) -> dict[str, Any] | None:
        holders = weight.unit.holders
        owner = self._owners.get(weight, holders.index)
        parcel = None if owner == holders.index else self._runtime.shelf.fetch_parcel(holders, owner, self._key(weight))
        return None if parcel is None else parcels.unpack(parcel[0], parcel[1], self._classes)

    def step(self, steps: PartialSteps, members: Sequence[Member]) -> None:
        """In rounds of one tensor for each rank, so that all work at once and little is whole."""
        queues: dict[tuple[Holders, int], list[Member]] = {}
        for member in sorted(members, key=lambda member: -member.weight.data.numel):
            queues.setdefault((member.weight.unit.holders, self._owners[member.weight]), []).append(member)
        for round_ in itertools.zip_longest(*queues.values()):
            self._round(steps, [member for member in round_ if member is not None])
        if not any(self.is_mine(member.weight) for member in members):
            steps.run([])  # its counters advance on every rank

    def _round(self, steps: PartialSteps, members: Sequence[Member]) -> None:
        mine, parked = {}, dict[Member, dict[str, Any]]()
        for member in members:
            weight = member.weight
            assert weight.grad is not None
            values, gradient = (
                self._collect(store, self._owners[weight]) for store in (weight.data.exact, weight.grad)
            )
            if values is not None and gradient is not None:
                device = self._runtime.tiers[weight.unit.placement.optimizer].device
                values, gradient = (weight.data.layout.view(flat.to(device)) for flat in (values, gradient))
                mine[member] = stand_in(member, values, gradient, self._unpark(member, parked.setdefault(member, {})))
        for device in dict.fromkeys(each.tensor.device for each in mine.values()):
            steps.run(each for each in mine.values() if each.tensor.device == device)
        for member in members:
            done = mine.get(member)
            if done is not None and done.state:
                self._park(member.weight, done.state, parked[member])
                self._optimizer.state[member.parameter] = done.state
                self._offer(member.weight, done.state)
            self._spread(member.weight, None if done is None else done.tensor.detach())

    def _unpark(self, member: Member, parked: dict[str, Any]) -> dict[str, Any]:
        state = self._optimizer.state.get(member.parameter, {})
        parked.update({key: value for key, value in state.items() if _parked(value)})
        state.update({key: real(value) for key, value in parked.items()})
        return state

    def _park(self, weight: Weight, state: dict[str, Any], before: dict[str, Any]) -> None:
        """Where a unit's state belongs in a further tier, such as a disk, or may be evicted, give it to its tier."""
        if weight.unit.tiers["optimizer"] in ("device", "host") and self._runtime.placer.watcher is None:
            return
        for key, value in state.items():
            if type(value) is torch.Tensor and value.dim() and value.layout == torch.strided:
                flat, source = Layout.of(value).flatten(value.detach()), _parked(before.get(key))
                alike = source and (source.layout, source.dtype, source.device) == (
                    Layout.of(value),
                    value.dtype,
                    value.device,
                )
                if source is not None and alike:
                    source.cell.write(flat)
                    source.hide()
                    state[key] = before[key]
                else:
                    cell = self._runtime.mover.put(weight.unit, "optimizer", flat)
                    state[key] = paged(Parked(self._runtime, value, cell))

    # Both are all-to-alls with one sender or receiver, which more backends have than gather and scatter.

    def _collect(self, store: Store, owner: int) -> torch.Tensor | None:
        holders, shard = store.holders, store.payload.to(store.device)
        everyone, one = _split_sizes(holders, owner, shard.nbytes)
        rows = shard.new_empty(sum(everyone) // shard.itemsize)
        if len(shard):
            dist.all_to_all_single(rows.view(torch.uint8), shard.view(torch.uint8), everyone, one, holders.group)
        parts = holders.mesh.parts
        unpadded = rows.view(parts, len(rows) // parts)[:, : store.numel // parts].flatten()
        return unpadded if owner == holders.index else None

    def _spread(self, weight: Weight, values: torch.Tensor | None) -> None:
        data, holders = weight.data, weight.unit.holders
        shard = torch.empty(data.shard_numel, dtype=data.exact.dtype, device=data.device)
        everyone, one = _split_sizes(holders, self._owners[weight], shard.nbytes)
        if len(shard):
            rows = shard.new_zeros(sum(everyone) // shard.itemsize)
            if values is not None:
                flat = data.layout.flatten(values).view(holders.mesh.parts, -1)
                rows.view(len(flat), -1)[:, : flat.shape[1]] = flat
            dist.all_to_all_single(shard.view(torch.uint8), rows.view(torch.uint8), one, everyone, holders.group)
        for store in {data, data.exact}:
            store.cell.write(shard)

    def _offer(self, weight: Weight, state: dict[str, Any] | None) -> None:
        self._runtime.shelf.parcels[self._key(weight)] = functools.partial(parcels.pack, state, self._classes)

    @functools.cached_property
    def _classes(self) -> Classes:
        return Classes(self._optimizer)

    def _key(self, weight: Weight) -> str:
        return f"{self._name}: {weight.index}"


def _parked(value: object) -> Parked | None:
    return source if isinstance(source := getattr(value, "_zcore_source", None), Parked) else None


def _split_sizes(holders: Holders, owner: int, size: int) -> tuple[list[int], list[int]]:
    """What this rank exchanges with each other: as the owner, if it is, and as a holder of one shard."""
    places = range(len(holders.row))
    return [size * (holders.index == owner) for _ in places], [size * (place == owner) for place in places]
