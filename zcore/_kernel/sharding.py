"""The sharding hook: how shards travel between ranks."""

import abc
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist

from zcore._kernel.sharded import ShardedTensor

Allocator = Callable[[int, torch.dtype, torch.device], torch.Tensor]
"""Gives a flat tensor of that many elements, with any contents. It is reused once its last view has died."""

Wait = Callable[[], None]
"""Finishes a transfer. It is called exactly once; on an accelerator it need only order the current stream."""


def fresh(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The `Allocator` that reuses nothing."""
    return torch.empty(numel, dtype=dtype, device=device)


class ShardingStrategy(abc.ABC):
    """Moves tensors between their whole and sharded forms. It knows nothing of modules or optimizers.

    All ranks of a group start the same transfers in the same order, but finish them at different times.
    So a strategy issues every collective when a transfer starts, and none in its `Wait`.
    A list may mix dtypes, and hold scalar and empty tensors.
    """

    tolerance: float = 0.0
    """For a lossy strategy: the error of a gathered element, relative to its tensor's largest."""

    copies_when_alone: bool = True
    """False if, in a group of one rank, a shard serves as the whole and a disposable whole as the shard."""

    @abc.abstractmethod
    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        """Start to make sharded tensors whole, without writing to the shards."""

    @abc.abstractmethod
    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup, empty: Allocator) -> Wait:
        """Start to turn whole tensors into shards of their sum over the group, without writing to the whole ones."""

    def allocate(
        self, sizes: Sequence[int], dtype: torch.dtype, device: torch.device, group: dist.ProcessGroup
    ) -> list[torch.Tensor]:
        """Memory for the shards of a unit's weights. All ranks call it together, so it may be shared.

        It is called only for shards that stay on the device: not under a memory budget, or a placement that watches.
        """
        return [fresh(size, dtype, device) for size in sizes]

    def free(self, shards: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:  # noqa: B027
        """A unit has been released, and no rank will read these shards again. Some may not be from `allocate`."""

    def written(self, group: dist.ProcessGroup) -> None:  # noqa: B027
        """Called on a group's ranks if its next gather may start while some are still writing to their shards.

        Any other gather starts only once all have finished, so one from shared memory need not wait.
        """

    def shard(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup | None = None) -> None:
        """Keep only this rank's part of each whole tensor. Nothing is sent."""
        rank, world_size = dist.get_rank(group), dist.get_world_size(group)
        for tensor in tensors:
            if not tensor.is_sharded:
                size = tensor.shard_size(world_size)
                part = tensor.payload.reshape(-1)[rank * size : (rank + 1) * size]
                shard = part.new_zeros(size)
                shard[: len(part)] = part
                tensor.set_shard(shard)

    def gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup | None = None) -> None:
        """Make each sharded tensor whole."""
        self.written(_or_default(group))
        self.start_gather([t for t in dict.fromkeys(tensors) if t.is_sharded], _or_default(group), fresh)()

    def reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup | None = None) -> None:
        """Turn each whole tensor into this rank's shard of its sum over the group."""
        self.start_reduce([t for t in dict.fromkeys(tensors) if not t.is_sharded], _or_default(group), fresh)()

    def close(self) -> None:  # noqa: B027
        """Give back whatever the strategy holds. Called when the engine closes."""


def _or_default(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    dist.get_rank(group)  # raises torch's own error if no process group has been started
    chosen = dist.group.WORLD if group is None else group
    assert chosen is not None
    return chosen
