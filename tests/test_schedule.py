"""The fast path: a steady step stays on it, prefetches, and overlaps reductions with backward."""

import collections

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import zcore
from support import prepared, sgd, stack, train
from zcore._runtime.control.rpc import Rpc
from zcore_shard_bucket import BucketTensorShardStrategy
from zcore_zoo import model_zoo, spawn


def record_exchanges(monkeypatch):
    """What this rank asks of other ranks' threads, but for looking up a rank that is late."""
    verbs, call = collections.Counter(), Rpc.call

    def recording(self, rank, verb, *args, **kwargs):
        verbs[verb] += verb != "locate"
        return call(self, rank, verb, *args, **kwargs)

    monkeypatch.setattr(Rpc, "call", recording)
    return verbs


@pytest.mark.parametrize(("stage", "meetings"), [(3, 5), (2, 5), (1, 4)])
@pytest.mark.parametrize("layers", [2, 24])
def test_a_step_has_a_constant_number_of_exchanges(layers, stage, meetings, monkeypatch):
    def rank():
        engine, model, optimizer = prepared(stack(layers), stage=stage, unit_size=0)
        train(model, optimizer)
        verbs = record_exchanges(monkeypatch)
        model(torch.ones(8)).sum().backward()
        engine.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return +verbs

    assert spawn(rank, 2)[1] == {"meet": meetings}


@pytest.mark.sample(12)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", model_zoo.get_sub_registry("model"))
def test_a_steady_step_needs_no_served_transfer(name, stage, monkeypatch):
    def rank():
        _, model, optimizer = prepared(entry.model_fn(), stage=stage)
        for step in range(3):
            verbs = record_exchanges(monkeypatch) if step == 2 else None
            entry.loss_fn(model(**entry.data_fn())).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert set(+verbs) <= {"meet"}

    entry = model_zoo[name]
    entry.preload()
    spawn(rank, 2)


@pytest.mark.parametrize("stage", [2, 3])
def test_two_forwards_before_a_backward_stay_on_the_schedule(stage, monkeypatch):
    def rank():
        _, model, optimizer = prepared(stack(8), stage=stage)
        for _ in range(3):
            verbs = record_exchanges(monkeypatch)
            (model(torch.ones(8)) * model(-torch.ones(8))).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert set(+verbs) <= {"meet"}

    spawn(rank, 2)


def test_reentrant_checkpoints_share_one_backward_pass(monkeypatch):
    class Checkpointed(torch.nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = checkpoint(layer, x.requires_grad_(), use_reentrant=True)
            return x

    def rank():
        _, model, optimizer = prepared(Checkpointed(*stack(6)), stage=2)
        train(model, optimizer)
        verbs = record_exchanges(monkeypatch)
        train(model, optimizer)
        return +verbs

    assert spawn(rank, 2)[1] == {"meet": 4}


class Recording(BucketTensorShardStrategy):
    """Layer n has n + 1 rows, which tells its transfers apart."""

    def __init__(self, events):
        self.events = events

    def record(self, kind, tensors, wait):
        layer = round(tensors[0].origin_shape.numel() ** 0.5) - 1
        self.events.append(f"start {kind} {layer}")
        return lambda: (self.events.append(f"finish {kind} {layer}"), wait())[1]

    def start_gather(self, tensors, group, empty):
        return self.record("gather", tensors, super().start_gather(tensors, group, empty))

    def start_reduce(self, tensors, group, empty):
        return self.record("reduce", tensors, super().start_reduce(tensors, group, empty))


def test_gathers_are_prefetched_and_reductions_overlap_backward():
    def rank():
        events = []
        model = torch.nn.Sequential(*(torch.nn.Linear(n + 1, n + 2, bias=False) for n in range(6)))
        for n, layer in enumerate(model):
            layer.register_forward_hook(lambda *_, n=n: events.append(f"forward {n}"))
            layer.weight.register_hook(lambda _, n=n: events.append(f"gradient {n}"))
        engine = zcore.launch(sharding=Recording(events), unit_size=0)
        engine.prepare(model, optimizer := sgd(model))
        train(model, optimizer, width=1)
        events.clear()
        train(model, optimizer, width=1)
        return events

    events = spawn(rank, 2)[0]
    for n in range(5):
        assert events.index(f"start gather {n + 1}") < events.index(f"forward {n}")
        start, finish = events.index(f"start reduce {n + 1}"), events.index(f"finish reduce {n + 1}")
        assert start < events.index(f"gradient {n}") < finish


def test_generation_inside_gathered_needs_no_other_rank(monkeypatch):
    def rank(rank):
        engine, model, _ = prepared()
        with engine.gathered(model), torch.no_grad():
            verbs = record_exchanges(monkeypatch)
            for _ in range(3 + rank):
                torch.testing.assert_close(model(torch.ones(8)), stack()(torch.ones(8)))
            assert not +verbs

    spawn(rank, 2)


def test_training_inside_gathered_sees_each_step():
    def rank():
        reference, (engine, model, optimizer) = stack(), prepared()
        with engine.gathered(model), engine.gathered(model[1]):
            train(model, optimizer, steps=3)
        train(reference, sgd(reference), steps=3)
        torch.testing.assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_a_run_repeats_bit_for_bit():
    def rank(rank):
        _, model, optimizer = prepared(stack(6, 32))
        torch.manual_seed(rank)
        for _ in range(4):
            model[: 6 - rank](torch.randn(4, 32)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    torch.testing.assert_close(spawn(rank, 3)[0], spawn(rank, 3)[2], rtol=0, atol=0)
