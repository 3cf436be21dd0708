"""A later batch that needs the room of transfers that are under way, or of weights that linger, or more."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from activation_support import WIDTH, Places, batch, net
from support import prepared, sgd, spawn_on_sim, spawn_on_strict_sim

UNIT = 256 * 256 * 4
LONGEST = 124  # rows. Four tensors of 8 KiB a row take 97% of the budget.


class Ballast(nn.Module):
    """Its weight is far larger than its activations, but for what `inside` makes."""

    def __init__(self, inside):
        super().__init__()
        self.weight, self.inside = nn.Parameter(torch.randn(UNIT // 4) / 10), inside

    def forward(self, x):
        return self.inside(x + x @ self.weight[: WIDTH * WIDTH].view(WIDTH, WIDTH))


def ballasted(inside, elsewhere=lambda x: x):
    torch.manual_seed(0)
    return nn.Sequential(*(Ballast(inside.get(index, elsewhere)) for index in range(8)))


def wide(x):
    """Nothing of this can be evicted or tiled."""
    return x.repeat(1, 128).cumsum(0).view(len(x), -1, WIDTH).mean(1) / len(x)


def job(model, **settings):
    """Its update is on the host, so that prefetching does not lose its room to the optimizer's state."""
    usual = {"placement": "auto", "offload": "host", "device_memory": 16 * UNIT, "unit_size": UNIT}
    return prepared(model, **usual | settings)


def prefetched(places):
    return [place.prefetch for place in places.latest]


def train(model, optimizer, lengths, ranks):
    device = next(model.parameters()).device
    for rows in lengths:
        for rank in ranks:
            (model(batch(rank, rows, device)).square().mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_as_plain(model, reference, lengths):
    train(reference, sgd(reference), lengths, range(dist.get_world_size()))
    assert_close(model.state_dict(), reference.state_dict())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("after", "overlaps"), [((), False), ((8,) * 6, True)], ids=["long", "short again"])
def test_a_batch_that_fits_as_the_first_fits_later_too(ranks, after, overlaps):
    def rank(rank):
        _, model, optimizer = job(ballasted({3: wide}), observers=[places := Places()])
        train(model, optimizer, (8, 8), [rank])
        assert all(prefetched(places))
        train(model, optimizer, lengths := (LONGEST, LONGEST, *after), [rank])
        assert prefetched(places) == [overlaps] * 8
        assert_as_plain(model, ballasted({3: wide}), (8, 8, *lengths))

    spawn_on_strict_sim(rank, ranks)


@pytest.mark.needs("zcore-shard-bucket")
def test_ranks_that_run_short_in_different_blocks_still_meet_in_the_users_collectives():
    def counting_the_ranks(x, copies=1):
        with torch.no_grad():
            count = x.repeat(1, copies).abs().max().sign()
        dist.all_reduce(count)
        return x * count / 2

    def rank(rank):
        needs_the_room = {(2, 4)[rank]: lambda x: counting_the_ranks(x, copies=128)}
        places = Places()
        _, model, optimizer = job(ballasted(needs_the_room, counting_the_ranks), observers=[places], timeout=20)
        train(model, optimizer, (8, 8), [rank])
        assert all(prefetched(places))
        train(model, optimizer, (2 * LONGEST,), [rank])
        assert_as_plain(model, ballasted({}), (8, 8, 2 * LONGEST))

    spawn_on_sim(rank, 2)


@pytest.mark.needs("zcore-shard-bucket")
def test_a_backward_with_collectives_of_the_users_waits_for_no_transfer_early():
    def hooked(x):
        x.register_hook(lambda gradient: dist.all_reduce(gradient.new_ones(1)) and None)
        return x

    def asking(x):
        x.register_hook(lambda gradient: answers.append(memory.stop_overlapping()))
        return x

    def rank(rank):
        nonlocal memory
        for last in (lambda x: x, hooked):  # its collective comes later in backward than the question
            engine, model, optimizer = job(ballasted({0: last, 3: asking}), placement="host")
            with engine:
                memory = engine.placement.stats._memory
                train(model, optimizer, (8, 8), [rank])
        return answers[1::2]

    memory, answers = None, []
    assert spawn_on_sim(rank, 2) == [[True, False]] * 2


