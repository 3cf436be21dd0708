"""The kit has teeth: each broken strategy fails it, with a message that points at the fault."""

import json

import pytest
import torch

import zcore
from zcore._cli import main
from zcore_shard_tensor import TensorShardStrategy
from zcore_zoo import conformance
from zcore_zoo._kit.checks import checks

test_the_default_placement = pytest.mark.sample(3)(conformance("placement", models="simple_net"))
test_the_default_topology = pytest.mark.sample(2)(conformance("topology", "data", models="simple_net", ranks=[3]))


class NoAveraging(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        return lambda: self.shard(tensors, group)


class AveragesTwice(TensorShardStrategy):
    def start_reduce(self, tensors, group, empty):
        wait = super().start_reduce(tensors, group, empty)
        return lambda: [wait(), *(tensor.payload.div_(group.size()) for tensor in tensors)]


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
        rank, world = torch.distributed.get_rank(group), torch.distributed.get_world_size(group)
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
            self.work = torch.distributed.all_gather(list(whole.chunk(group.size())), tensor.payload, group, True)
            tensor.set_whole(whole)
        return lambda: None


class LazyOffload(zcore.OffloadStrategy):
    def update(self, step):
        step.run(step.shards[1:])


BROKEN = [
    ("sharding", NoAveraging, "reduce_sums_over_ranks-2", "The sum over all ranks, which the engine turns into the av"),
    ("sharding", NoAveraging, "simple_net-stage", "the gradient .* the reduction is at fault"),
    ("sharding", AveragesTwice, "simple_net-stage", "0.5 times what it should be, as when it is not averaged"),
    ("sharding", StaleGather, "gather_restores_current_values-2", "is the gather stale"),
    ("sharding", StaleGather, "simple_net-stage", "the loss at step 1 .* a gather is wrong or stale"),
    ("sharding", LostPadding, "shards_are_flat_and_padded-2", "padding makes it ceil"),
    ("sharding", Leak, "memory_is_flat", r"Memory leaks: \d+ more bytes"),
    ("sharding", MissingWait, "simple_net-stage", "the loss at step 0 .* a gather is wrong"),
    ("offload", LazyOffload, "simple_net-stage", "the weight embedding.weight at step 0 .* the update"),
]


@pytest.fixture
def install(monkeypatch):
    def install(kind, strategy):
        from zcore._kernel.registry import Plugin, Registry

        read = Registry.__init__

        def with_one_more(self):
            read(self)
            self.plugins.append(Plugin("third-party", "1", "broken", {kind: {"broken": strategy}}))

        monkeypatch.setattr(Registry, "__init__", with_one_more)

    return install


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize(
    ("kind", "strategy", "name", "message"), BROKEN, ids=[f"{b[1].__name__}-{b[2]}" for b in BROKEN]
)
def test_a_broken_strategy_fails(install, kind, strategy, name, message):
    install(kind, strategy)
    found = checks(kind, "broken", models="simple_net", device="sim" if strategy is MissingWait else "cpu")
    with pytest.raises(AssertionError, match=message):
        next(check for check in found if name in check.id).run()


def test_the_command_reports_each_failure(install, capsys):
    install("offload", LazyOffload)
    assert main(["check", "offload", "broken", "--models", "nested_model", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["passed"], result["failed"]) == (1, 3)
    assert "the update" in result["checks"][1]["error"]


def test_the_command_names_an_unknown_strategy(capsys):
    assert main(["check", "sharding", "missing"]) == 2
    assert 'sharding "missing" is not installed' in capsys.readouterr().err
