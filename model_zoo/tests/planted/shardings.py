"""Shardings that each have one realistic fault, unless they say that they are sound."""

import torch
import torch.distributed as dist

from zcore_shard_tensor import TensorShardStrategy


class NoAveraging(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        return lambda: self.shard(tensors, group)


class AveragesTwice(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.div_(group.size()) for tensor in tensors)]


class HalvesWithAVastTolerance(AveragesTwice):
    tolerance = 1.0


class StaleGather(TensorShardStrategy):
    def __init__(self):
        self.first_seen = {}

    def start_gather(self, tensors, group, empty):
        for tensor in tensors:
            shard = tensor.payload
            tensor.set_shard(self.first_seen.setdefault((shard.data_ptr(), shard.dtype), shard.clone()))
        return super().start_gather(tensors, group, empty)

    def close(self):
        self.first_seen.clear()


class LostPadding(TensorShardStrategy):
    def shard(self, tensors, group=None):
        rank, world = dist.get_rank(group), dist.get_world_size(group)
        for tensor in (tensor for tensor in tensors if not tensor.is_sharded):
            size = tensor.shard_size(world)
            tensor.set_shard(tensor.payload.flatten()[rank * size : (rank + 1) * size].clone())


class Leak(TensorShardStrategy):
    def __init__(self):
        self.everything = []

    def start_gather(self, tensors, group, empty):
        self.everything += tensors
        return super().start_gather(tensors, group, empty)


class MissingWait(TensorShardStrategy):
    def start_gather(self, tensors, group, empty):
        for tensor in tensors:
            whole = empty(len(tensor.payload) * group.size(), tensor.payload.dtype, tensor.payload.device)
            self.work = dist.all_gather(list(whole.chunk(group.size())), tensor.payload, group, True)
            tensor.set_whole(whole)
        return lambda: None


class UsesTheGlobalRank(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        for tensor in tensors:
            size, total = tensor.shard_size(group.size()), tensor.payload.flatten().clone()
            dist.all_reduce(total, group=group)
            padded = torch.cat([total, total.new_zeros(size * dist.get_world_size())])
            tensor.set_shard(padded[dist.get_rank() * size :][:size].clone())
        return lambda: None


class OneBufferForEachSize(TensorShardStrategy):
    def __init__(self):
        self.buffers = {}

    def start_gather(self, tensors, group, empty):
        places = iter(range(len(tensors)))
        reused = lambda *shape: self.buffers.setdefault((next(places), *shape), empty(*shape))  # noqa: E731
        return super().start_gather(tensors, group, reused)


class SumsInHalfPrecision(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.copy_(tensor.payload.half()) for tensor in tensors)]


class HidesOverflows(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.nan_to_num_() for tensor in tensors)]
