"""Each rank holds its share of what the stage shards, and a window. Bytes are counted, never sampled."""

import gc
import os
import threading
import time

import pytest
import torch
from torch import nn

import zcore
from support import Evicting, prepared, spawn_on_sim, stack, train
from zcore_zoo import live_bytes, simdevice, spawn

LAYERS, WIDTH = 48, 96
LAYER = (WIDTH + 1) * WIDTH * 4
MODEL = LAYERS * LAYER
WINDOW = 10 * LAYER  # units that are resident or in flight, with their gradients and buffers


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], foreach=False)


def peak_of(action):
    simdevice.reset_peak()
    action()
    return simdevice.peak()


def backward(model):
    model(torch.ones(1, WIDTH, device="sim")).float().sum().backward()


@pytest.mark.slow(keep=1)
@pytest.mark.sample(4)
@pytest.mark.parametrize(("world", "sharding"), [(2, "bucket"), (3, "tensor")])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_rank_holds_its_share_and_a_window(stage, precision, world, sharding):
    low = 1 if precision == "fp32" else 0.5
    weights = MODEL * low / (world if stage == 3 else 1)
    gradients = MODEL / world
    state = MODEL / world * (2 if precision == "fp32" else 3)

    def rank():
        settings = {"stage": stage, "precision": precision, "sharding": sharding, "unit_size": 0}
        engine, model, optimizer = prepared(stack(LAYERS, WIDTH), adam, **settings)
        train(model, optimizer, width=WIDTH)
        loss = model(torch.ones(1, WIDTH, device="sim")).float().sum()
        assert simdevice.used() <= weights + state + WINDOW
        ceiling = weights + state + (MODEL * low if stage == 1 else gradients) + WINDOW
        assert peak_of(loss.backward) <= ceiling
        del loss
        assert peak_of(lambda: engine.clip_grad_norm_(model, 1.0)) <= ceiling
        assert (
            peak_of(lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)) <= weights + state + gradients + WINDOW
        )
        assert peak_of(optimizer.step) <= weights + state + gradients + WINDOW
        assert simdevice.used() == pytest.approx(weights + state + gradients, rel=0.002)

    spawn_on_sim(rank, world)


@pytest.mark.parametrize("grad", [True, False])
def test_autocast_keeps_no_whole_copies(grad):
    def rank():
        _, model, _ = prepared(stack(LAYERS, WIDTH), unit_size=0)
        with torch.autocast("sim", torch.bfloat16), torch.set_grad_enabled(grad):
            assert peak_of(lambda: model(torch.ones(1, WIDTH, device="sim"))) <= MODEL / 2 + WINDOW

    spawn_on_sim(rank, 2)


def test_under_init_no_rank_holds_the_whole_model():
    def rank():
        engine = zcore.launch(unit_size=0)
        with engine.init(), torch.device("sim"):
            model = stack(LAYERS, WIDTH)
            model.apply(lambda module: isinstance(module, nn.Linear) and nn.init.orthogonal_(module.weight).sum())
        assert simdevice.peak() <= MODEL / 3 + WINDOW
        assert peak_of(lambda: engine.prepare(model)) <= MODEL / 3 + WINDOW

    spawn_on_sim(rank, 3)


@pytest.mark.parametrize("optimizer", [torch.optim.Muon, torch.optim.Adafactor])
def test_a_per_tensor_optimizer_has_few_tensors_whole_at_once(optimizer):
    def rank():
        build = lambda model: optimizer([p for p in model.parameters() if p.dim() == 2])  # noqa: E731
        _, model, own = prepared(stack(LAYERS, WIDTH), build, unit_size=0)
        backward(model)
        state = MODEL / 2 if optimizer is torch.optim.Muon else LAYERS * WIDTH * 4
        assert peak_of(own.step) <= MODEL / 2 + MODEL / 2 + state + WINDOW

    spawn_on_sim(rank, 2)


def test_frozen_weights_have_no_master_gradient_or_state():
    def rank():
        model = stack(LAYERS, WIDTH).requires_grad_(False)
        model[0].requires_grad_()
        _, model, optimizer = prepared(model, adam, precision="bf16")
        backward(model)
        optimizer.step()
        assert simdevice.used() == MODEL / 2 / 2 + 4 * LAYER / 2

    spawn_on_sim(rank, 2)


