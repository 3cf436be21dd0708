"""The sharding of a process that is alone, and has no sharding plugin."""

from collections.abc import Sequence

import torch.distributed as dist

from zcore._kernel.sharded import ShardedTensor
from zcore._kernel.sharding import Allocator, ShardingStrategy, Wait


class Alone(ShardingStrategy):
    """A shard is the whole tensor, so nothing travels."""

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        for tensor in tensors:
            tensor.set_whole(tensor.payload)
        return lambda: None

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        for tensor in tensors:  # a copy, since the engine scales it in place
            whole = tensor.payload
            tensor.set_shard(empty(whole.numel(), whole.dtype, whole.device).copy_(whole.reshape(-1)))
        return lambda: None
