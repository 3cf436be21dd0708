"""Small tensors travel packed in a bucket. Large ones travel alone, straight to where they are needed."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zcore import Allocator, ShardedTensor, ShardingStrategy, Wait
from zcore_shard_bucket._transport import all_gather, reduce_scatter

_ALONE = 1 << 18  # bytes from which packing and unpacking cost more than one more message

_Start = Callable[[list[ShardedTensor], dist.ProcessGroup, Allocator], Wait]


class BucketTensorShardStrategy(ShardingStrategy):
    """One transfer for all of a unit's small tensors of a dtype, and one with no copy for each large tensor."""

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        if group.size() == 1:
            for tensor in tensors:
                tensor.set_whole(tensor.payload)
            return lambda: None
        return _start_all(_gather, tensors, group, empty)

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        return _start_all(_reduce, tensors, group, empty)


def _start_all(start: _Start, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    buckets: dict[object, list[ShardedTensor]] = {}
    for tensor in tensors:
        payload = tensor.payload
        alone = tensor.origin_shape.numel() * payload.itemsize >= _ALONE
        buckets.setdefault(tensor if alone else (payload.dtype, payload.device), []).append(tensor)
    waits = [start(bucket, group, empty) for bucket in buckets.values()]

    def wait() -> None:
        while waits:
            waits.pop(0)()

    return wait


def _gather(bucket: list[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    shards, world = [tensor.payload for tensor in bucket], group.size()
    mine = shards[0] if len(bucket) == 1 else torch.cat(shards)
    rows = empty(len(mine) * world, mine.dtype, mine.device)
    arrived = all_gather(rows, mine, group)

    def wait() -> None:
        arrived()
        if len(bucket) == 1:
            bucket[0].set_whole(rows)
            return
        columns = rows.view(world, len(mine)).split_with_sizes([len(shard) for shard in shards], dim=1)
        for tensor, column in zip(bucket, columns, strict=True):
            tensor.set_whole(column.clone(memory_format=torch.contiguous_format).view(-1))

    return wait


def _reduce(bucket: list[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    world = group.size()
    sizes = [tensor.shard_size(world) for tensor in bucket]
    columns = [
        _padded(tensor, size * world, empty).view(world, size) for tensor, size in zip(bucket, sizes, strict=True)
    ]
    rows = columns[0] if len(bucket) == 1 else torch.cat(columns, dim=1)
    total = empty(sum(sizes), rows.dtype, rows.device)
    summed = reduce_scatter(total, rows, group, empty)

    def wait() -> None:
        summed()
        for tensor, shard in zip(bucket, total.split_with_sizes(sizes), strict=True):
            tensor.set_shard(shard)

    return wait


def _padded(tensor: ShardedTensor, size: int, empty: Allocator) -> torch.Tensor:
    flat = tensor.payload.reshape(-1)
    if len(flat) == size:
        return flat
    padded = empty(size, flat.dtype, flat.device)
    padded[: len(flat)] = flat
    padded[len(flat) :] = 0
    return padded
