"""No hangs: ranks that are alone, late, out of step, dead or interrupted."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from support import prepared, sgd, stack, train
from zcore import ZcoreError
from zcore._builtin.checkpoints.places import LocalPlace
from zcore._runtime.control import peers
from zcore._runtime.control.groups import ProcessGroups
from zcore_zoo import spawn

X = torch.ones(8)


def errors_of_the_others(folder, culprit, misbehave, go_on=None, **settings):
    """Train on three ranks until one misbehaves. `spawn` would not do: it ends all ranks when one dies."""
    context = multiprocessing.get_context("fork")
    reports = context.Queue()

    def rank(rank):
        os.environ.update(LOCAL_WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=3)
        engine, model, optimizer = prepared(stack(8), **settings)
        train(model, optimizer)
        dist.barrier()
        if rank == culprit:
            misbehave(engine, model, optimizer)
            return
        try:
            go_on(engine, model, optimizer) if go_on else train(model, optimizer, steps=2)
        except ZcoreError as error:
            reports.put(str(error))
        threading.Event().wait()

    ranks = [context.Process(target=rank, args=(index,)) for index in range(3)]
    try:
        for process in ranks:
            process.start()
        return [reports.get(timeout=60) for _ in range(2)]
    finally:
        for process in ranks:
            process.kill()
            process.join()


def in_forward(action):
    def misbehave(engine, model, optimizer):
        model[3].register_forward_hook(lambda *_: action())
        train(model, optimizer)

    return misbehave


def in_backward(action):
    def misbehave(engine, model, optimizer):
        model[4][0].weight.register_hook(lambda _: action())
        train(model, optimizer)

    return misbehave


def between_steps(action):
    return lambda engine, model, optimizer: action()


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def dawdle():
    time.sleep(600)


def fail():
    raise ValueError("bad batch")


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("when", [between_steps, in_forward, in_backward])
def test_a_killed_rank_is_named_long_before_the_timeout(when, culprit, tmp_path):
    for error in errors_of_the_others(tmp_path, culprit, when(kill)):
        assert re.search(rf"waited for .+, but rank {culprit} has died", error), error


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("when", [between_steps, in_forward, in_backward])
def test_a_rank_that_raises_is_named_long_before_the_timeout(when, culprit, tmp_path):
    for error in errors_of_the_others(tmp_path, culprit, when(fail)):
        assert f"rank {culprit} has exited" in error and "waits for the step" in error, error


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("culprit", "misbehave"),
    [(1, between_steps(dawdle)), (0, in_forward(dawdle)), (2, between_steps(freeze)), (0, between_steps(freeze))],
    ids=["late", "late in forward", "frozen", "rank 0 frozen"],
)
def test_a_rank_that_never_arrives_is_named_at_the_timeout(culprit, misbehave, tmp_path):
    for error in errors_of_the_others(tmp_path, culprit, misbehave, timeout=2):
        assert re.search(rf"waited for .+, but .*rank {culprit} (is at .*test_failures.py|does not|has not)", error), (
            error
        )


@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_that_dies_during_a_save_in_the_background_fails_it_on_the_others(culprit, tmp_path):
    def misbehave(engine, model, optimizer):
        LocalPlace.write = lambda *args: (time.sleep(0.2), kill())
        save(engine, model, optimizer)

    def save(engine, model, optimizer):
        engine.start_save(tmp_path / "run", model=model).result()

    for error in errors_of_the_others(tmp_path, culprit, misbehave, go_on=save):
        assert "The save to" in error and f"rank {culprit} has died" in error, error
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("late", [False, True], ids=["at once", "after it has closed"])
def test_an_error_that_leaves_the_engines_block_is_passed_on(culprit, late, tmp_path):
    closed = multiprocessing.get_context("fork").Event()

    def misbehave(engine, model, optimizer):
        with contextlib.suppress(ValueError), engine:
            fail()
        closed.set()

    def go_on(engine, model, optimizer):
        assert not late or closed.wait(30)
        train(model, optimizer, steps=2)

    for error in errors_of_the_others(tmp_path, culprit, misbehave, go_on):
        assert f"rank {culprit} raised ValueError('bad batch')" in error, error


def test_a_rank_that_exits_inside_forward_is_named_at_once(tmp_path):
    for error in errors_of_the_others(tmp_path, 1, in_forward(sys.exit)):
        assert "rank 1 has exited" in error, error


def test_a_rank_that_is_done_stays_for_as_long_as_another_uses_the_model():
    def rank(rank):
        engine, model, _ = prepared(stage=2, timeout=1.5, precision="bf16")
        deadline = time.monotonic() + 3
        while rank == 0 and time.monotonic() < deadline:
            with torch.no_grad():
                model(X)
        if rank == 0:
            assert_close(model.state_dict(), stack().state_dict())
        engine.close()

    spawn(rank, 2)


def test_a_forked_child_is_refused_and_leaves_its_parent_unharmed():
    def rank():
        _, model, _ = prepared()
        model.state_dict()
        if (child := os.fork()) == 0:
            try:
                model.state_dict()
            except ZcoreError as error:
                os._exit(7 if "forked process" in str(error) else 1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("absent", [0, 1])
def test_a_rank_that_never_launches_is_named(absent):
    def rank(rank):
        if rank != absent:
            with pytest.raises(ZcoreError, match=rf"waited for launch, but rank {absent} "):
                zcore.launch(timeout=1)

    spawn(rank, 2)


@pytest.mark.sample(3)
@pytest.mark.parametrize("others", ["barrier", "sleep", "close", "drop", "exit"])
@pytest.mark.parametrize("loner", [0, 1])
def test_one_rank_may_go_on_reading_whatever_the_others_do(loner, others):
    def rank(rank):
        reference, (engine, model, optimizer) = stack(), prepared()
        train(reference, sgd(reference))
        train(model, optimizer)
        if rank == loner:
            time.sleep(0.3)
            for _ in range(5):
                assert_close(model(X), reference(X))
            with engine.gathered(model):
                assert_close(model.state_dict(), reference.state_dict())
            assert len(optimizer.state_dict()["state"]) == 8
        elif others == "drop":
            del engine, model, optimizer
            gc.collect()
        if others == "barrier":
            dist.barrier()
        elif others == "close":
            engine.close()
        elif others == "sleep":  # nothing shows that the other rank will not come, so patience runs out, once
            store = dist.group.WORLD.get_group_store()
            store.set("done", "") if rank == loner else store.wait(["done"])

    spawn(rank, 2)


def test_native_code_that_holds_rank_zeros_interpreter_for_long_changes_nothing(monkeypatch):
    """The other rank waits in a reduction, asks rank 0 to catch up, and gives up on the answer."""
    monkeypatch.setattr(peers, "ANSWER_SECONDS", 0.1)

    def sleep_with_the_gil(gradient):
        ctypes.PyDLL(None).usleep(500_000)

    def rank(rank):
        reference, (_, model, optimizer) = stack(), prepared(unit_size=0)
        if rank == 0:
            model[2][0].weight.register_hook(sleep_with_the_gil)
        train(model, optimizer, steps=2)
        train(reference, sgd(reference), steps=2)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_a_rank_that_is_merely_slow_changes_nothing():
    def rank(rank):
        reference, (_, model, optimizer) = stack(), prepared(timeout=3)  # so its patience is 1.5 s
        for step in range(3):
            time.sleep(2 * (rank == step == 1))
            train(model, optimizer)
        train(reference, sgd(reference), steps=3)
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 3)


@pytest.mark.parametrize("stage", [1, 3])
def test_one_rank_may_read_a_gradient_while_the_other_waits_for_an_asynchronous_collective(stage):
    def rank(rank):
        reference, (_, model, _) = stack(), prepared(stage=stage, timeout=30)
        model(X * rank).sum().backward()
        ((reference(X * 0) + reference(X)).sum() / 2).backward()
        if rank == 0:
            assert_close(model[1][0].weight.grad.clone(), reference[1][0].weight.grad)
        dist.all_reduce(torch.ones(1), async_op=True).wait()

    spawn(rank, 2)


@pytest.mark.sample(4)
@pytest.mark.parametrize("zeroed", [False, True])
@pytest.mark.parametrize("clip", ["engine", "torch"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_with_no_batch_at_all_still_steps(stage, clip, zeroed):
    def rank(rank):
        reference, (engine, model, optimizer) = stack(), prepared(stage=stage)
        if zeroed:
            model(X).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0).step()
            optimizer.zero_grad(set_to_none=False)
        if rank:
            model(X).sum().backward()
        (reference(X).sum() / 2).backward()
        norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        clip_ = engine.clip_grad_norm_ if clip == "engine" else torch.nn.utils.clip_grad_norm_
        assert_close(clip_(model.parameters(), 0.1), norm)
        optimizer.step()
        sgd(reference).step()
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 2)


def test_a_write_by_one_rank_is_an_error_and_not_a_deadlock():
    def rank(rank):
        _, model, optimizer = prepared()
        if rank == 0:
            with pytest.raises(ZcoreError, match=r"a write to 0.0.bias, but rank 1 is in torch.distributed.barrier"):
                model[0][0].bias.data.zero_()
        dist.barrier()
        assert_close(model.state_dict(), stack().state_dict())
        train(model, optimizer)

    spawn(rank, 2)


def test_a_rank_hangs_up_on_all_others_though_its_neighbour_has_hung_up_first():
    def rank(rank):
        groups = ProcessGroups(dist.group.WORLD, "test", torch.device("cpu"), "gloo", timeout=100)
        group = groups.of(range(3))
        waiting = group.recv([torch.empty(1)], 0, 0) if rank == 2 else None
        for turn in (1, 0):
            dist.barrier()
            time.sleep(0.1)
            if rank == turn:
                groups.hang_up()
        if waiting is not None:
            with pytest.raises(RuntimeError, match=r"(?i)closed|reset"):
                waiting.wait()
        dist.barrier()

    spawn(rank, 3, timeout=20)
