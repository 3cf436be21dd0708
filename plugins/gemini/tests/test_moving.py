"""Saved tensors that move to the host and come back, also beside the user's own checkpointing and hooks."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from activation_support import HIDDEN, Block, batch, compare, net, ways
from support import guide, prepared, spawn_on_sim
from zcore_zoo import simdevice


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
