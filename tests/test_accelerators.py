"""What a machine with several GPUs and NCCL does to an engine, on the strict simulated device."""

import functools
import io
import math
import os
import sys
import time
import types

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from support import ROOT, Capacities, prepared, run, sgd, spawn_on_strict_sim, stack, torchrun, train
from zcore._runtime.control.server import Server
from zcore_shard_bucket import BucketTensorShardStrategy
from zcore_shard_tensor import TensorShardStrategy
from zcore_zoo import compare, simdevice, spawn


def batch(rank, step=0):
    return torch.randn(2, 8, generator=torch.Generator().manual_seed(100 * step + rank))


def backward(model, rank, step=0):
    loss = model(batch(rank, step).to(next(model.parameters()).device)).square().mean()
    loss.backward()
    return loss.detach()


def plain_backward(model, ranks, step=0):
    (sum(model(batch(rank, step)).square().mean() for rank in range(ranks)) / ranks).backward()


def spawn_seeing(devices, fn, world_size):
    simdevice.build()
    return spawn(fn, world_size, setup=lambda rank: simdevice.install(devices=devices(rank), strict=True))


# Which device a rank has


@pytest.mark.parametrize("settings", [{}, {"placement": "host", "offload": "host", "precision": "bf16"}], ids=str)
def test_ranks_that_share_a_device_train_over_gloo(settings):
    spawn_seeing(lambda rank: [0], lambda: compare("accumulate_and_clip", device="sim", timeout=30, **settings), 2)


def test_ranks_that_share_a_device_are_told_so_where_gloo_cannot_serve_it():
    def rank():
        dist.Backend.backend_capability["gloo"].remove("sim")
        with pytest.raises(zcore.ZcoreError, match=r"One sim device is shared by ranks 0, 2\. simccl refuses that"):
            zcore.launch()

    spawn_seeing(lambda rank: [0, 1], rank, 3)