class Greedy(torch.autograd.Function):
    """Its backward fills the device to the brim, for a batch of more than 8 rows."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        pile = []
        while len(gradient) > 8:
            pile.append(gradient.new_empty(UNIT // 32))
        return gradient


@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize(("ranks", "settings"), [(2, {}), (1, {"stage": 2, "reduce_dtype": "bf16"})], ids=str)
def test_shorter_batches_train_after_each_refusal_in_backward(ranks, settings):
    def rank(rank):
        places = Places()
        _, model, optimizer = job(ballasted({3: Greedy.apply}), observers=[places], device_memory=24 * UNIT, **settings)
        for _ in range(3):
            train(model, optimizer, (8, 8), [rank])
            assert all(prefetched(places))
            with pytest.raises(torch.OutOfMemoryError, match="nothing left to evict"):
                train(model, optimizer, (9,), [rank])
            optimizer.zero_grad()
        reference = ballasted({})
        for parameter in reference.parameters() if settings else ():
            parameter.register_hook(lambda gradient: gradient.bfloat16().float())
        assert_as_plain(model, reference, (8,) * 6)

    spawn_on_sim(rank, ranks)


@pytest.mark.parametrize("placement", ["host", "auto", {"name": "auto", "guard": False}], ids=str)
def test_a_first_step_that_fits_only_by_letting_weights_go_early_can_be_repeated(placement):
    """The device has room for the head's weights and their gradient, but not for its shard of the sum beside them."""
    words = 1 << 14

    def build():
        return net(layers=2).append(nn.Linear(WIDTH, words, bias=False))

    def rank(rank):
        budget = words * WIDTH * 4 * 12 // 5
        settings = {"placement": placement, "activations": "keep", "device_memory": budget, "unit_size": 0}
        engine, model, optimizer = job(build(), **settings)
        train(model, optimizer, (1, 1), [rank])
        train(*engine.prepare(small := net(layers=1), sgd(small)), (1,), [rank])  # which is measured without it
        train(model, optimizer, (1,), [rank])
        assert_as_plain(model, build(), (1, 1, 1))

    spawn_on_sim(rank, 1)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.needs("zcore-shard-bucket")
def test_a_bf16_gradient_is_gone_before_its_fp32_copy_is_reduced(ranks):
    """The budget holds both, or the copy and its shard of the sum. A lone rank's shard is the copy itself."""
    words = 1 << 14

    def rank(rank):
        table = nn.Embedding.from_pretrained(torch.zeros(words, WIDTH, dtype=torch.bfloat16), freeze=False)
        budget = words * WIDTH * (2 + 4) + UNIT // 4
        _, model, optimizer = job(table, placement="host", precision="bf16", device_memory=budget)
        optimizer.param_groups[0].update(lr=ranks, momentum=0)
        for _ in range(3):
            model(torch.tensor([rank], device="sim")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert model.state_dict()["weight"].sum(1).tolist() == [-3 * WIDTH] * ranks + [0] * (words - ranks)

    spawn_on_strict_sim(rank, ranks)


def test_gradients_that_a_wrong_guess_keeps_waiting_make_way():
    """The first backward is expected to read the last layer's weight, and its later reductions wait for that."""

    class Shift(Ballast):
        def forward(self, x):
            return self.inside(x + self.weight[:WIDTH])

    def needing_the_room(x):
        x.register_hook(lambda gradient: gradient + gradient.new_zeros(5 * UNIT // 8).sum())
        return x

    def build():
        torch.manual_seed(0)
        model = nn.Sequential(Shift(needing_the_room), *(Shift(lambda x: x) for _ in range(3)))
        model[-1].requires_grad_(False)
        return model

    def rank(rank):
        _, model, optimizer = job(build(), device_memory=3 * UNIT)
        train(model, optimizer, (8, 8), [rank])
        assert_as_plain(model, build(), (8, 8))

    spawn_on_strict_sim(rank, 1)


@pytest.mark.needs("zcore-shard-bucket")
def test_a_rank_whose_own_route_asks_for_another_placement_still_evicts_from_the_adopted_one():
    """Rank 1 skips a layer, so by itself it would have no shard on the device. Its last step needs their room."""

    class Skipping(nn.ModuleList):
        def forward(self, x, layers, needs_the_room):
            for index in range(layers):
                x = self[index](x)
                x.new_zeros(10 * UNIT // 4 * (needs_the_room and index == 1))
            return x

    def steps(model, optimizer, ranks, device="cpu"):
        for step in range(3):
            for rank in ranks:
                output = model(batch(rank, 8, device), layers=4 - rank, needs_the_room=(step, rank) == (2, 1))
                (output.square().mean() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def rank(rank):
        _, model, optimizer = job(Skipping(ballasted({})[:4]), offload="none", device_memory=55 * UNIT // 4)
        steps(model, optimizer, [rank], "sim")
        steps(reference := Skipping(ballasted({})[:4]), sgd(reference), [0, 1])
        assert_close(model.state_dict(), reference.state_dict())

    spawn_on_sim(rank, 2)
