"""One collective per tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import Allocator, ShardedTensor, ShardingStrategy, Wait

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class TensorShardStrategy(ShardingStrategy):
    """An all-gather or a reduce-scatter for each tensor."""

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        works, results = [], []
        for tensor in tensors:
            shard = tensor.payload
            whole = empty(len(shard) * group.size(), shard.dtype, shard.device)
            if len(shard):  # as bytes, because no backend takes every dtype
                works.append(_all_gather(whole.view(torch.uint8), shard.view(torch.uint8), group, async_op=True))
            results.append((tensor.set_whole, whole))
        return lambda: _finish(works, results)

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        works, results = [], []
        for tensor in tensors:
            whole, size = tensor.payload.reshape(-1), tensor.shard_size(group.size())
            if padding := size * group.size() - len(whole):
                whole = torch.cat([whole, whole.new_zeros(padding)])
            shard = empty(size, whole.dtype, whole.device)
            if size:
                real = whole.dtype.to_real()
                works.append(_reduce_scatter(shard.view(real), whole.view(real), group=group, async_op=True))
            results.append((tensor.set_shard, shard))
        return lambda: _finish(works, results)


def _finish(works: list[Any], results: Sequence[tuple[Callable[[torch.Tensor], None], torch.Tensor]]) -> None:
    for work in works:
        work.wait()
    for adopt, result in results:
        adopt(result)