@pytest.mark.parametrize(
    ("devices", "shares"),
    [(lambda rank: [rank], [1, 1, 1]), (lambda rank: [0, 1], [2, 1, 2]), (lambda rank: [7], [3, 3, 3])],
    ids=["each sees its own", "all see two", "all see one"],
)
def test_a_device_is_divided_among_the_ranks_that_are_on_it(devices, shares):
    def rank():
        simdevice.set_capacity(6000)
        return zcore.launch(placement=Capacities()).placement.seen["device"]

    assert spawn_seeing(devices, rank, 3) == [6000 // share for share in shares]


@pytest.mark.parametrize("how", ["close", "barrier"])
def test_a_rank_on_another_index_than_0_settles_gradients_from_its_threads(how):
    def rank(rank):
        reference, (engine, model, _) = stack(), prepared(stage=1, timeout=20)
        backward(model, rank)
        if rank == 0:
            time.sleep(0.2)
            plain_backward(reference, 2)
            assert_close(model[1][0].weight.grad.cpu(), reference[1][0].weight.grad)
        engine.close() if how == "close" else dist.barrier()

    spawn_on_strict_sim(rank, 2)


@pytest.mark.parametrize(("always_send", "collectives"), [(False, 0), (True, 2)])
def test_a_lone_rank_sends_to_itself_only_if_it_is_told_to(always_send, collectives):
    def rank():
        strategy, tensor = BucketTensorShardStrategy(always_send=always_send), zcore.ShardedTensor(batch(0).to("sim"))
        strategy.reduce([tensor])
        strategy.gather([tensor])
        assert_close(tensor.payload.cpu(), batch(0))
        return simdevice.counts().collectives

    assert spawn_on_strict_sim(rank, 1) == [collectives]


# Collectives that hold up a stream and not the host

STOPS = {
    "float": float,
    "item": lambda loss: loss.item(),
    "format": lambda loss: f"{loss:.3f}",
    "synchronize": lambda loss: torch.accelerator.synchronize(),
    "object": lambda loss: dist.all_gather_object([None, None], "text"),
    "nothing": lambda loss: None,
}


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("stop", STOPS)
def test_one_rank_may_read_gradients_wherever_the_other_stops_for_its_collective(stop, stage):
    def rank(rank):
        reference, (_, model, optimizer) = stack(), prepared(stage=stage, timeout=20)
        own = sgd(reference)
        for step in range(4):  # two micro-batches to a step, and each reading has exactly those so far
            loss = backward(model, rank, step)
            plain_backward(reference, 2, step)
            if rank == step // 2:
                assert_close(model[1][0].weight.grad.cpu(), reference[1][0].weight.grad)
            if stop != "object":
                dist.all_reduce(loss)
            STOPS[stop](loss)
            for each in (optimizer, own) if step % 2 else ():
                each.step()
                each.zero_grad()
        assert_close(model.state_dict(), reference.state_dict())

    spawn_on_strict_sim(rank, 2, backend="simccl", timeout=60)


@pytest.mark.parametrize("loner", [0, 1])
def test_one_rank_may_evaluate_while_the_other_runs_on_past_a_collective(loner):
    def rank(rank):
        reference, (_, model, _) = stack(), prepared(timeout=20)
        with torch.no_grad():
            for turn in range(2):
                if turn or rank == loner:
                    assert_close(model(batch(rank).to("sim")).cpu(), reference(batch(rank)))
                dist.all_reduce(torch.ones(1, device="sim"))

    spawn_on_strict_sim(rank, 2, timeout=60)


@pytest.mark.slow
def test_a_rank_that_never_starts_a_collective_is_named():
    def rank(rank):
        _, model, _ = prepared(timeout=2)
        if rank == 0:
            dist.all_reduce(x := torch.ones(8, device="sim"))
            with pytest.raises(zcore.ZcoreError, match=r"collective, but rank 1 did not start it .* is at .*\.py:\d+"):
                model(x)
        store = dist.group.WORLD.get_group_store()
        store.set("done", "") if rank == 0 else store.wait(["done"])

    spawn_on_strict_sim(rank, 2, timeout=60)


@pytest.mark.slow
def test_a_collective_that_one_rank_queues_before_a_step_is_an_error_and_not_a_deadlock():
    def rank(rank):
        engine, model, _ = prepared()
        backward(model, rank)
        if rank == 0:
            dist.all_reduce(torch.ones(1, device="sim"))
        wanted = (
            "but rank 1 raised" if rank == 0 else r"out of step: .* rank 0 is at .* has queued a torch\.distributed"
        )
        with pytest.raises(zcore.ZcoreError, match=wanted), engine:
            engine.clip_grad_norm_(model, 1.0)

    spawn_on_strict_sim(rank, 2, timeout=60)


def test_no_thread_sleeps_while_one_rank_logs_a_loss():
    """Rank 0 asks the absent where they are, and can go to its own meeting only when it has their answers."""

    def rank(rank):
        _, model, optimizer = prepared(timeout=20)
        sleep, sleeps = time.sleep, []
        time.sleep = lambda seconds: (sleeps.append(seconds), sleep(seconds))

        for step in range(2):
            dist.all_reduce(backward(model, rank, step).cpu())
            if rank == 1:
                loss = types.SimpleNamespace(item=functools.partial(sleep, 0.3))  # from a device that is still at work
                loss.item()
            optimizer.step()
        return sleeps

    assert spawn_on_strict_sim(rank, 2) == [[], []]


@pytest.mark.parametrize(
    "settings", [{"stage": 1}, {"stage": 3}, {"stage": 1, "precision": "fp16", "reduce_dtype": "bf16"}], ids=str
)
def test_a_rank_that_waits_in_a_collective_launches_no_kernel_to_serve_another(settings):
    def rank(rank):
        model = stack()
        engine, model, optimizer = prepared(model, lambda model: torch.optim.Adafactor(model.parameters()), **settings)
        token = torch.ones(1, device="sim")

        def accumulate():
            engine.backward(model(batch(rank).to("sim")).float().square().mean() / 100)

        accumulate()
        optimizer.step()
        accumulate()
        engine.clip_grad_norm_(model, 1e-6)  # which leaves the shards with a factor on the device
        launched = []
        for _ in range(2):
            before = simdevice.counts()
            if rank == 0:
                assert all(parameter.grad.cpu().isfinite().all() for parameter in model.parameters())
                assert len(optimizer.state_dict()["state"]) == len(model.state_dict()) == 8
            dist.all_reduce(token)
            torch.accelerator.synchronize()
            launched.append(simdevice.counts().since(before).operators)
            accumulate()
        optimizer.step()
        return launched

    assert spawn_on_strict_sim(rank, 2, timeout=60)[1] == [0, 0]


def test_a_shard_that_a_deputy_made_outlives_the_step_that_reads_it():
    def rank(rank):
        model = torch.nn.Linear(3, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        _, model, optimizer = prepared(model, lambda model: torch.optim.SGD(model.parameters(), lr=1))
        for _ in range(3):
            if rank == 1:
                model(torch.ones(3, device="sim")).backward()
                assert model.weight.grad.tolist() == [[0.5] * 3]
            token = torch.ones(1, device="sim")
            dist.all_reduce(token)
            assert token.item() == 2
            optimizer.step()
            optimizer.zero_grad()
        return model.weight.tolist()

    assert spawn_on_strict_sim(rank, 2, timeout=60) == [[[-1.5] * 3]] * 2


@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_may_train_on_other_streams_than_it_was_prepared_on(stage):
    def rank():
        plain = stack()
        train(plain, sgd(plain), steps=3)
        _, model, optimizer = prepared(stage=stage)
        for _ in range(3):
            torch.accelerator.synchronize()
            with torch.Stream("sim"):
                train(model, optimizer)
        torch.accelerator.synchronize()
        assert_close(model.state_dict(), plain.state_dict(), check_device=False)

    spawn_on_strict_sim(rank, 2, timeout=60)


# After an error

FAILING_JOB = """
import os, sys, time, torch, torch.distributed as dist, zcore
from support import prepared, train
from zcore_zoo import simdevice

simdevice.install(devices=[0, 1], strict=True)
engine, model, optimizer = prepared(timeout=600)
train(model, optimizer)
if engine.rank == 0:
    model[1].register_forward_hook(lambda *_: time.sleep(600))
elif sys.argv[1] == "its own":
    dist.all_reduce(torch.ones(1, device="sim"))
    raise ValueError("bad batch")
model(torch.ones(8, device="sim"))
raise ValueError("bad batch")
"""


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("unfinished", ["the engine's", "its own"])
def test_a_rank_that_fails_exits_though_its_collectives_are_unfinished(unfinished, tmp_path):
    """The other rank is busy for ten minutes, and torchrun ends it only once this one has gone."""
    simdevice.build()
    (tmp_path / "job.py").write_text(FAILING_JOB)
    done = run(
        ["timeout", 120, *torchrun(tmp_path / "job.py", unfinished)],
        env={"PYTHONPATH": str(ROOT / "tests")},
        check=False,
    )
    assert done.returncode == 1 and "ValueError: bad batch" in done.stderr, done.stderr


class Failing(TensorShardStrategy):
    gathers_left = math.inf

    def start_gather(self, tensors, group, empty):
        self.gathers_left -= 1
        if self.gathers_left < 0:
            raise OSError("a faulty link")
        return super().start_gather(tensors, group, empty)


def test_after_a_failure_the_last_steps_weights_can_be_read_and_the_engine_closes():
    """Rank 0 fails with gathers on its stream that rank 1 never joins."""

    def rank(rank):
        reference, (engine, model, optimizer) = stack(8), prepared(stack(8), sharding=Failing(), unit_size=0)
        backward(model, rank)
        optimizer.step()
        plain_backward(reference, 2)
        sgd(reference).step()
        store = dist.group.WORLD.get_group_store()
        if rank == 1:
            model[0].register_forward_hook(lambda *_: (store.wait(["closed"]), sys.exit()))
            with pytest.raises(SystemExit):
                model(torch.ones(8, device="sim"))
            return
        engine.sharding.gathers_left = 5
        with pytest.raises(OSError, match="a faulty link"):
            model(torch.ones(8, device="sim"))
        for index in reversed(range(8)):
            assert_close(model[index][0].weight.detach().cpu(), reference[index][0].weight)
        assert_close(model.state_dict(), reference.state_dict())
        engine.close()
        store.set("closed", "")

    spawn_on_strict_sim(rank, 2, timeout=60)


def test_a_rank_that_fails_frees_the_others_from_a_collective_on_the_host():
    class FailingToShard(TensorShardStrategy):
        def shard(self, tensors, group=None):
            if dist.get_rank() == 0:
                raise OSError("a faulty link")
            dist.broadcast(torch.ones(1), group=group, group_src=0)

    def rank(rank):
        engine, store = zcore.launch(sharding=FailingToShard()), dist.group.WORLD.get_group_store()
        with pytest.raises(zcore.ZcoreError if rank else OSError, match="a faulty link"):
            engine.prepare(stack())
        store.set("freed", "") if rank else store.wait(["freed"])

    spawn_on_strict_sim(rank, 2, timeout=60)


def test_one_engines_budget_does_not_become_anothers_or_outlive_it():
    def rank():
        simdevice.set_capacity(10**8)
        os.environ["LOCAL_RANK"] = "-1"
        first = zcore.launch(device_memory="2MB")
        assert zcore.launch(placement=Capacities()).placement.seen["device"] == 10**8
        second = zcore.launch(placement="auto")
        first.close()
        second.close()
        return torch.sim.get_per_process_memory_fraction()

    assert spawn_on_strict_sim(rank, 1) == [1.0]


# capturable=True


def test_a_counter_on_the_device_advances_while_the_state_is_on_the_host():
    class Counting(torch.optim.SGD):
        zcore_update = "elementwise"

        def step(self):
            self.param_groups[0]["count"] += 1
            super().step()

    def rank(rank):
        def optimizer_of(model):
            return Counting([{"params": model.parameters(), "count": torch.zeros((), device="sim")}], lr=0.1)

        _, model, optimizer = prepared(None, optimizer_of, offload="host")
        for step in range(3):
            backward(model, rank, step)
            optimizer.step()
        return optimizer.param_groups[0]["count"].item()

    assert spawn_on_strict_sim(rank, 2) == [3, 3]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "settings",
    [{"offload": "host"}, {"offload": "nvme"}, {"placement": {"name": "static", "optimizer": 0.5}, "unit_size": 0}],
    ids=["host", "disk", "half on the device"],
)
@pytest.mark.parametrize(
    ("kind", "options"),
    [("AdamW", {}), ("Adam", {"amsgrad": True, "foreach": True}), ("NAdam", {}), ("RMSprop", {"momentum": 0.5})],
)
def test_a_capturable_optimizer_steps_on_the_host_too(kind, options, settings):
    def rank(rank):
        def optimizer_of(model):
            rate = torch.tensor(0.01, device="sim") if kind != "RMSprop" else 0.01
            return getattr(torch.optim, kind)(model.parameters(), lr=rate, eps=1e-3, capturable=True, **options)

        reference, (_, model, optimizer) = stack(), prepared(None, optimizer_of, **settings)
        own = getattr(torch.optim, kind)(reference.parameters(), lr=0.01, eps=1e-3, **options)
        schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, own)]
        for step in range(3):
            backward(model, rank, step)
            plain_backward(reference, 2, step)
            for each in (optimizer, own, *schedulers):
                each.step()
            model.zero_grad()
            reference.zero_grad()
        assert optimizer.param_groups[0]["capturable"] is True
        assert_close(model.state_dict(), reference.state_dict())

    spawn_on_strict_sim(rank, 2)


