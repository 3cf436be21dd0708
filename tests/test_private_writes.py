"""`engine.all_ranks_reach`, and writes to weights that one rank makes alone."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from support import stack
from zcore_zoo import spawn

ROWS = torch.randn(6, 8, generator=torch.Generator().manual_seed(1))


def job(**settings):
    engine, model = zcore.launch(**settings), stack()
    engine.allow_private_writes()
    return engine, *engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1))


def step(model, optimizer, rows):
    model(rows).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def values_of(model):
    return [parameter.detach().clone() for parameter in model.parameters()]


def fill(model, values):
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data.copy_(value)


def test_a_rank_learns_whether_the_others_come():
    def rank(rank):
        engine, model, optimizer = job()
        if rank == 1:
            model(ROWS)  # the others wait for this
        answers = [engine.all_ranks_reach("here"), engine.all_ranks_reach(f"place {rank % 2}")]
        for afterwards in (dist.barrier, lambda: step(model, optimizer, ROWS), engine.close):
            dist.barrier()
            answers += [engine.all_ranks_reach("here")] if rank < 2 else [False]
            afterwards()
        return answers

    assert spawn(rank, 3) == [[True, False, False, False, False]] * 3


@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-mixed"])
@pytest.mark.parametrize("stage", [1, 3])
def test_only_the_writer_sees_its_values_and_training_goes_on_as_if_it_had_not_written(stage, precision):
    def run(rank, writes):
        engine, model, optimizer = job(stage=stage, precision=precision)
        step(model, optimizer, ROWS[rank::2])
        shared, view = values_of(model), model[0][0].weight.data[0]
        dist.barrier()
        if writes and rank == 1:
            for parameter in model.parameters():
                parameter.data.zero_().add_(1)
        with engine.gathered(model) if rank == 1 else contextlib.nullcontext():
            dist.barrier()
        expected = [torch.ones_like(each) for each in shared] if writes and rank == 1 else shared
        assert_close(values_of(model), expected)
        assert_close(view.clone(), expected[0][0])
        assert_close([each.to(shared[0].dtype) for each in model.state_dict().values()], expected)
        if writes and rank == 1:
            fill(model, shared)
        step(model, optimizer, ROWS[rank::2])
        return model.state_dict()

    spawn(lambda rank: assert_close(run(rank, writes=True), run(rank, writes=False), rtol=0, atol=0), 2)


def test_a_step_with_private_weights_is_refused_until_they_are_put_back():
    def rank(rank):
        _, model, optimizer = job()
        shared = values_of(model)
        if rank == 0:
            fill(model, [each + 1 for each in shared])
            with pytest.raises(zcore.ZcoreError, match=r"this rank alone has written to 0\.0\.weight and \d+ more"):
                optimizer.step()
            fill(model, shared)
        step(model, optimizer, ROWS[rank::2])
        step(plain := stack(), torch.optim.SGD(plain.parameters(), 0.1), ROWS)
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


def test_a_write_that_all_ranks_make_is_shared_as_ever():
    def rank(rank):
        _, model, optimizer = job()
        plain = stack()
        for each in (model, plain):
            fill(each, [value / 2 for value in values_of(each)])
        step(model, optimizer, ROWS[rank::2])
        step(plain, torch.optim.SGD(plain.parameters(), 0.1), ROWS)
        assert_close(model.state_dict(), plain.state_dict())
        with pytest.raises(zcore.ZcoreError, match="differ from those on rank 0"):
            model[0][0].weight.data.copy_(torch.full_like(plain[0][0].weight, rank))

    spawn(rank, 2)
