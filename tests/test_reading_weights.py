"""Code that reads all weights outside a training pass: averages, copies to another model, and generation."""

import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from support import prepared, sgd, spawn_on_strict_sim, stack, train
from zcore_zoo import model_zoo, spawn

SIZE = sum(parameter.nbytes for parameter in stack().parameters())


class Traffic(zcore.Observer):
    def __init__(self):
        self.bytes = {"gather": 0, "served": 0}

    def moved(self, kind, size, subject):
        self.bytes[kind] = self.bytes.get(kind, 0) + size

    def of(self, work):
        before, result = dict(self.bytes), work()
        return result, self.bytes["gather"] - before["gather"], self.bytes["served"] - before["served"]


def read_in_turn(model, other):
    return {name: parameter.detach().float() for name, parameter in model.named_parameters()}


def copy_to_another(model, other):
    for source, target in zip(model.parameters(), other.parameters(), strict=True):
        target.data.copy_(source.data)


def sweep(reader, precision, **settings):
    engine, model, optimizer = prepared(precision=precision, observers=[traffic := Traffic()], **settings)
    other, _ = engine.prepare(stack())
    train(model, optimizer)
    expected = model.state_dict() if engine.rank else None  # by the served path or with help, and one rank alone
    dist.broadcast_object_list(holder := [expected], 1)
    train(other, sgd(other))  # so that the ranks meet
    values, _, served = traffic.of(lambda: reader(model, other))
    assert served == 0
    for name, value in (values or other.state_dict()).items():
        is_rounded = precision == "bf16" and reader is not state_dict
        rounded = (lambda tensor: tensor.bfloat16()) if is_rounded else (lambda tensor: tensor)
        assert_close(rounded(value.cpu()), rounded(holder[0][name]), rtol=0, atol=0)


def state_dict(model, other):
    return model.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-mixed"])
@pytest.mark.parametrize("reader", [read_in_turn, state_dict, copy_to_another])
def test_reading_all_weights_on_every_rank_takes_collectives(reader, precision):
    spawn(lambda: [sweep(reader, precision, stage=stage, unit_size=600) for stage in (3, 1)], 3)


def test_it_does_so_on_a_device_from_shards_on_the_host():
    spawn_on_strict_sim(lambda: sweep(state_dict, "bf16", placement="host", offload="host"), 2)


def test_the_values_are_plain_pytorchs():
    def rank():
        plain, model = stack(), prepared(unit_size=600)[1]
        for _ in range(2):
            train(plain, torch.optim.SGD(plain.parameters(), 0.1))
            train(model, torch.optim.SGD(model.parameters(), 0.1))
            assert_close(read_in_turn(model, None), plain.state_dict())

    spawn(rank, 2)


def test_a_rank_that_reads_alone_asks_the_others_once(tmp_path):
    class Meetings(zcore.Observer):
        count = 0

        def begin(self, activity):
            self.count += activity.kind == "ranks"

    def rank(rank):
        model = prepared(observers=[meetings := Meetings()], unit_size=0)[1]
        if rank == 0:
            before = meetings.count
            assert_close(read_in_turn(model, None), stack().state_dict())
            assert meetings.count == before + 1
            (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            time.sleep(0.01)

    spawn(rank, 2)


@pytest.mark.parametrize("room", [None, 0.5])
def test_generate_keeps_weights_gathered_as_far_as_the_budget_allows(room):
    def rank(rank):
        torch.manual_seed(0)
        model = model_zoo["llama"].model_fn().eval().requires_grad_(False)
        size, prompt = sum(each.nbytes for each in model.parameters()), torch.arange(3 + rank, 7 + rank)[None]
        options = {"min_new_tokens": 10, "max_new_tokens": 10, "do_sample": False}
        expected = model.generate(prompt, **options)
        budget = room and int(size / 2 + model.lm_head.weight.nbytes + 2 * room * size)  # shards, one unit, the room
        engine = zcore.launch(observers=[traffic := Traffic()], device_memory=budget, unit_size=0)
        engine.prepare(model)
        tokens, gathered, served = traffic.of(lambda: model.generate(prompt, **options))
        assert torch.equal(tokens, expected) and engine.report()["memory"]["host"]["weights"] == size / 2
        return (gathered + served) / (size / 2)

    model_zoo["llama"].preload()
    for whole_models in spawn(rank, 2):
        assert whole_models == pytest.approx(1 if room is None else room + 10 * (1 - room), rel=0.1)
