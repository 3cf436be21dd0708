"""An update that goes on after `step()` has returned, through `Step.defer`."""

import multiprocessing
import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, stack, train
from zcore_zoo import spawn


class Late(zcore.OffloadStrategy):
    """Plain SGD in the background. `before` is called there with each shard, and may wait or raise."""

    def __init__(self, before=lambda shard: None):
        self.before, self.done = before, []

    def update(self, step):
        rates = {shard.name: shard.options["lr"] for shard in step.shards}

        def work(shards):
            for shard in shards:
                self.before(shard)
                change = shard.grad.read() * shard.grad_scale * rates[shard.name]
                shard.weight.write(shard.weight.read() - change)
                self.done.append(shard.parameter)
                yield shard

        step.defer(step.shards, work)


def bare_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def plain(model, steps):
    train(model, bare_sgd(model), steps)
    return model


def slowly_on(rank):
    return lambda shard: time.sleep(0.02 * (dist.get_rank() == rank))


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_step_returns_at_once_and_a_use_waits_only_for_its_own_weight(ranks):
    def rank():
        first, rest = threading.Event(), threading.Event()
        offload = Late(lambda shard: (first if shard.parameter.startswith("0.") else rest).wait())
        _, model, optimizer = prepared(optimizer=bare_sgd, offload=offload, unit_size=0)
        train(model, optimizer)
        assert offload.done == []
        expected = plain(stack(), 1)
        threading.Timer(0.1, first.set).start()
        assert_close(model[0][0].weight.detach().clone(), expected[0][0].weight)
        assert all(name.startswith("0.") for name in offload.done)
        rest.set()
        assert_close(model.state_dict(), expected.state_dict())

    spawn(rank, ranks, timeout=60)


@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize("stage", [3, 2])
def test_a_rank_that_shares_memory_waits_for_the_slower_ranks_update(stage):
    def rank():
        settings = {"sharding": "bucket", "stage": stage, "unit_size": 0}
        engine, model, optimizer = prepared(optimizer=bare_sgd, offload=Late(slowly_on(1)), **settings)
        train(model, optimizer, steps=3)
        assert engine.sharding.shares_memory
        assert_close(model.state_dict(), plain(stack(), 3).state_dict())

    spawn(rank, 2)


def test_one_rank_alone_reads_what_another_is_still_updating():
    def rank(rank):
        _, model, optimizer = prepared(optimizer=bare_sgd, offload=Late(slowly_on(1)))
        train(model, optimizer)
        if rank == 0:
            assert_close(model.state_dict(), plain(stack(), 1).state_dict())
        dist.barrier()

    spawn(rank, 2)


def test_units_are_updated_in_the_order_in_which_forward_uses_them():
    class Backwards(nn.Sequential):
        def forward(self, x):
            for layer in reversed(self):
                x = layer(x)
            return x

    def rank():
        _, model, optimizer = prepared(Backwards(*stack()), bare_sgd, offload=(offload := Late()), unit_size=0)
        train(model, optimizer)
        assert_close(model.state_dict(), plain(Backwards(*stack()), 1).state_dict())
        assert [name[0] for name in offload.done] == list("33221100")

    spawn(rank, 2)


def test_a_gradient_is_let_go_once_its_own_update_is_done():
    def rank():
        gradients, go = [], threading.Event()

        def before(shard):
            gradients.append(weakref.ref(shard.grad))
            if shard.parameter == "3.0.weight":
                go.wait()

        engine, model, optimizer = prepared(optimizer=bare_sgd, offload=Late(before), unit_size=0)
        train(model, optimizer)
        while len(gradients) < 7:
            time.sleep(0.01)
        engine.all_ranks_reach("a meeting, at which dropped gradients are freed")
        assert [each() is None for each in gradients[:5]] == [True] * 5
        go.set()

    spawn(rank, 1, timeout=60)


@pytest.mark.parametrize("then", ["write", "save", "release", "fork", "close"])
def test_what_follows_a_step_finds_it_complete(then, tmp_path):
    def rank():
        engine, model, optimizer = prepared(optimizer=bare_sgd, offload=(offload := Late(slowly_on(0))))
        expected = plain(stack(), 1)
        train(model, optimizer)
        if then == "write":
            for each in (model, expected):
                each[3][0].bias.data.mul_(2)
        elif then == "save":
            engine.save(tmp_path / "saved", model=model)
            train(model, optimizer)
            engine.load(tmp_path / "saved", model=model)
        elif then == "fork":
            child = multiprocessing.get_context("fork").Process(
                target=lambda: assert_close(model.state_dict(), expected.state_dict())
            )
            child.start()
            child.join(30)
            assert child.exitcode == 0
        else:
            engine.release(model) if then == "release" else engine.close()
            assert len(offload.done) == 8
            return
        assert_close(model.state_dict(), expected.state_dict())

    spawn(rank, 1)


def test_a_lone_ranks_weight_has_no_memory_for_native_code_until_its_update_is_waited_for():
    def rank():
        go = threading.Event()
        _, model, optimizer = prepared(optimizer=bare_sgd, offload=Late(lambda shard: go.wait()))
        weight = model[0][0].weight
        address = weight.data_ptr()
        train(model, optimizer)
        with pytest.raises(RuntimeError, match="data pointer"):
            torch.Tensor.data_ptr(weight)
        go.set()
        assert weight.data_ptr() == address

    spawn(rank, 1, timeout=60)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_failure_is_raised_on_every_rank_at_the_next_use(ranks):
    def rank(rank):
        def before(shard):
            if rank == ranks - 1 and shard.parameter == "2.0.weight":
                time.sleep(0.2)
                raise OSError("the disk is gone")

        _, model, optimizer = prepared(optimizer=bare_sgd, offload=Late(before), unit_size=0, timeout=30)
        train(model, optimizer)
        with pytest.raises(zcore.ZcoreError, match="the disk is gone"):
            train(model, optimizer)
        with pytest.raises(zcore.ZcoreError, match="half-applied"):
            model.state_dict()
        dist.barrier()

    spawn(rank, ranks, timeout=60)


def test_a_failure_that_cuts_off_the_ranks_own_transfer_is_named_there_too():
    """Every shard is done. Rank 1 fails while it waits for rank 0, which is late, in a gather."""

    class FailsAtTheEnd(zcore.OffloadStrategy):
        def update(self, step):
            def work(shards):
                yield from shards
                if dist.get_rank() == 1:
                    in_forward.wait()
                    time.sleep(0.2)
                    raise OSError("the disk is gone")

            step.defer(step.shards, work)

    def rank(rank):
        _, model, optimizer = prepared(offload=FailsAtTheEnd(), sharding="tensor", unit_size=0, timeout=30)
        train(model, optimizer)
        model[0].register_forward_hook(lambda *_: in_forward.set() or time.sleep(1 - rank))
        with pytest.raises(zcore.ZcoreError, match="the disk is gone"):
            train(model, optimizer)
        dist.barrier()

    in_forward = threading.Event()
    spawn(rank, 2, timeout=60)


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda shards: [], "ended without giving 0.0.bias"),
        (lambda shards: [next(shards)] * 2, "gave 0.0.weight .* twice"),
    ],
    ids=["none", "twice"],
)
def test_work_that_does_not_give_each_shard_once_is_an_error_and_not_a_wait(work, message):
    class Faulty(zcore.OffloadStrategy):
        def update(self, step):
            step.defer(step.shards, work)

    def rank():
        _, model, optimizer = prepared(offload=Faulty())
        with pytest.raises(zcore.ZcoreError, match=message):
            train(model, optimizer, steps=2)

    spawn(rank, 1, timeout=60)