def test_gathered_keeps_the_weights_whole_only_meanwhile():
    def rank():
        engine, model, _ = prepared(stack(LAYERS, WIDTH))
        with engine.gathered(model), torch.no_grad():
            model(torch.ones(WIDTH, device="sim"))
            assert simdevice.used() == MODEL / 2 + MODEL
        assert simdevice.used() == MODEL / 2

    spawn_on_sim(rank, 2)


def test_host_buffers_stay_within_a_window_when_no_two_sizes_are_alike():
    def rank():
        before = live_bytes()
        model = nn.Sequential(*(nn.Linear(256 + n, 257 + n) for n in range(LAYERS)))
        sizes = [layer.weight.nbytes + layer.bias.nbytes for layer in model]
        _, model, optimizer = prepared(model, adam, unit_size=0)
        train(model, optimizer, steps=3, width=256)
        assert live_bytes() - before <= 4 * sum(sizes) / 2 + 10 * max(sizes)

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("settings", [{"stage": 3, "precision": "bf16", "offload": "host"}, {"stage": 1}], ids=str)
def test_memory_is_flat_over_200_steps(settings):
    def rank():
        _, model, optimizer = prepared(stack(2), adam, **settings)
        counts = []
        for steps in (10, 200):
            train(model, optimizer, steps)
            counts.append((live_bytes(), len(gc.get_objects())))
        assert counts[1][0] == counts[0][0]
        assert counts[1][1] - counts[0][1] < 100  # not even one object for each step

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("how", ["close", "drop"])
def test_memory_threads_and_files_are_given_back(how, stage):
    def resources():
        return live_bytes(), threading.active_count(), len(os.listdir("/dev/fd"))

    def rank():
        before = resources()
        engine, model, optimizer = prepared(stack(4, 256), adam, stage=stage, precision="bf16")
        train(model, optimizer, steps=2, width=256)
        if how == "close":
            engine.close()
            engine.close()
        else:
            del engine, model, optimizer
        deadline = time.monotonic() + 20  # a dropped engine leaves in a thread, once the other rank has too
        while how == "drop" and resources() != before and time.monotonic() < deadline:
            time.sleep(0.05)
        assert resources() == before

    spawn(rank, 2)


def test_a_model_that_cannot_fit_is_refused_and_left_whole():
    def rank(rank):
        model = stack(4, 256)
        with pytest.raises(zcore.ZcoreError, match=r"device_memory=1MB is too small: .* optimizer state 1.053MB"):
            prepared(model, adam, device_memory="1GB" if rank else "1MB")
        assert all(type(parameter) is nn.Parameter for parameter in model.parameters())

    spawn(rank, 2)


def test_a_state_dict_beyond_host_memory_is_refused():
    def rank():
        _, model, _ = prepared(stack(8, 256), lambda model: None, host_memory="2MB")
        with pytest.raises(zcore.ZcoreError, match=r"state_dict\(\) needs 2.105MB .* host_memory=2MB. Use engine.save"):
            model.state_dict()
        assert model[0].state_dict()["0.weight"].shape == (256, 256)

    spawn(rank, 3)


@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("twist", ["two forwards", "an unused parameter in every unit"])
def test_gradients_do_not_pile_up_whole(twist, stage):
    def rank():
        model = stack(LAYERS, WIDTH)
        for layer in model if twist != "two forwards" else ():
            layer[0].spare = nn.Parameter(torch.ones(1))
        prepared(model, stage=stage, unit_size=0)
        for _ in range(2):
            loss = sum(model(torch.ones(1, WIDTH, device="sim")).sum() for _ in range(1 + (twist == "two forwards")))
            activations = 2 * LAYERS * WIDTH * 4
            assert peak_of(loss.backward) <= MODEL / (3 if stage == 3 else 1) + MODEL / 3 + activations + WINDOW

    spawn_on_sim(rank, 3)


class KeptWhole(Evicting):
    def place(self, units, budget):
        return [zcore.UnitPlacement(keep_gathered=True)] * len(units)


def test_evicting_whole_weights_on_the_host_gives_their_memory_back():
    def rank():
        placement = KeptWhole()
        _, model, optimizer = prepared(stack(2, 512), placement=placement, unit_size=0, host_memory="4GB")
        train(model, optimizer, width=512)
        placement.memory.release()
        before = live_bytes()
        placement.memory.evict(0, "gathered", "device")
        assert before - live_bytes() == 513 * 512 * 4 // 2

    spawn(rank, 2)
