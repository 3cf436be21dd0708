"""The engine from several threads."""

import concurrent.futures
import threading

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from checkpoint_support import Whole
from interrupt_support import Reference, adam, backward, batch, gradients_of
from support import prepared, spawn_on_strict_sim
from zcore_zoo import spawn


def in_a_thread(work):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "settings",
    [{"stage": 3}, {"stage": 3, "sharding": "tensor"}, {"stage": 1}, {"placement": "auto"}, {"device": "sim"}],
    ids=str,
)
@pytest.mark.parametrize("evaluators", [[0], [0, 1]], ids=["one rank", "both"])
def test_a_thread_may_evaluate_while_another_trains(settings, evaluators):
    def rank(rank):
        plain, (engine, model, optimizer) = Reference(2), prepared(optimizer=adam, unit_size=0, timeout=30, **settings)
        stop, outputs = threading.Event(), []

        def evaluate():
            if "device" in settings:
                torch.accelerator.set_device_index(rank)
            while not stop.wait(0.001) and rank in evaluators:
                with torch.no_grad():
                    outputs.append(model(batch(99).to(engine.device)).cpu())

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            evaluation = pool.submit(evaluate)
            try:
                for number in range(25):
                    backward(model, number)
                    assert_close(gradients_of(model), plain.gradients(number))
                    optimizer.zero_grad()
                dist.barrier()
                unchanged = list(outputs)
                for number in range(15):
                    backward(model, number)
                    optimizer.step()
                    optimizer.zero_grad()
            finally:
                stop.set()
            evaluation.result()
        assert bool(unchanged) == (rank in evaluators)
        assert_close(unchanged, [plain.model(batch(99))] * len(unchanged))
        for number in range(15):
            plain.step(number)
        assert_close(model.state_dict(), plain.model.state_dict())

    (spawn_on_strict_sim if "device" in settings else spawn)(rank, 2)


@pytest.mark.parametrize("launcher", ["the main thread", "one that has ended"])
def test_training_may_run_in_another_thread_than_the_launch(launcher):
    """Rank 0 reads gradients while rank 1 is in a barrier, which the engine must see in the thread that trains."""

    def rank(rank):
        launch = lambda: prepared(optimizer=adam, stage=1, timeout=20)  # noqa: E731
        plain, (_, model, optimizer) = Reference(2), launch() if launcher == "the main thread" else in_a_thread(launch)

        def train():
            for number in range(3):
                backward(model, number)
                if rank == 0:
                    assert_close(gradients_of(model), plain.gradients(number))
                dist.barrier()
                optimizer.step()
                optimizer.zero_grad()
                plain.step(number)

        in_a_thread(train) if launcher == "the main thread" else train()
        assert_close(model.state_dict(), plain.model.state_dict())

    spawn(rank, 2)


def test_each_step_may_run_in_a_new_thread():
    def rank():
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam, timeout=20)
        for number in range(4):
            in_a_thread(lambda number=number: backward(model, number))
            in_a_thread(optimizer.step)
            optimizer.zero_grad()
            plain.step(number)
        assert_close(model.state_dict(), plain.model.state_dict())

    spawn(rank, 2)


def test_a_thread_may_read_the_state_while_another_trains():
    """Each tensor is whole, and from the end of some step."""

    def rank(rank):
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam, timeout=20)
        stop, seen, history = threading.Event(), [], [plain.model[1][0].weight.detach().clone()]

        def read():
            while not stop.wait(0.001) and rank == 0:
                seen.append(model.state_dict()["1.0.weight"])

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            reading = pool.submit(read)
            try:
                for number in range(30):
                    backward(model, number)
                    optimizer.step()
                    optimizer.zero_grad()
                    history.append(plain.step(number).model[1][0].weight.detach().clone())
            finally:
                stop.set()
            reading.result()
        assert all(any(torch.allclose(weight, past, atol=1e-5) for past in history) for weight in seen)
        return len(seen)

    assert spawn(rank, 2)[0] > 0


def test_a_thread_in_the_middle_of_an_autocast_pass_leaves_no_casts_to_train_on():
    def rank():
        plain, (_, model, optimizer) = Reference(2, autocast=True), prepared(optimizer=adam, precision="bf16-mixed")
        main, halfway, done = threading.current_thread(), threading.Event(), threading.Event()

        def pause(*_):
            if threading.current_thread() is not main:
                halfway.set()
                done.wait(30)

        model[3].register_forward_pre_hook(pause)
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            evaluation = pool.submit(torch.no_grad()(model), batch(99))
            halfway.wait(30)
            for number in range(3):
                backward(model, number)
                assert_close(gradients_of(model), plain.gradients(number))
                for each in (optimizer, plain.optimizer):
                    each.step()
                    each.zero_grad()
            done.set()
            evaluation.result()

    spawn(rank, 2)


def test_a_thread_never_meets_the_masters_that_an_optimizer_which_runs_whole_is_shown():
    def rank():
        _, model, optimizer = prepared(optimizer=lambda model: Whole(model.parameters(), lr=0.1), precision="bf16")
        stop, dtypes = threading.Event(), []

        @torch.no_grad()
        def evaluate():
            while not stop.wait(0.001):
                dtypes.append(model(batch(99)).dtype)

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            evaluation = pool.submit(evaluate)
            try:
                for number in range(20):
                    backward(model, number)
                    optimizer.step()
            finally:
                stop.set()
            evaluation.result()
        assert set(dtypes) == {torch.bfloat16}

    spawn(rank, 2)
