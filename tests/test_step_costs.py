"""What a steady step costs on a GPU, by counts: its collectives, its operators, and bytes on the served path."""

import math
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, sgd, spawn_on_sim, spawn_on_strict_sim, stack, train
from zcore_zoo import simdevice, spawn


class Served(zcore.Observer):
    bytes = 0

    def moved(self, kind, size, subject):
        self.bytes += size * (kind == "served")


def backward(model, ranks, scale=lambda loss: loss):
    for rank in ranks:
        batch = torch.linspace(-1, 1 + rank, 16, device=next(model.parameters()).device).view(2, 8)
        scale(model(batch).square().mean() / len(ranks)).backward()


def collectives_of_a_step(model, optimizer, width):
    train(model, optimizer, steps=2, width=width)
    before = simdevice.counts()
    train(model, optimizer, width=width)
    return simdevice.counts().since(before).collectives


@pytest.mark.needs("zcore-shard-bucket")
def test_a_unit_of_large_tensors_takes_one_gather_and_one_reduction():
    def rank():
        size = 3 * 257 * 256 * 4  # three layers, each with a weight too large for a bucket
        _, model, optimizer = prepared(stack(12, 256), unit_size=size)
        gathers = 4 + 4 - zcore.LIMITS.resident_units
        assert collectives_of_a_step(model, optimizer, 256) == gathers + 4
        train(plain := stack(12, 256), sgd(plain), steps=3, width=256)
        assert_close(model.state_dict(), plain.state_dict())

    spawn_on_strict_sim(rank, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_replicas_take_one_all_reduce_for_each_unit(stage):
    def rank():
        _, model, optimizer = prepared(stage=stage, unit_size=2 * 9 * 8 * 4, topology={"name": "hybrid", "size": 1})
        calls, stock = [], dist.all_reduce
        dist.all_reduce = lambda *args, **options: calls.append(options["async_op"]) or stock(*args, **options)
        train(model, optimizer, steps=3)
        assert calls == [True] * 3 * 2
        train(plain := stack(), sgd(plain), steps=3)
        assert_close(model.state_dict(), plain.state_dict())

    spawn_on_strict_sim(rank, 2)


def test_the_first_backward_with_some_units_kept_gathered_sends_nothing_by_the_served_path():
    class KeepingTheLast(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(keep_gathered=index >= 6 or index == 2) for index in range(len(units))]

    def rank():
        _, model, optimizer = prepared(stack(12), unit_size=0, placement=KeepingTheLast(), observers=[seen := Served()])
        train(model, optimizer)
        assert seen.bytes == 0
        train(plain := stack(12), sgd(plain))
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize("stage", [1, 3])
def test_a_lone_rank_keeps_a_large_gradient_where_autograd_made_it_unless_that_memory_has_other_uses(stage):
    class Keeping(zcore.installed("sharding")["bucket"]):
        def start_reduce(self, tensors, group, empty):
            wholes = [each.payload for each in tensors]
            super().start_reduce(tensors, group, empty)()
            kept.extend(a[0].item() for a, b in zip(wholes, tensors, strict=True) if a.is_set_to(b.payload))
            return lambda: None

    class Given(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, gradient):
            ctx.gradient = gradient
            return weight.sum()

        @staticmethod
        def backward(ctx, _):
            return ctx.gradient(), None

    def rank():
        size = zcore.LIMITS.bucketed_bytes // 4
        users = torch.ones(size)
        gradients = [lambda: users.view(size), lambda: 2 * users, lambda: (3 * users).repeat(2)[:size]]
        model = nn.ParameterList(torch.zeros(size) for _ in gradients)
        prepared(model, sharding=Keeping(), stage=stage)
        for _ in range(2):
            sum(map(Given.apply, model, gradients)).backward()
            assert model[0].grad is not None
        assert kept == [2, 2] and users.eq(1).all()
        assert [each.grad.unique().item() for each in model] == [2, 4, 6]

    kept = []
    spawn(rank, 1)


@pytest.mark.parametrize(("ranks", "settings"), [(1, {}), (1, {"stage": 1}), (2, {"host_memory": "8GB"})], ids=str)
def test_a_gradient_of_zeros_with_no_memory_is_given_some(ranks, settings):
    def rank():
        _, model, _ = prepared(nn.Linear(256, 256), **settings)
        for _ in range(2):
            model.weight.sgn().sum().backward()
        assert not model.weight.grad.any()

    spawn(rank, ranks)


def test_the_small_trained_weights_of_a_frozen_model_are_updated_in_one_call():
    class Counting(torch.optim.SGD):
        zcore_update, calls = "elementwise", 0

        def step(self):
            Counting.calls += 1
            super().step()

    def with_only_biases(model):
        for layer, _ in model:
            layer.weight.requires_grad_(False)
        return model

    def rank():
        _, model, optimizer = prepared(with_only_biases(stack(12, 64)), lambda m: Counting(m.parameters()), unit_size=0)
        train(model, optimizer, width=64)
        assert Counting.calls == 1
        train(plain := with_only_biases(stack(12, 64)), torch.optim.SGD(plain.parameters()), width=64)
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


def test_the_operators_of_clipping_do_not_grow_with_the_tensors():
    class Counting(zcore.Watcher):
        intercepts, calls = True, 0

        def run(self, op, args, kwargs):
            self.calls += 1
            return op(*args, **kwargs)

        def before_step(self):
            return False

        def reserved(self):
            return {}

    class Watched(zcore.installed("placement")["device"]):
        def watch(self, memory):
            return watcher

    def operators(layers):
        with (engine := zcore.launch(placement=Watched())):
            model, _ = engine.prepare(stack(layers))
            backward(model, [engine.rank])
            assert model[0][0].weight.grad is not None
            before = watcher.calls
            engine.clip_grad_norm_(model, 0.01)
            return watcher.calls - before

    watcher = Counting()
    for few, many in spawn(lambda: (operators(2), operators(12)), 2):
        assert 0 < few == many


@pytest.mark.parametrize("order", [2, 1, math.inf])
@pytest.mark.parametrize("settings", [{}, {"topology": {"name": "hybrid", "size": 1}}], ids=["sharded", "replicas"])
def test_torchs_own_clipping_and_scaler_send_nothing_by_the_served_path(settings, order):
    def run(model, optimizer, ranks):
        scaler, seen = torch.amp.GradScaler("cpu", init_scale=8.0), []
        for step in range(4):
            factor = math.inf if step == 1 and 1 in ranks else 1.0
            backward(model, ranks, lambda loss: scaler.scale(loss * factor))  # noqa: B023
            scaler.unscale_(optimizer)
            if step != 1:
                seen.append(nn.utils.get_total_norm([each.grad for each in model.parameters()], order, foreach=False))
                seen.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, order))
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return seen, scaler.get_scale()

    def rank(rank):
        _, model, optimizer = prepared(observers=[served := Served()], **settings)
        train(model, optimizer, steps=2)
        train(plain := stack(), plain_optimizer := sgd(plain), steps=2)
        before = served.bytes
        assert_close(run(model, optimizer, [rank]), run(plain, plain_optimizer, [0, 1]))
        assert served.bytes == before
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("others", ["step", "wait", "are_busy"])
def test_one_rank_alone_may_take_the_norms_of_gradients(others):
    def norms(model):
        return [parameter.grad.norm().cpu() for parameter in model.parameters()]

    def rank(rank):
        _, model, optimizer = prepared()
        backward(model, [rank])
        backward(plain := stack(), [0, 1])
        assert model[0][0].weight.grad is not None
        if rank == 0:
            assert_close(norms(model), norms(plain))
        elif others == "are_busy":
            time.sleep(1.5)
        if others == "wait":
            dist.barrier()
        optimizer.step()

    spawn_on_sim(rank, 2)


def test_ranks_that_scale_gradients_differently_are_refused():
    def rank(rank):
        _, model, _ = prepared()
        backward(model, [rank])
        with pytest.raises(zcore.ZcoreError, match="Every rank must make the same writes"):
            nn.utils.clip_grad_norm_(model.parameters(), 0.001 * (1 + rank))

    spawn(rank, 2)
