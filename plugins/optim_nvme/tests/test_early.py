"""`overlap="backward"`: updates that are worked out before the step."""

import copy
import logging
import os
import threading

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import zcore
from interrupt_support import adam, batch
from support import prepared, spawn_on_strict_sim, stack
from zcore_optim_nvme import _native_step, _pipeline
from zcore_zoo import conformance, simdevice, spawn

EARLY = {"name": "nvme", "overlap": "backward"}
SHARDS = 8  # of `stack()`

test_conforms = pytest.mark.sample(2)(conformance("offload", EARLY, models="custom_simple_net"))


class Patient(zcore.installed("offload")["nvme"]):
    """Lets a test wait for the early work, which a step would cut short. It counts the kernel's other calls."""

    def __init__(self, **options):
        super().__init__(overlap="backward", **options)
        self.shown, self.thread, self.late = threading.Semaphore(0), None, 0
        for name in ("update_flat", "update_small"):
            setattr(_native_step, name, self._counting(getattr(_native_step, name)))

    def anticipate(self, optimizer, shards):
        self.thread = threading.current_thread()
        try:
            super().anticipate(optimizer, shards)
        finally:
            self.shown.release(len(shards))

    def wait(self):
        assert all(self.shown.acquire(timeout=20) for _ in range(SHARDS))

    def _counting(self, kernel):
        def counted(*arguments):
            self.late += threading.current_thread() is not self.thread
            kernel(*arguments)

        return counted


def backward(model, number, width=8, engine=None):
    """A plain model gets the batches of all ranks."""
    first = next(model.parameters())
    ranks = range(dist.get_world_size()) if type(first) is torch.nn.Parameter else [dist.get_rank()]
    for rank in ranks:
        loss = model(batch(number, rank).repeat(1, width // 8).to(first.device)).float().square().mean() / len(ranks)
        engine.backward(loss) if engine else loss.backward()


def trained(offload, width, **settings):
    """The state after four steps with a clip that does not bite and a falling rate; and the kernel's late calls."""
    engine, model, optimizer = prepared(stack(4, width), adam, offload=offload, unit_size=0, **settings)
    schedule, is_patient = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), isinstance(offload, Patient)
    with engine:
        for step in range(4):
            backward(model, step, width, engine)
            if is_patient and step:
                offload.wait()
                offload.late *= step > 1
            engine.clip_grad_norm_(model, 1e3)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_the_same_bits_with_no_late_update(width, state="fp32", **settings):
    expected = trained({"name": "nvme", "state": state}, width, **settings)
    assert_close(trained(offload := Patient(state=state), width, **settings), expected, rtol=0, atol=0)
    assert offload.late == 0


class OnDisk(zcore.PlacementStrategy):
    def place(self, units, budget):
        return [zcore.UnitPlacement(weights="disk", gradients="disk", optimizer="disk")] * len(units)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {}),
        (3, {}),
        (2, {"precision": "bf16"}),
        (2, {"precision": "fp16", "loss_scale": {"initial": 4}}),
        (1, {"state": "8bit"}),
        (2, {"state": "bf16", "precision": "bf16"}),
        (2, {"placement": OnDisk()}),
        (1, {"placement": OnDisk(), "precision": "bf16"}),
    ],
)
def test_the_whole_update_is_done_before_the_step_with_the_same_bits(ranks, settings, monkeypatch):
    monkeypatch.setattr(_pipeline, "BLOCK", 1 << 20)  # so that a tensor has several pieces
    spawn(lambda: assert_the_same_bits_with_no_late_update(768, **settings), ranks, timeout=120)


@pytest.mark.parametrize("placement", ["device", pytest.param("host", marks=pytest.mark.needs("zcore-gemini"))])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_likewise_on_a_device(placement, precision):
    settings = {"placement": placement, "precision": precision}
    spawn_on_strict_sim(lambda: assert_the_same_bits_with_no_late_update(8, **settings), 2, timeout=120)


def test_a_steady_step_on_a_device_has_no_blocking_copy():
    def rank():
        engine, model, optimizer = prepared(stack(), adam, offload=(offload := Patient()), precision="bf16")
        inputs, copies = batch(0).to("sim"), []
        for step in range(5):
            model(inputs).float().square().sum().backward()
            if step:
                offload.wait()
            engine.clip_grad_norm_(model, 1e3)
            optimizer.step()
            optimizer.zero_grad()
            copies.append(simdevice.counts().blocking_copies)
        assert copies[1] == copies[-1]

    spawn_on_strict_sim(rank, 2, timeout=120)


def start_again(model, optimizer):
    optimizer.zero_grad()
    backward(model, 9)


def reload_with_other_counts(model, optimizer):
    saved = optimizer.state_dict()
    optimizer.load_state_dict(saved | {"state": {k: v | {"step": v["step"] + 5} for k, v in saved["state"].items()}})


SURPRISES = {
    "a clip that bites": lambda model, _: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01),
    "a new rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.1),
    "another option": lambda _, optimizer: optimizer.param_groups[0].update(maximize=True),
    "another batch": lambda model, _: backward(model, 9),
    "other gradients": start_again,
    "an edited gradient": lambda model, _: model[1][0].weight.grad.neg_(),
    "a dropped gradient": lambda model, _: setattr(model[1][0].weight, "grad", None),
    "an edited weight": lambda model, _: model[1][0].weight.data.mul_(2),
    "an edited moment": lambda model, optimizer: optimizer.state[model[1][0].weight]["exp_avg"].add_(1),
    "an edited count": lambda model, optimizer: optimizer.state[model[1][0].weight]["step"].add_(3),
    "loaded state": reload_with_other_counts,
    "cleared state": lambda _, optimizer: optimizer.state.clear(),
    "another optimizer's step": lambda model, _: adam(model).step(),
    "two steps": lambda _, optimizer: optimizer.step(),
}