def test_rank_zero_may_wait_for_the_device_with_the_gil_held_right_after_a_meeting(monkeypatch):
    """A thread of rank 0's has yet to tell the others, as on a busy machine."""

    def slowly(*arguments):
        time.sleep(0.05)
        send(*arguments)

    def rank():
        _, model, _ = prepared(timeout=20)
        monkeypatch.setattr(Server, "_send", slowly)
        torch.save(model[0][0].weight, saved := io.BytesIO())
        assert_close(torch.load(io.BytesIO(saved.getvalue())).cpu(), stack()[0][0].weight)

    send = Server._send
    spawn_on_strict_sim(rank, 2, timeout=15)


def test_a_rank_that_reads_from_inside_a_step_is_served_by_one_that_has_queued_all_of_it():
    """A weight's new layout makes the step read its momentum whole, and broadcast that."""

    class Late(zcore.Observer):
        def begin(self, activity):
            time.sleep(0.5 * (activity.kind == "served" and "momentum" in activity.name and dist.get_rank() == 0))

    def run(model, optimizer):
        train(model, optimizer)
        model[0][0].weight.data = model[0][0].weight.data.T.contiguous().T
        train(model, optimizer)
        return model.state_dict()

    def rank():
        _, model, optimizer = prepared(observers=[Late()], timeout=10)
        assert_close(run(model, optimizer), run(plain := stack(), sgd(plain)))

    spawn_on_strict_sim(rank, 2)
