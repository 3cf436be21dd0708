"""Small tensors travel packed in a bucket. Large ones are not packed, and go straight to where they are needed."""

import functools
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zcore import LIMITS, Allocator, ShardedTensor, ShardingStrategy, Wait, ZcoreError
from zcore_shard_bucket._host import Host
from zcore_shard_bucket._transport import Transfers, in_turn, is_gloo

_Start = Callable[[list[ShardedTensor], Transfers], Wait]


class BucketTensorShardStrategy(ShardingStrategy):
    """One transfer for all of a unit's small tensors of a dtype, and one with no copy for each large tensor.

    CPU ranks that are all on one machine use `shared_memory` instead, unless that is turned off. A lone rank
    sends nothing, unless it is on an accelerator with `always_send`, which tests the backend on a single device.
    """

    _may_share, _always_sends, copies_when_alone = True, False, False

    def __init__(self, shared_memory: bool = True, always_send: bool = False) -> None:
        for name, value in {"shared_memory": shared_memory, "always_send": always_send}.items():
            if not isinstance(value, bool):
                raise ZcoreError(f'sharding "bucket": {name}={value!r} is not valid. Use true or false.')
        self._may_share, self._always_sends = shared_memory, always_send
        self.copies_when_alone |= always_send

    def __init_subclass__(cls, **options: object) -> None:
        """A subclass may make copies of its own, unless it says otherwise."""
        super().__init_subclass__(**options)
        cls.copies_when_alone = vars(cls).get("copies_when_alone", True)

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
        held, others = list[ShardedTensor](), list[ShardedTensor]()
        for tensor in tensors:
            (held if host.holds(tensor) else others).append(tensor)
        sent = [_start_all(_gather, others, group, empty)] if others else []
        return in_turn([*sent, host.start_gather(held, group)])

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
    transfers = Transfers(group, empty)
    waits = [start(bucket, transfers) for bucket in buckets.values()]
    return in_turn([transfers.start(), *waits])


def _gather(bucket: list[ShardedTensor], transfers: Transfers) -> Wait:
    shards, world, empty = [tensor.payload for tensor in bucket], transfers.world, transfers.empty
    sizes = [shard.numel() for shard in shards]
    mine = shards[0]
    if len(bucket) > 1:
        mine = torch.cat(shards, out=empty(sum(sizes), mine.dtype, mine.device))
    length = mine.numel()
    rows = empty(length * world, mine.dtype, mine.device)
    arrived = transfers.all_gather(rows, mine)

    def wait() -> None:
        arrived()
        if len(bucket) == 1:
            bucket[0].set_whole(rows)
            return
        columns = torch.ops.aten.split_with_sizes_copy.default(rows.view(world, length), sizes, 1)
        for tensor, column in zip(bucket, columns, strict=True):
            tensor.set_whole(column.view(-1))

    return wait


def _reduce(bucket: list[ShardedTensor], transfers: Transfers) -> Wait:
    world, empty = transfers.world, transfers.empty
    sizes = [tensor.shard_size(world) for tensor in bucket]
    wholes = [tensor.payload for tensor in bucket]
    total = empty(sum(sizes), wholes[0].dtype, wholes[0].device)
    columns = [_as_rows(whole, world, size, empty) for whole, size in zip(wholes, sizes, strict=True)]
    summed = transfers.reduce_scatter(total, columns[0] if len(bucket) == 1 else torch.cat(columns, dim=1))
    return in_turn([summed, functools.partial(_set_shards, bucket, total, sizes)])


def _keep(bucket: list[ShardedTensor], transfers: Transfers) -> Wait:
    """A lone rank's sum is a copy, unless it may have the tensor itself."""
    if len(bucket) == 1 and bucket[0].is_disposable:
        return functools.partial(bucket[0].set_shard, bucket[0].payload.reshape(-1))
    flats = [whole if (whole := tensor.payload).dim() == 1 else whole.reshape(-1) for tensor in bucket]
    sizes = [flat.numel() for flat in flats]
    total = torch.cat(flats, out=transfers.empty(sum(sizes), flats[0].dtype, flats[0].device))
    return functools.partial(_set_shards, bucket, total, sizes)


def _set_shards(bucket: list[ShardedTensor], total: torch.Tensor, sizes: list[int]) -> None:
    for tensor, shard in zip(bucket, total.split_with_sizes(sizes) if len(bucket) > 1 else [total], strict=True):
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