@pytest.mark.parametrize("settings", [{}, {"placement": OnDisk()}], ids=["in memory", "on disk"])
def test_whatever_comes_between_backward_and_the_step_the_result_is_plain_pytorchs(settings):
    def run(model, optimizer, surprise, wait):
        for step in range(4):
            backward(model, step)
            if step == 1:
                wait()
                surprise(model, optimizer)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"]

    def rank():
        for name, surprise in SURPRISES.items():
            engine, model, optimizer = prepared(stack(), adam, offload=(offload := Patient()), **settings)
            with engine:
                expected = run(plain := stack(), adam(plain), surprise, lambda: None)
                assert_close(run(model, optimizer, surprise, offload.wait), expected, msg=f"{name}: {{}}".format)

    spawn(rank, 2, timeout=180)


def test_a_job_that_always_clips_wastes_one_guess_and_starts_early_again_once_it_stops():
    def rank():
        engine, model, optimizer = prepared(stack(), adam, offload=(offload := Patient()))
        early = []
        for step, most in enumerate([1e-4] * 4 + [1e3] * 3):
            model.state_dict(), optimizer.state_dict()  # which wait for the last update
            before = offload.bytes_written
            backward(model, step)
            if step:
                offload.wait()
            early.append(offload.bytes_written > before)
            engine.clip_grad_norm_(model, most)
            optimizer.step()
            optimizer.zero_grad()
        assert early == [False, True, False, False, False, True, True]

    spawn(rank, 1, timeout=60)


@pytest.mark.parametrize("most", [1e3, 1e-4], ids=["right", "wrong"])
def test_the_report_counts_the_early_traffic(most):
    def rank():
        engine, model, optimizer = prepared(stack(4, 1024), adam, offload=(offload := Patient()))
        for step in range(2):
            model.state_dict()
            before = offload.bytes_read, offload.bytes_written
            backward(model, step, 1024)
            if step:
                offload.wait()
            engine.clip_grad_norm_(model, most)
            optimizer.step()
            optimizer.zero_grad()
        model.state_dict()
        moved = engine.report()["bytes"]
        assert (moved["from disk"], moved["to disk"]) == (
            offload.bytes_read - before[0],
            offload.bytes_written - before[1],
        )

    spawn(rank, 1, timeout=60)


def test_the_file_grows_by_one_copy_of_the_weights_and_moments():
    def rank():
        _, model, optimizer = prepared(stack(4, 1024), adam, offload=(offload := Patient()))
        file, weights = offload._disk.file, sum(parameter.nbytes for parameter in model.parameters())
        reserved = file.size
        for step in range(8):
            backward(model, step, 1024)
            if step:
                offload.wait()
            optimizer.step()
            optimizer.zero_grad()
        assert file.size - reserved == pytest.approx(3 * weights, abs=1 << 20)

    spawn(rank, 1, timeout=60)


def test_with_no_room_for_all_of_the_copy_it_takes_none_and_warns_once(caplog, tmp_path):
    def run(model, optimizer):
        for step in range(3):
            backward(model, step, 1024)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    def rank():
        engine, model, optimizer = prepared(stack(4, 1024), adam, offload=EARLY | {"dir": tmp_path})
        size = engine.offload._disk.file.size
        os.fstatvfs = lambda _: os.statvfs_result((1, 1, 0, 0, 30_000_000, 0, 0, 0, 0, 0))
        with caplog.at_level(logging.WARNING, "zcore"):
            assert_close(run(model, optimizer), run(plain := stack(4, 1024), adam(plain)))
        assert [
            f"needs {zcore.format_size(3 * 4 * 4 * 1025 * 1024)} more in {tmp_path}" in each for each in caplog.messages
        ] == [True]
        assert engine.offload._disk.file.size == size

    spawn(rank, 1, timeout=60)


@pytest.mark.parametrize("spelling", ["Backward", " BACKWARD "])
def test_letter_case_does_not_matter(spelling):
    assert zcore.installed("offload")["nvme"](overlap=spelling).anticipates


def test_the_host_has_no_room_for_it_and_says_so():
    with pytest.raises(zcore.ZcoreError, match='"backward" needs the offload "nvme"'):
        zcore.installed("offload")["host"](overlap="backward")


def share_values(model, optimizer):
    model[2][0].weight.data = model[1][0].weight.data


def share_a_moment(model, optimizer):
    optimizer.state[model[2][0].weight]["exp_avg"] = optimizer.state[model[1][0].weight]["exp_avg"]


def list_twice(model, optimizer):
    optimizer.param_groups[0]["params"].append(model[1][0].weight)


@pytest.mark.parametrize("share", [share_values, share_a_moment, list_twice])
@pytest.mark.parametrize("overlap", [False, True, "backward"])
def test_parameters_that_share_a_slot_are_updated_one_after_the_other(overlap, share):
    def run(model, optimizer, wait=lambda: None):
        for step in range(4):
            backward(model, step)
            if step:
                wait()
            optimizer.step()
            optimizer.zero_grad()
            if not step:
                share(model, optimizer)
        return model.state_dict()

    def rank():
        offload = Patient() if overlap == "backward" else {"name": "nvme", "overlap": overlap}
        _, model, optimizer = prepared(stack(), adam, offload=offload, placement=OnDisk())
        wait = offload.wait if overlap == "backward" else lambda: None
        assert_close(run(model, optimizer, wait), run(plain := stack(), adam(plain)))

    spawn(rank, 2, timeout=60)
