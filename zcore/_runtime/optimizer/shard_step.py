"""The `zcore.Step` that an offload strategy is given."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import ShardUpdate
from zcore._kernel.tiers import Slot
from zcore._runtime.optimizer.members import Member
from zcore._runtime.optimizer.stand_ins import PartialSteps, stand_in
from zcore._runtime.storage.slots import MemorySlot, ShardSlot


class ShardStep:
    """Its `run` calls the optimizer's own code, on stand-ins for at most `batch` elements at a time."""

    def __init__(self, steps: PartialSteps, members: Mapping[ShardUpdate, Member], batch: int) -> None:
        self._steps, self.optimizer, self._batch = steps, steps.optimizer, batch
        self.shards = list(members)
        self._named = {shard.name: member for shard, member in members.items()}

    def run(self, shards: Sequence[ShardUpdate]) -> None:
        for batch in _batches(shards, self._batch):
            stand_ins = [self._stand_in(shard) for shard in batch]
            self._steps.run(stand_ins)
            for shard, done in zip(batch, stand_ins, strict=True):
                for slot in (shard.weight, shard.working):
                    if slot is not None:
                        slot.write(done.tensor.detach())
                shard.state = {key: self._keep(shard, key, value) for key, value in done.state.items()}

    def _stand_in(self, shard: ShardUpdate) -> Any:
        member, device = self._named[shard.name], shard.tier.device
        if isinstance(shard.grad, ShardSlot) and isinstance(shard.grad.slot, MemorySlot):  # in place, with no copy
            shard.grad.apply_factor()
            shard.grad_scale = 1.0
        gradient = ShardSlot(MemorySlot(shard.grad.read().to(device)), shard.grad_scale).values()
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
