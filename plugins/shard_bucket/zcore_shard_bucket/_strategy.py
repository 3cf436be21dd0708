"""Small tensors travel packed in a bucket. Large ones travel alone, straight to where they are needed."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zcore import LIMITS, Allocator, ShardedTensor, ShardingStrategy, Wait, ZcoreError
from zcore_shard_bucket._host import Host
from zcore_shard_bucket._transport import all_gather, in_turn, is_gloo, reduce_scatter

_Start = Callable[[list[ShardedTensor], dist.ProcessGroup, Allocator], Wait]


class BucketTensorShardStrategy(ShardingStrategy):
    """One transfer for all of a unit's small tensors of a dtype, and one with no copy for each large tensor.

    CPU ranks that are all on one machine use `shared_memory` instead, unless that is turned off. A lone rank
    sends nothing, unless it is on an accelerator with `always_send`, which tests the backend on a single device.
    """

    _may_share, _always_sends = True, False

    def __init__(self, shared_memory: bool = True, always_send: bool = False) -> None:
        for name, value in {"shared_memory": shared_memory, "always_send": always_send}.items():
            if not isinstance(value, bool):
                raise ZcoreError(f'sharding "bucket": {name}={value!r} is not valid. Use true or false.')
        self._may_share, self._always_sends = shared_memory, always_send

    @functools.cached_property
    def _hosts(self) -> dict[str, Host | None]:
        """By the name of a group."""
        return {}

    @property
    def shares_memory(self) -> bool:
        return any(self._hosts.values())

    def allocate(
        self, sizes: Sequence[int], dtype: torch.dtype, device: torch.device, group: dist.ProcessGroup
    ) -> list[torch.Tensor]:
        suits = self._may_share and group.size() > 1 and is_gloo(torch.empty(0, device=device), group)
        if suits and group.group_name not in self._hosts:
            self._hosts[group.group_name] = Host.join(group)
        host = self._hosts.get(group.group_name) if suits else None
        return super().allocate(sizes, dtype, device, group) if host is None else host.allocate(sizes, dtype)

    def free(self, shards: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
        if (host := self._host_of(group)) is not None:
            host.free(shards)

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        if self._is_alone(tensors, group):
            for tensor in tensors:
                tensor.set_whole(tensor.payload)
            return lambda: None
        if (host := self._host_of(group)) is None:
            return _start_all(_gather, tensors, group, empty)
        others = _start_all(_gather, [tensor for tensor in tensors if not host.holds(tensor)], group, empty)
        return in_turn([others, host.start_gather([*filter(host.holds, tensors)], group)])

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        host = self._host_of(group)
        if host is not None and all(tensor.payload.is_cpu for tensor in tensors):
            return host.start_reduce(tensors, group)
        return _start_all(_keep if self._is_alone(tensors, group) else _reduce, tensors, group, empty)

    def written(self, group: dist.ProcessGroup) -> None:
        if (host := self._host_of(group)) is not None:
            host.written = True

    def close(self) -> None:
        self._hosts.clear()

    def _is_alone(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup) -> bool:
        return group.size() == 1 and not (self._always_sends and not any(each.payload.is_cpu for each in tensors))

    def _host_of(self, group: dist.ProcessGroup) -> Host | None:
        return self._hosts.get(group.group_name) if self._hosts else None


def _start_all(start: _Start, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    buckets: dict[object, list[ShardedTensor]] = {}
    for tensor in tensors:
        payload = tensor.payload
        alone = tensor.origin_shape.numel() * payload.itemsize >= LIMITS.bucketed_bytes
        buckets.setdefault(tensor if alone else (payload.dtype, payload.device), []).append(tensor)
    return in_turn([start(bucket, group, empty) for bucket in buckets.values()])


def _gather(bucket: list[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    shards, world = [tensor.payload for tensor in bucket], group.size()
    mine = shards[0]
    if len(bucket) > 1:
        mine = torch.cat(shards, out=empty(sum(map(len, shards)), mine.dtype, mine.device))
    rows = empty(len(mine) * world, mine.dtype, mine.device)
    arrived = all_gather(rows, mine, group)

    def wait() -> None:
        arrived()
        if len(bucket) == 1:
            bucket[0].set_whole(rows)
            return
        columns = rows.view(world, len(mine)).split_with_sizes([shard.numel() for shard in shards], dim=1)
        for tensor, column in zip(bucket, columns, strict=True):
            tensor.set_whole(column.clone(memory_format=torch.contiguous_format).view(-1))

    return wait


def _reduce(bucket: list[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    world = group.size()
    sizes = [tensor.shard_size(world) for tensor in bucket]
    wholes = [tensor.payload for tensor in bucket]
    total = empty(sum(sizes), wholes[0].dtype, wholes[0].device)
    columns = [_as_rows(whole, world, size, empty) for whole, size in zip(wholes, sizes, strict=True)]
    summed = reduce_scatter(total, columns[0] if len(bucket) == 1 else torch.cat(columns, dim=1), group, empty)
    return in_turn([summed, functools.partial(_set_shards, bucket, total, sizes)])


def _keep(bucket: list[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
    """A lone rank's sum is a copy."""
    flats = [whole if (whole := tensor.payload).dim() == 1 else whole.reshape(-1) for tensor in bucket]
    sizes = [flat.numel() for flat in flats]
    total = torch.cat(flats, out=empty(sum(sizes), flats[0].dtype, flats[0].device))
    return functools.partial(_set_shards, bucket, total, sizes)


def _set_shards(bucket: list[ShardedTensor], total: torch.Tensor, sizes: list[int]) -> None:
    for tensor, shard in zip(bucket, total.split_with_sizes(sizes), strict=True):
        tensor.set_shard(shard)


def _as_rows(whole: torch.Tensor, world: int, size: int, empty: Allocator) -> torch.Tensor:
    """One row for each rank, padded with zeros."""
    numel = whole.numel()
    if numel == world * size:
        return whole.contiguous().view(world, size)
    padded = empty(world * size, whole.dtype, whole.device)
    padded[:numel] = whole.reshape(-1)
    padded[numel:] = 0
    return padded.view(world, size)
