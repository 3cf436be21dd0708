"""Gathers floating-point tensors as one byte per element, and reduces gradients exactly."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F

from zcore import Allocator, ShardedTensor, ShardingStrategy, Wait, ZcoreError


class Int8Strategy(ShardingStrategy):
    """Gathers weights as one byte each, with a scale for each block."""

    tolerance = 1 / 254  # half of one of the 127 steps up to a block's largest element

    def __init__(self, block: int = 256) -> None:
        if not isinstance(block, int) or block < 1:
            raise ZcoreError(f'sharding "int8": block={block!r} is not valid. Use a positive whole number.')
        self.block = block

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        return _all([self._gather(tensor, group, empty) for tensor in tensors])

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        return _all([_reduce(tensor, group) for tensor in tensors])

    def _gather(self, tensor: ShardedTensor, group: dist.ProcessGroup, empty: Allocator) -> Wait:
        shard, world = tensor.payload, group.size()
        if not len(shard):
            return lambda: tensor.set_whole(shard)
        message = self._encode(shard, empty) if shard.is_floating_point() else shard.view(torch.uint8)
        messages = empty(world * len(message), torch.uint8, shard.device).view(world, -1)
        work = dist.all_gather(list(messages), message, group, async_op=True)

        def wait() -> None:
            work.wait()
            rows = self._decode(messages, len(shard)) if shard.is_floating_point() else messages.view(shard.dtype)
            tensor.set_whole(rows.to(shard.dtype).reshape(-1))

        return wait

    def _encode(self, shard: torch.Tensor, empty: Allocator) -> torch.Tensor:
        """Each block's scale as four bytes, then one byte for each element."""
        blocks = F.pad(shard.float(), (0, -len(shard) % self.block)).view(-1, self.block)
        scales = blocks.abs().amax(1).clamp_min(1e-30) / 127
        steps = (blocks / scales[:, None]).round().to(torch.int8).view(-1)[: len(shard)]
        message = empty(scales.nbytes + steps.nbytes, torch.uint8, shard.device)
        return torch.cat([scales.view(torch.uint8), steps.view(torch.uint8)], out=message)

    def _decode(self, messages: torch.Tensor, size: int) -> torch.Tensor:
        scales = messages[:, :-size].reshape(-1).clone().view(torch.float32).view(len(messages), -1)
        return messages[:, -size:].view(torch.int8) * scales.repeat_interleave(self.block, dim=1)[:, :size]


def _reduce(tensor: ShardedTensor, group: dist.ProcessGroup) -> Wait:
    flat, size = tensor.payload.reshape(-1), tensor.shard_size(group.size())
    parts = F.pad(flat, (0, size * group.size() - len(flat))).view(group.size(), size)
    shard = flat.new_empty(size)
    work = dist.reduce_scatter(shard, list(parts), group=group, async_op=True) if size else None

    def wait() -> None:
        if work is not None:
            work.wait()
        tensor.set_shard(shard)

    return wait


def _all(waits: list[Wait]) -> Wait:
    def wait() -> None:
        for each in waits:
            each()

    return wait
