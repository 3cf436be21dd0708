"""The update's copies on a device, and `overlap`."""

import errno
import functools
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from support import prepared, spawn_on_sim, spawn_on_strict_sim, stack, train
from zcore_optim_nvme import HybridAdam, _native_step, _pipeline
from zcore_zoo import compare, conformance, model_zoo, simdevice, spawn

HOST, NVME = ({"name": name, "overlap": True} for name in ("host", "nvme"))
ADAMW = functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3)

test_conforms = pytest.mark.sample(3)(conformance("offload", HOST, models="custom_simple_net"))
test_conforms_on_a_device = pytest.mark.sample(1)(conformance("offload", NVME, models="nested_model", device="sim"))


def adam(model):
    return ADAMW(model.parameters())


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        models = [name for name, entry in model_zoo.items() if "model" in entry.tags]
        metafunc.parametrize(("index", "entry"), list(enumerate(models)), ids=models)


@pytest.mark.slow
@pytest.mark.sample(3)
def test_a_model_trains_as_plain_pytorch(index, entry):
    """The reference is on the same kernel, since a master's last bit can decide how it rounds to fp16."""
    settings = {"offload": (HOST, NVME)[index % 2], "precision": ("fp32", "bf16", "fp16")[index % 3]}
    settings["optimizer"] = functools.partial(HybridAdam, lr=0.01, eps=1e-3, weight_decay=0.01)
    model_zoo[entry].preload()
    spawn(lambda: compare(entry, **settings), 1 if "moe" in model_zoo[entry].tags else 2)


@pytest.mark.slow(keep=2)
@pytest.mark.sample(8)
@pytest.mark.parametrize("offload", ["host", HOST, "nvme", NVME], ids=["host", "host-overlap", "nvme", "nvme-overlap"])
@pytest.mark.parametrize("placement", ["device", pytest.param("host", marks=pytest.mark.needs("zcore-gemini"))])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_steady_clipped_step_has_no_blocking_copy(offload, placement, precision):
    def rank(rank):
        engine, model, optimizer = prepared(stack(), adam, offload=offload, placement=placement, precision=precision)
        batch, copies = torch.linspace(-1, rank, 8, device="sim"), []
        for _ in range(5):
            model(batch).float().square().sum().backward()
            engine.clip_grad_norm_(model, 0.01)
            optimizer.step()
            optimizer.zero_grad()
            copies.append(simdevice.counts().blocking_copies)
        assert copies[1] == copies[-1]

    spawn_on_strict_sim(rank, 2)


@pytest.mark.parametrize(
    ("placement", "expected"), [("device", 1), pytest.param("host", 0, marks=pytest.mark.needs("zcore-gemini"))]
)
def test_the_check_for_overflow_copies_once_and_only_from_the_device(placement, expected):
    def rank(rank):
        settings = {"offload": "host", "placement": placement, "precision": "fp16", "loss_scale": {"initial": 4}}
        engine, model, optimizer = prepared(stack(), adam, **settings)
        batch = torch.linspace(-1, rank, 8, device="sim")
        for _ in range(3):
            before = simdevice.counts()
            engine.backward(model(batch).float().square().sum())
            engine.clip_grad_norm_(model, 0.01)
            optimizer.step()
            optimizer.zero_grad()
        return simdevice.counts().since(before).blocking_copies, engine.skipped_steps

    assert spawn_on_strict_sim(rank, 2) == [(expected, 0)] * 2


@pytest.mark.needs("zcore-gemini")
@pytest.mark.parametrize(("clips", "expected"), [(1, 0), (2, 1)])
def test_gradients_on_the_host_fetch_a_clips_factor_once_and_only_if_they_need_it(clips, expected):
    def rank(rank):
        engine, model, optimizer = prepared(stack(), adam, offload="host", placement="host")
        batch = torch.linspace(-1, rank, 8, device="sim")
        for _ in range(3):
            before = simdevice.counts()
            model(batch).square().sum().backward()
            for _ in range(clips):
                engine.clip_grad_norm_(model, 0.01)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return simdevice.counts().since(before).blocking_copies

    assert spawn_on_strict_sim(rank, 2) == [expected] * 2


@pytest.mark.parametrize(("offload", "ranks"), [("host", 2), (HOST, 2), (HOST, 1)], ids=["2", "overlap-2", "overlap-1"])
def test_tensors_of_many_pieces_cross_a_late_device_intact(offload, ranks, monkeypatch):
    monkeypatch.setattr(_pipeline, "_STAGED_BLOCK", 40)
    spawn_on_strict_sim(lambda: compare("accumulate_and_clip", optimizer=ADAMW, device="sim", offload=offload), ranks)


@pytest.mark.parametrize("offload", [HOST, NVME], ids=["host", "nvme"])
def test_a_step_keeps_the_options_of_its_call_and_the_state_waits_for_it(offload, monkeypatch):
    def run(model, optimizer, may_go):
        for step in range(3):
            may_go.clear()
            train(model, optimizer)
            optimizer.param_groups[0]["lr"] *= 10
            assert all(state["step"] == step + 1 for state in optimizer.state.values())
            threading.Timer(0.05, may_go.set).start()
            yield [state["exp_avg"].cpu().clone() for state in optimizer.state.values()], model.state_dict()

    def rank():
        may_go, kernel = threading.Event(), _native_step.update_flat
        monkeypatch.setattr(_native_step, "update_flat", lambda *given: may_go.wait() and kernel(*given))
        plain, (_, model, optimizer) = stack(), prepared(stack(), adam, offload=offload)
        for pair in zip(run(model, optimizer, may_go), run(plain, adam(plain), threading.Event()), strict=True):
            assert_close(*pair)

    spawn_on_sim(rank, 2, timeout=60)


def test_a_fault_of_the_disk_reaches_every_rank_and_nothing_can_be_saved(tmp_path):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rank(rank):
        _, model, optimizer = prepared(stack(2, 64), adam, offload=NVME | {"dir": tmp_path})
        if rank == 1:
            os.pwritev = full
        with pytest.raises(zcore.ZcoreError, match=f"{tmp_path} .*No space left"):
            train(model, optimizer, steps=2, width=64)
        with pytest.raises(zcore.ZcoreError, match="half-applied"):
            optimizer.state_dict()
        dist.barrier()

    spawn(rank, 2, timeout=60)


def test_an_evaluation_raises_a_fault_that_came_after_its_weights_were_updated(tmp_path):
    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def rank():
        engine, model, optimizer = prepared(stack(2, 64), adam, offload=NVME | {"dir": tmp_path})
        os.pwritev = full
        train(model, optimizer, width=64)
        with pytest.raises(zcore.ZcoreError, match="No space left"):
            engine.save(tmp_path / "checkpoint", model=model)  # which waits for all of the update
        with torch.no_grad(), pytest.raises(zcore.ZcoreError, match="No space left"):
            model(torch.ones(64))

    spawn(rank, 1, timeout=60)


@pytest.mark.parametrize("name", ["host", "nvme"])
def test_overlap_must_be_true_or_false(name):
    with pytest.raises(zcore.ZcoreError, match=f'offload "{name}": overlap=2 is not valid'):
        zcore.installed("offload")[name](overlap=2)
