"""What a sharding strategy must do with tensors, checked against arithmetic and with no engine."""

from collections.abc import Callable

import attrs
import torch
import torch.distributed as dist

from zcore import ShardedTensor, ShardingStrategy

_Kinds = list[tuple[tuple[int, ...], torch.dtype]]
_MOST_ERROR = 0.25  # whatever the tolerance, or a sum that is halved would pass
_FLOATS = [((), torch.float32), ((0, 4), torch.float32), ((1,), torch.float32), ((7, 5), torch.float32)]
_FLOATS += [((11,), torch.bfloat16), ((5,), torch.float16), ((3, 3), torch.float64), ((521, 523), torch.float32)]
_OTHERS = [((5,), torch.int64), ((7,), torch.bool), ((5,), torch.complex64)]


@attrs.frozen
class Bench:
    """A strategy, and the group that it is tried on."""

    strategy: ShardingStrategy
    group: dist.ProcessGroup
    device: str

    def tensors(self, seed: int, kinds: _Kinds) -> list[torch.Tensor]:
        """Small whole numbers, which sum exactly in every dtype. Each group has its own."""
        random = torch.Generator().manual_seed(seed + 100 * dist.get_global_rank(self.group, 0))
        kinds = [((2 * self.group.size(), 3), torch.float32), *kinds]
        return [torch.randint(1, 32, shape, generator=random).to(dtype).to(self.device) for shape, dtype in kinds]

    def own_shard(self, whole: torch.Tensor) -> torch.Tensor:
        size = -(-whole.numel() // self.group.size())
        padded = torch.cat([whole.flatten(), whole.new_zeros(size * self.group.size() - whole.numel())])
        return padded[self.group.rank() * size :][:size]

    def require_shard(self, tensor: ShardedTensor, whole: torch.Tensor, what: str, tolerance: float = 0) -> None:
        wanted, name = self.own_shard(whole), f"of a {list(whole.shape)} {whole.dtype} tensor"
        assert tensor.is_sharded, f"{what} {name} is not marked as sharded."
        assert tensor.shape == wanted.shape, (
            f"{what} {name} has shape {list(tensor.shape)}, not {list(wanted.shape)}: a shard is flat, and padding "
            "makes it ceil(n / world) long."
        )
        count = min(max(whole.numel() - self.group.rank() * len(wanted), 0), len(wanted))
        _require(tensor.payload[count:], wanted[count:], f"The padding {name}")
        _require(tensor.payload[:count], wanted[:count], f"{what} {name}", tolerance)


def _require(got: torch.Tensor, wanted: torch.Tensor, what: str, tolerance: float = 0) -> None:
    got, wanted = got.cpu(), wanted.cpu()
    assert got.dtype == wanted.dtype, f"{what} is {got.dtype}, not {wanted.dtype}."
    assert got.shape == wanted.shape, f"{what} has shape {list(got.shape)}, not {list(wanted.shape)}."
    if tolerance and wanted.is_floating_point() and wanted.numel():
        allowed = (min(tolerance, _MOST_ERROR) + torch.finfo(wanted.dtype).eps) * wanted.abs().max().item()
        wrong = ~((got.double() - wanted.double()).abs() <= allowed)
    else:
        wrong = got != wanted
    assert not wrong.any(), f"{what} has {got[wrong][:4].tolist()} where it should have {wanted[wrong][:4].tolist()}."


def shards_are_flat_and_padded(bench: Bench) -> None:
    wholes = bench.tensors(0, _FLOATS + _OTHERS)
    tensors = [ShardedTensor(whole.clone()) for whole in wholes]
    for _ in range(2):  # the second call must change nothing
        bench.strategy.shard(tensors, bench.group)
        for tensor, whole in zip(tensors, wholes, strict=True):
            bench.require_shard(tensor, whole, "The shard")


def gather_restores_current_values(bench: Bench) -> None:
    strategy, group = bench.strategy, bench.group
    tensors = [ShardedTensor(whole) for whole in bench.tensors(0, _FLOATS + _OTHERS)]
    strategy.shard(tensors, group)
    shards = [tensor.payload for tensor in tensors]
    for seed, what in enumerate(["A gathered", "After its shards changed (is the gather stale?), a gathered"]):
        wholes = bench.tensors(seed, _FLOATS + _OTHERS)
        for tensor, shard, whole in zip(tensors, shards, wholes, strict=True):
            tensor.set_shard(shard.copy_(bench.own_shard(whole)))
        strategy.gather(tensors, group)
        strategy.gather(tensors, group)
        for tensor, shard, whole in zip(tensors, shards, wholes, strict=True):
            assert not tensor.is_sharded, "A gathered tensor is still marked as sharded."
            _require(tensor.payload, whole, f"{what} {list(whole.shape)} tensor", strategy.tolerance)
            _require(shard, bench.own_shard(whole), "A shard, which gathering must not write to,")


def reduce_sums_over_ranks(bench: Bench) -> None:
    by_rank, rank = [bench.tensors(rank, _FLOATS) for rank in range(bench.group.size())], bench.group.rank()
    inputs = [whole.clone() for whole in by_rank[rank]]
    tensors = [ShardedTensor(whole) for whole in inputs]
    bench.strategy.reduce(tensors, bench.group)
    for tensor, given, parts in zip(tensors, inputs, zip(*by_rank, strict=True), strict=True):
        what = "The sum over all ranks, which the engine turns into the average,"
        bench.require_shard(tensor, torch.stack(parts).sum(0), what, bench.strategy.tolerance)
        _require(given, parts[rank], "A whole tensor, which reducing must not write to,")


def no_digit_and_no_overflow_is_lost(bench: Bench) -> None:
    strategy, group, size = bench.strategy, bench.group, bench.group.size()
    whole = bench.tensors(0, [])[0] + 2**-12  # no narrower dtype holds these, and their sums are still exact
    gathered, reduced = ShardedTensor(whole.clone()), ShardedTensor(whole.clone())
    overflowed = ShardedTensor(whole.clone().fill_(torch.inf if group.rank() == size - 1 else 1))
    strategy.shard([gathered], group)
    strategy.gather([gathered], group)
    strategy.reduce([reduced], group)
    strategy.reduce([overflowed], group)
    lossy = ", which loses digits unless the strategy declares a `tolerance`,"
    _require(gathered.payload, whole, f"A gather{lossy}", strategy.tolerance)
    bench.require_shard(reduced, whole * size, f"A sum{lossy}", strategy.tolerance)
    assert not overflowed.payload.cpu().isfinite().any(), (
        "A sum with inf in it is finite, so fp16 would miss an overflow."
    )


def transfers_finish_in_any_order(bench: Bench) -> None:
    def dirty(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.full((numel,), 99, device=device).to(dtype)

    strategy, group, waits = bench.strategy, bench.group, []
    started: list[tuple[ShardedTensor, ShardedTensor, torch.Tensor]] = []
    for seed in range(2):  # the engine has two of each kind under way, and units often have equal sizes
        wholes = bench.tensors(seed, _FLOATS)
        gathered, reduced = ([ShardedTensor(whole.clone()) for whole in wholes] for _ in range(2))
        strategy.shard(gathered, group)
        waits += [strategy.start_gather(gathered, group, dirty), strategy.start_reduce(reduced, group, dirty)]
        started += zip(gathered, reduced, wholes, strict=True)
    for wait in waits[:: -1 if group.rank() % 2 else 1]:
        wait()
    beside = "beside other transfers (do they share a buffer, or does a wait issue a collective?)"
    for one, other, whole in started:
        _require(one.payload, whole, f"A tensor that was gathered {beside}", strategy.tolerance)
        bench.require_shard(other, whole * group.size(), f"The sum, taken {beside},", strategy.tolerance)


RULES = [
    shards_are_flat_and_padded,
    gather_restores_current_values,
    reduce_sums_over_ranks,
    no_digit_and_no_overflow_is_lost,
    transfers_finish_in_any_order,
]


def on_all_ranks(rule: Callable[[Bench], None], make: Callable[[], ShardingStrategy], device: str) -> None:
    assert dist.group.WORLD is not None
    rule(Bench(make(), dist.group.WORLD, device))


def on_subgroups(make: Callable[[], ShardingStrategy], device: str) -> None:
    """Of four ranks, the even and the odd ones. One strategy serves all of an engine's groups, so it has two here."""
    halves = [dist.new_group([first, first + 2]) for first in (0, 1)]
    assert dist.group.WORLD is not None
    strategy = make()
    for rule in RULES:
        rule(Bench(strategy, dist.group.WORLD, device))
        try:
            rule(Bench(strategy, halves[dist.get_rank() % 2], device))
        except Exception as error:
            error.add_note("That was on a subgroup. Take ranks and sizes from `group`, and pass it to each collective.")
            raise
