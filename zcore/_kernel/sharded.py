"""The tensors that sharding strategies work on."""

import torch


class ShardedTensor:
    """A tensor that is either whole or this rank's shard of it.

    Rank `r` of `world` holds the `r`-th run of `ceil(numel / world)` elements, padded with zeros.
    """

    is_disposable = False
    """Whether nothing else uses the whole tensor's memory, so that a lone rank may keep it as a reduction's result."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._payload = tensor.detach()
        self._origin_shape = tensor.shape
        self._is_sharded = False

    @property
    def payload(self) -> torch.Tensor:
        """The flat shard while sharded, else the whole tensor."""
        return self._payload

    @property
    def shape(self) -> torch.Size:
        """The payload's shape."""
        return self.payload.shape

    @property
    def origin_shape(self) -> torch.Size:
        """The whole tensor's shape."""
        return self._origin_shape

    @property
    def is_sharded(self) -> bool:
        return self._is_sharded

    def shard_size(self, world_size: int) -> int:
        """The length of each rank's shard, padding included."""
        return -(-self._origin_shape.numel() // world_size)

    def set_shard(self, shard: torch.Tensor) -> None:
        """Become sharded, with this payload."""
        self._payload, self._is_sharded = shard, True

    def set_whole(self, shards: torch.Tensor) -> None:
        """Become whole, as a view of all ranks' shards laid end to end."""
        shape = self._origin_shape
        self._payload = shards if shards.shape == shape else shards[: shape.numel()].view(shape)
        self._is_sharded = self.is_disposable = False

    def __repr__(self) -> str:
        return f"ShardedTensor(origin_shape={list(self._origin_shape)}, is_sharded={self._is_sharded})"


def in_transit(flat: torch.Tensor, numel: int, is_sharded: bool) -> ShardedTensor:
    """One of the engine's, which may start out sharded. Nothing else uses its tensor, so that needs no alias."""
    tensor = object.__new__(ShardedTensor)
    tensor._payload = flat.detach() if flat.requires_grad else flat
    tensor._origin_shape, tensor._is_sharded = torch.Size([numel]), is_sharded
    return tensor


class ShardedParam:
    """A parameter's values and gradient, as ShardedTensors."""

    def __init__(self, parameter: torch.nn.Parameter) -> None:
        self.parameter = parameter
        self.data = ShardedTensor(parameter)
        self.grad = None if parameter.grad is None else ShardedTensor(parameter.grad)

    def release(self) -> None:
        """Leave the torch parameter without memory. The values stay in `data` and `grad`."""
        self.parameter.grad = None
        self.parameter.data = self.parameter.new_empty(0)
