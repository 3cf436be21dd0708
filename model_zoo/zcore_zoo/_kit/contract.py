"""What a sharding strategy must do with tensors, checked against arithmetic and with no engine."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from zcore import ShardedTensor, ShardingStrategy

_Make = Callable[[], ShardingStrategy]
_FLOATS = [((), torch.float32), ((0, 4), torch.float32), ((1,), torch.float32), ((7, 5), torch.float32)]
_FLOATS += [((11,), torch.bfloat16), ((5,), torch.float16), ((3, 3), torch.float64), ((521, 523), torch.float32)]
_OTHERS = [((5,), torch.int64), ((7,), torch.bool), ((5,), torch.complex64)]


def _tensors(device: str, seed: int, kinds: list[tuple[tuple[int, ...], torch.dtype]]) -> list[torch.Tensor]:
    """Small whole numbers, which sum exactly in every dtype."""
    random = torch.Generator().manual_seed(seed)
    kinds = [((2 * dist.get_world_size(), 3), torch.float32), *kinds]
    return [torch.randint(1, 32, shape, generator=random).to(dtype).to(device) for shape, dtype in kinds]


def _own_shard(whole: torch.Tensor) -> torch.Tensor:
    size = -(-whole.numel() // dist.get_world_size())
    padded = torch.cat([whole.flatten(), whole.new_zeros(size * dist.get_world_size() - whole.numel())])
    return padded[dist.get_rank() * size :][:size]


def _require(got: torch.Tensor, wanted: torch.Tensor, what: str, tolerance: float = 0) -> None:
    got, wanted = got.cpu(), wanted.cpu()
    assert got.dtype == wanted.dtype, f"{what} is {got.dtype}, not {wanted.dtype}."
    assert got.shape == wanted.shape, f"{what} has shape {list(got.shape)}, not {list(wanted.shape)}."
    if tolerance and wanted.is_floating_point() and wanted.numel():
        allowed = (tolerance + torch.finfo(wanted.dtype).eps) * wanted.abs().max().item()
        wrong = ~((got.double() - wanted.double()).abs() <= allowed)
    else:
        wrong = got != wanted
    assert not wrong.any(), f"{what} has {got[wrong][:4].tolist()} where it should have {wanted[wrong][:4].tolist()}."


def _require_shard(tensor: ShardedTensor, whole: torch.Tensor, what: str, tolerance: float = 0) -> None:
    wanted, name = _own_shard(whole), f"of a {list(whole.shape)} {whole.dtype} tensor"
    assert tensor.is_sharded, f"{what} {name} is not marked as sharded."
    assert tensor.shape == wanted.shape, (
        f"{what} {name} has shape {list(tensor.shape)}, not {list(wanted.shape)}: a shard is flat, and padding "
        "makes it ceil(n / world) long."
    )
    count = min(max(whole.numel() - dist.get_rank() * len(wanted), 0), len(wanted))
    _require(tensor.payload[count:], wanted[count:], f"The padding {name}")
    _require(tensor.payload[:count], wanted[:count], f"{what} {name}", tolerance)


def shards_are_flat_and_padded(make: _Make, device: str) -> None:
    strategy, wholes = make(), _tensors(device, 0, _FLOATS + _OTHERS)
    tensors = [ShardedTensor(whole.clone()) for whole in wholes]
    for _ in range(2):  # the second call must change nothing
        strategy.shard(tensors)
        for tensor, whole in zip(tensors, wholes, strict=True):
            _require_shard(tensor, whole, "The shard")


def gather_restores_current_values(make: _Make, device: str) -> None:
    strategy = make()
    tensors = [ShardedTensor(whole) for whole in _tensors(device, 0, _FLOATS + _OTHERS)]
    strategy.shard(tensors)
    shards = [tensor.payload for tensor in tensors]
    for seed, what in enumerate(["A gathered", "After its shards changed (is the gather stale?), a gathered"]):
        wholes = _tensors(device, seed, _FLOATS + _OTHERS)
        for tensor, shard, whole in zip(tensors, shards, wholes, strict=True):
            tensor.set_shard(shard.copy_(_own_shard(whole)))
        strategy.gather(tensors)
        strategy.gather(tensors)
        for tensor, shard, whole in zip(tensors, shards, wholes, strict=True):
            assert not tensor.is_sharded, "A gathered tensor is still marked as sharded."
            _require(tensor.payload, whole, f"{what} {list(whole.shape)} tensor", strategy.tolerance)
            _require(shard, _own_shard(whole), "A shard, which gathering must not write to,")


def reduce_sums_over_ranks(make: _Make, device: str) -> None:
    strategy = make()
    by_rank = [_tensors(device, rank, _FLOATS) for rank in range(dist.get_world_size())]
    inputs = [whole.clone() for whole in by_rank[dist.get_rank()]]
    tensors = [ShardedTensor(whole) for whole in inputs]
    strategy.reduce(tensors)
    for tensor, given, parts in zip(tensors, inputs, zip(*by_rank, strict=True), strict=True):
        what = "The sum over all ranks, which the engine turns into the average,"
        _require_shard(tensor, torch.stack(parts).sum(0), what, strategy.tolerance)
        _require(given, parts[dist.get_rank()], "A whole tensor, which reducing must not write to,")


def transfers_finish_in_any_order(make: _Make, device: str) -> None:
    def dirty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.full((numel,), 99, device=device).to(dtype)

    strategy, group, size = make(), dist.group.WORLD, dist.get_world_size()
    assert group is not None
    wholes = _tensors(device, 0, _FLOATS)
    gathered, reduced = ([ShardedTensor(whole.clone()) for whole in wholes] for _ in range(2))
    strategy.shard(gathered)
    waits = [strategy.start_gather(gathered, group, dirty), strategy.start_reduce(reduced, group, dirty)]
    for wait in waits[:: -1 if dist.get_rank() % 2 else 1]:
        wait()
    for one, other, whole in zip(gathered, reduced, wholes, strict=True):
        _require(one.payload, whole, "A tensor that was gathered during a reduce", strategy.tolerance)
        _require_shard(other, whole * size, "The sum, taken during a gather,", strategy.tolerance)


RULES = [
    shards_are_flat_and_padded,
    gather_restores_current_values,
    reduce_sums_over_ranks,
    transfers_finish_in_any_order,
]
