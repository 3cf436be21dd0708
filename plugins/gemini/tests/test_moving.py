"""Saved tensors that move to the host and come back, also beside the user's own checkpointing and hooks."""

import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import zcore
from activation_support import HIDDEN, WIDTH, Block, batch, compare, net, train, ways
from support import guide, prepared, sgd, spawn_on_sim
from zcore_zoo import simdevice, spawn


class Viewed(nn.Module):
    """It saves one storage three times, by two views."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return torch.cat([x[:, :8] * x[:, 8:], x[:, 8:] * self.scale], dim=1).clamp(-1, 1).detach() + x * self.scale


def test_a_storage_moves_once_from_and_to_pinned_memory_and_the_host_never_waits_for_a_copy():
    def rank():
        layers = 32
        engine, model, optimizer = prepared(net(Viewed, layers), activations="auto", device_memory=16 * HIDDEN)
        x = batch(0, device="sim")
        for _ in range(2):
            before, moved = simdevice.counts(), simdevice.moved()
            model(x).sum().backward()
            after, moved = simdevice.counts(), simdevice.moved() - moved
            optimizer.step()
        assert after.blocking_copies == before.blocking_copies
        assert (layers - 16) * HIDDEN < ways(engine)["moved to host"] <= layers * HIDDEN
        assert moved == 2 * ways(engine)["moved to host"]

    spawn_on_sim(rank, 1)


def test_they_come_back_before_backward_needs_them():
    def rank():
        layers, uploads = 32, []
        _, model, _ = prepared(net(Viewed, layers), activations="auto", device_memory=24 * HIDDEN)
        model[0].register_full_backward_pre_hook(lambda *_: uploads.append(simdevice.moved()))
        loss = model(batch(0, device="sim").requires_grad_()).sum()
        downloads = simdevice.moved()
        loss.backward()
        assert downloads > 0 and uploads == [simdevice.moved()]

    spawn_on_sim(rank, 1)


class Repeating(nn.Sequential):
    """It saves one tensor of 20 times its input, which is cheap to recompute."""

    def forward(self, x):
        return x + super().forward(x).repeat(1, 20).tanh().view(len(x), 20, WIDTH).mean(1)


@pytest.mark.needs("zcore-optim-nvme")
def test_a_tensor_that_is_too_large_for_the_disk_does_not_keep_smaller_ones_from_moving(tmp_path):
    def build():
        torch.manual_seed(0)
        loose = [layer for _ in range(100) for layer in (nn.Linear(WIDTH, WIDTH), nn.Tanh())]
        return nn.Sequential(*loose[:40], Repeating(nn.Linear(WIDTH, WIDTH)), *loose[40:])

    def rank():
        model, reference = build(), build()
        expected = train(reference, sgd(reference))
        with mock.patch("os.fstatvfs", return_value=os.statvfs_result((1, 1, 0, 0, 18 * HIDDEN, 0, 0, 0, 0, 0))):
            engine = zcore.launch(
                placement="auto", device_memory=100 * HIDDEN, offload={"name": "nvme", "dir": tmp_path}
            )
        assert_close(train(*engine.prepare(model, sgd(model))), expected)
        assert ways(engine)["recomputed"] == 20 * HIDDEN and ways(engine)["moved to disk"]

    spawn(rank, 1)


@pytest.mark.needs("zcore-optim-nvme")
def test_they_make_way_for_the_state_that_the_offload_keeps_on_the_host():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(256, 256), nn.Tanh())))

    def run(model, optimizer):
        for _ in range(3):
            (loss := model(torch.linspace(-1, 1, 256 * 256).view(256, 256)).sub(1).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    def rank():
        model, expected = build(), run(reference := build(), sgd(reference))
        engine = zcore.launch(placement="auto", device_memory="5MB", offload={"name": "nvme", "fraction": 0.5})
        assert_close(run(*engine.prepare(model, sgd(model))), expected, rtol=1e-6, atol=0)

    spawn(rank, 1)


class Checkpointed(Block):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_the_inputs_that_the_users_own_checkpointing_keeps_are_moved(reentrant):
    def rank():
        Checkpointed.reentrant = reentrant
        done = compare(lambda: net(Checkpointed, 40), "sim", device_memory=56 * HIDDEN)
        assert done["moved to host"]

    spawn_on_sim(rank, 1)


def test_the_users_own_hooks_see_every_saved_tensor_and_what_they_keep_is_evicted():
    def rank():
        seen = []

        def hooks():
            return torch.autograd.graph.saved_tensors_hooks(lambda x: seen.append(x.shape) or -x, lambda x: -x)

        assert compare(device="sim", around=hooks)["moved to host"]
        assert seen[: len(seen) // 2] == seen[len(seen) // 2 :]
        assert not compare(device="sim", around=torch.autograd.graph.save_on_cpu)

    spawn_on_sim(rank, 1)


@pytest.mark.slow
def test_what_a_compiled_block_saves_is_moved():
    def compile_blocks(model):
        for block in model:
            block.compile(backend="aot_eager", fullgraph=True)

    def rank():
        assert compare(device="sim", change=compile_blocks)["moved to host"]

    spawn_on_sim(rank, 1)


def test_the_guides_strategy_moves_what_is_saved():
    def rank():
        compare(device="sim", placement="device", activations=guide()["MoveEverything"]())

    spawn_on_sim(rank, 1)
