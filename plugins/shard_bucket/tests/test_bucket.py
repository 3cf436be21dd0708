import pytest
import torch
import torch.distributed as dist

from zcore import ShardedTensor
from zcore_shard_bucket import BucketTensorShardStrategy
from zcore_zoo import conformance, spawn

test_conforms = pytest.mark.sample(16)(conformance("sharding", "bucket", models="model"))
test_conforms_on_a_device = pytest.mark.sample(5)(
    conformance("sharding", "bucket", models="custom_simple_net", device="sim")
)


class Counting(dist.ProcessGroup):
    def __init__(self, inner):
        super().__init__(inner.rank(), inner.size())
        self.inner, self.sent = inner, []

    def send(self, tensors, peer, tag):
        self.sent.append(tensors[0].nbytes)
        return self.inner.send(tensors, peer, tag)

    def recv(self, tensors, peer, tag):
        return self.inner.recv(tensors, peer, tag)


def test_small_tensors_of_a_dtype_share_one_message(monkeypatch):
    def rank():
        monkeypatch.setattr(dist, "get_backend", lambda group: "gloo")
        strategy, group = BucketTensorShardStrategy(), Counting(dist.group.WORLD)
        wholes = [torch.ones(10) for _ in range(50)] + [torch.ones(6, dtype=torch.bfloat16), torch.ones(2**19)]
        tensors = [ShardedTensor(whole) for whole in wholes]
        strategy.shard(tensors)
        strategy.start_gather(tensors, group, lambda size, dtype, device: torch.empty(size, dtype=dtype))()
        assert sorted(group.sent) == [3 * 2, 50 * 5 * 4, 2**18 * 4]

    spawn(rank, 2)


def test_only_the_strategy_itself_says_that_a_lone_rank_makes_no_copies():
    subclass = type("Subclass", (BucketTensorShardStrategy,), {})
    strategies = BucketTensorShardStrategy(), BucketTensorShardStrategy(always_send=True), subclass()
    assert [each.copies_when_alone for each in strategies] == [False, True, True]


def test_bf16_sums_are_rounded_once():
    def rank(rank):
        tensor = ShardedTensor(torch.full((3,), 256.0 if rank == 0 else 1.0, dtype=torch.bfloat16))
        BucketTensorShardStrategy().reduce([tensor])
        return tensor.payload.item()

    assert spawn(rank, 3) == [258] * 3  # 256 + 1 is 256 in bf16


@pytest.mark.parametrize("members", [(0, 2), (1, 2)])
def test_a_subgroup_shards_by_its_own_ranks(members):
    def rank(rank):
        group, whole = dist.new_group(members), torch.arange(12.0).view(4, 3)
        if rank in members:
            strategy, tensor = BucketTensorShardStrategy(), ShardedTensor(whole)
            strategy.shard([tensor], group)
            assert torch.equal(tensor.payload, whole.view(2, 6)[members.index(rank)])
            strategy.gather([tensor], group)
            assert torch.equal(tensor.payload, whole)

    spawn(rank, 3)
