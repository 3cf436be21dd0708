"""With micro-batches, `placement="auto"` keeps weights gathered and gradients whole, as far as the budget allows."""

import collections

import pytest
import torch
from torch.testing import assert_close

import zcore
from support import prepared, sgd, spawn_on_sim, spawn_on_strict_sim, stack
from zcore_zoo import simdevice, spawn

LAYERS, WIDTH = 16, 64
MODEL = LAYERS * (WIDTH + 1) * WIDTH * 4


class Transfers(zcore.Observer):
    def __init__(self):
        self.counts = collections.Counter()

    def moved(self, kind, size, subject):
        self.counts[kind] += 1


def job(**settings):
    settings = {"placement": "auto", "unit_size": 0, "observers": [transfers := Transfers()]} | settings
    return *prepared(stack(LAYERS, WIDTH), **settings), transfers.counts


def step(model, optimizer, counts, rows=2):
    """`counts` has the number of micro-batches of each rank whose data this model takes."""
    for rank, count in counts.items():
        for index in range(count):
            batch = torch.linspace(-1, 1 + rank + index, rows * WIDTH).view(rows, WIDTH)
            (model(batch.to(next(model.parameters()).device)).square().mean() / len(counts)).backward()
    optimizer.step()
    optimizer.zero_grad()


def plain(steps):
    optimizer = sgd(model := stack(LAYERS, WIDTH))
    for counts, rows in steps:
        step(model, optimizer, dict(enumerate(counts)), rows)
    return model.state_dict()


@pytest.mark.parametrize("stage", [3, 2])
def test_a_step_with_room_has_one_gather_and_one_reduction_for_each_unit(stage):
    def rank(rank):
        _, model, optimizer, counts = job(stage=stage)
        for _ in range(3):
            counts.clear()
            step(model, optimizer, {rank: 4})
        assert (counts["gather"], counts["reduce"], counts["served"]) == (LAYERS, LAYERS, 0)
        assert_close(model.state_dict(), plain([((4, 4), 2)] * 3))

    spawn_on_strict_sim(rank, 2)


def test_a_wrong_guess_of_the_last_micro_batch_gives_the_same_result():
    steps = [(3, 3), (3, 3), (1, 1), (4, 4), (2, 5), (3, 0), (3, 3)]

    def rank(rank):
        _, model, optimizer, _ = job()
        for counts in steps:
            step(model, optimizer, {rank: counts[rank]})
        assert_close(model.state_dict(), plain([(counts, 2) for counts in steps]))

    spawn(rank, 2)


def test_a_budget_keeps_the_gradients_that_fit_and_gives_them_up_for_a_larger_batch():
    budget, large = 13 * MODEL // 4, 128

    def rank(rank):
        _, model, optimizer, counts = job(device_memory=budget)
        for _ in range(3):
            counts.clear()
            step(model, optimizer, {rank: 3})
        assert LAYERS < counts["reduce"] < 3 * LAYERS
        assert not counts["served"]
        model(torch.zeros(2, WIDTH, device="sim")).mul(0).sum().backward()
        step(model, optimizer, {rank: 2}, large)
        assert counts["served"]
        assert simdevice.peak() <= budget
        assert_close(model.state_dict(), plain([((3, 3), 2)] * 3 + [((2, 2), large)]))

    spawn_on_sim(rank, 2)


def test_a_resumed_run_sums_its_micro_batches_in_the_same_order(tmp_path):
    def rank(rank):
        ends = []
        for resumes in (False, True):
            engine, model, optimizer, _ = job()
            for _ in () if resumes else range(2):
                step(model, optimizer, {rank: 3})
            (engine.load if resumes else engine.save)(tmp_path, model=model, optimizer=optimizer)
            for _ in range(2):
                step(model, optimizer, {rank: 3})
            ends.append([model.state_dict(), optimizer.state_dict()["state"]])
        assert_close(*ends, rtol=0, atol=0)

    spawn(rank, 2)
