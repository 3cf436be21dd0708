"""The `zcore.Step` that an offload strategy is given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.observer import Events
from zcore._kernel.offload import ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._runtime.control.observers import updating
from zcore._runtime.exchange.background import Deferred, Work
from zcore._runtime.optimizer.copies import Copies
from zcore._runtime.optimizer.members import Member
from zcore._runtime.optimizer.stand_ins import PartialSteps, StandIn, stand_in
from zcore._runtime.storage.slots import MemorySlot, ShardSlot, apply_factors, moved


class ShardStep:
    """Its `run` calls the optimizer's own code, on stand-ins for at most `batch` elements at a time."""

    def __init__(
        self,
        steps: PartialSteps,
        members: Mapping[ShardUpdate, Member],
        batch: int,
        events: Events,
        device: torch.device,
    ) -> None:
        self._steps, self.optimizer, self._batch, self.events = steps, steps.optimizer, batch, events
        self.shards, self.device = list(members), device
        self.deferred: list[Deferred] = []
        self._named = {shard.name: member for shard, member in members.items()}
        self._copies = Copies(members)

    def run(self, shards: Sequence[ShardUpdate]) -> None:
        if strangers := [shard.name for shard in shards if shard.name not in self._named]:
            raise ZcoreError(f'step.run was given "{strangers[0]}", which is no shard of this step. Keep each name.')
        for batch in self._batches(shards):
            with updating(self.events, (shard.unit for shard in batch)):
                self._apply_factors(batch)
                stand_ins = [self._stand_in(shard) for shard in batch]
                self._steps.run(stand_ins)
                for shard, done in zip(batch, stand_ins, strict=True):
                    self._write_back(shard, done)

    def defer(self, shards: Sequence[ShardUpdate], work: Work) -> None:
        if strangers := [
            each.name for each in shards if each.name not in self._named or not self._copies.is_original(each)
        ]:
            raise ZcoreError(f'step.defer was given "{strangers[0]}", which is a copy or no shard of this step.')
        self.deferred.append(Deferred(list(shards), work))

    def finish(self) -> None:
        """The offload's `update` has returned."""
        self._copies.carry_over()

    def _batches(self, shards: Sequence[ShardUpdate]) -> Iterator[list[ShardUpdate]]:
        """Each is on one device, because some options suit only the host or only an accelerator.

        A shard whose options are not its group's goes alone, since the group takes them on for that call.
        """
        batch: list[ShardUpdate] = []
        size, last = 0, None
        for shard in shards:
            sort = shard.tier.device if shard.options is self._named[shard.name].options else id(shard)
            if batch and (size + shard.numel > self._batch or sort != last):
                yield batch
                batch, size = [], 0
            batch.append(shard)
            size, last = size + shard.numel, sort
        if batch:
            yield batch

    def _apply_factors(self, batch: Sequence[ShardUpdate]) -> None:
        """In place and with no copy, for gradients in memory whose scale the offload has left as it was."""
        slots = []
        for shard in batch:
            grad = shard.grad
            keeps_its_scale = self._copies.is_original(shard) and shard.grad_scale is getattr(grad, "factor", None)
            if keeps_its_scale and isinstance(grad, ShardSlot) and isinstance(grad.slot, MemorySlot):
                slots.append(grad)
                shard.grad_scale = 1.0
        apply_factors(slots)

    def _stand_in(self, shard: ShardUpdate) -> StandIn:
        member, device = self._named[shard.name], shard.tier.device
        is_original = self._copies.is_original(shard)
        gradient = moved(shard.grad.read(), device)
        if type(shard.grad_scale) is not float or shard.grad_scale != 1:
            gradient = ShardSlot(MemorySlot(gradient), shard.grad_scale).values()
        state = {key: value.read() if isinstance(value, Slot) else value for key, value in shard.state.items()}
        if not is_original:  # pieces share their counters, and each must start from the same count
            state |= {key: value.clone() for key, value in shard.state.items() if isinstance(value, torch.Tensor)}
        return stand_in(member, moved(shard.weight.read(), device), gradient, state, shard.options)

    def _write_back(self, shard: ShardUpdate, done: StandIn) -> None:
        weights, given = done.values(), shard.state
        for slot in (shard.weight, shard.working):
            if slot is not None:
                slot.write(weights)
        shard.state = {key: self._keep(shard, key, value) for key, value in done.state.items()}
        if not self._copies.is_original(shard):
            self._copies.note(shard, given, weights)

    def _keep(self, shard: ShardUpdate, key: str, value: Any) -> Any:
        shape = value.shape if isinstance(value, torch.Tensor) else None
        if shape == ():
            return value
        if shape == (shard.numel,):
            slot = shard.state.get(key)
            if not isinstance(slot, Slot):
                return shard.new_state(key, value.dtype, value.detach())
            slot.write(value)
            return slot
        contents = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(each, torch.Tensor) and each.dim() for each in contents):
            raise ZcoreError(
                f'{type(self.optimizer).__name__} is declared "elementwise", but its state "{key}" is neither a '
                'scalar nor one tensor of the parameter\'s shape. Declare it "per_tensor".'
            )
        return value
