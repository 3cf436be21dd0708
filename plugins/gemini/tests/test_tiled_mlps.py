"""MLPs whose wide tensors do not fit with all else evicted."""

import contextlib

import pytest
import torch
from torch import nn

from activation_support import (
    BUDGET,
    HIDDEN,
    ROWS,
    WIDTH,
    Gated,
    batch,
    compare,
    net,
    train,
    ways,
)
from logits_support import each_of
from support import prepared, spawn_on_sim
from zcore_zoo import spawn


def test_an_mlp_that_does_not_fit_by_itself_runs_in_tiles():
    def rank():
        done = compare(lambda: net(Gated, 2), device_memory=48 * HIDDEN)
        assert done["tiled"] == 2 * 2 * 32 * HIDDEN

    spawn(rank, 1)


@pytest.mark.parametrize(("device", "copies"), [("cpu", 2.5), pytest.param("sim", 3.2, marks=pytest.mark.slow)])
def test_an_mlp_with_dropout_runs_in_tiles_with_the_same_random_numbers(device, copies):
    """An accelerator has a fused kernel for it."""

    def block():
        return nn.Sequential(nn.Linear(WIDTH, 32 * WIDTH), nn.GELU(), nn.Dropout(0.2), nn.Linear(32 * WIDTH, WIDTH))

    def rank():
        done = compare(lambda: net(block, 3), device, device_memory=int(copies * 32 * HIDDEN))
        assert done["tiled"] == 3 * 32 * HIDDEN

    (spawn_on_sim if device == "sim" else spawn)(rank, 1)


def written_afterwards(wide, down):
    result = down(wide := wide + 1)
    wide.mul_(2)
    return result


def with_a_factor_that_changes(wide, down):
    result = down(wide * (factor := torch.ones(wide.shape[-1])))
    factor.mul_(2)
    return result


def after_another_product(wide, down):
    torch.ones(wide.shape[1], 1) @ torch.ones(1, wide.shape[2])
    return down(wide.tanh().mul_(2))


def after_a_statistic(wide, down):
    wide.square().mean()
    return down(wide.relu_())


WRITES = {
    "to a result": (lambda wide, down: down(wide.tanh().mul_(2)), True),
    "to an input": (lambda wide, down: down(wide.sin() + wide.add_(1)), True),
    "to a view, twice": (lambda wide, down: down(wide.relu_().mul_(2)), True),
    "afterwards": (written_afterwards, True),
    "to a small factor": (with_a_factor_that_changes, True),
    "after a product that is gone": (after_another_product, True),
    "once": (lambda wide, down: down(wide.mul_(2).relu_()), False),
    "after a statistic that has no backward": (after_a_statistic, False),
}


def test_a_write_to_a_tiled_mlps_wide_tensor_is_an_error_where_torch_has_one():
    class Writing(Gated):
        def forward(self, x):
            return self.activation(self.up(x[None]), self.down)

    def check(case):
        function, is_an_error = case
        engine, model, optimizer = prepared(net(lambda: Writing(function), 1), placement="auto", device_memory=BUDGET)
        with engine:
            for each in (model, Writing(function)):
                loss = each(batch(0, ROWS if each is model else 2)).sum()
                with pytest.raises(RuntimeError, match="inplace") if is_an_error else contextlib.nullcontext():
                    loss.backward()
            optimizer.step()
            assert ways(engine)["tiled"]

    spawn(lambda: each_of(WRITES, check), 1)


@pytest.mark.parametrize("copies", [7, 8, 9, 10, 11])
def test_more_memory_is_never_too_little_for_an_mlp_whose_activation_is_a_formula(copies):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3)))

    spawn(lambda: compare(lambda: net(lambda: Gated(gelu), 2), device_memory=copies * 32 * HIDDEN), 1)


@pytest.mark.parametrize("read", [lambda wide: wide[-1].tolist(), lambda wide: wide.std()])
def test_an_mlp_is_tiled_again_after_a_hook_has_read_its_wide_tensor(read):
    def hook(module, args):
        read(args[0].detach())

    def rank():
        engine, model, optimizer = prepared(net(Gated, 4), placement="auto", device_memory=160 * HIDDEN)
        with model[3].down.register_forward_pre_hook(hook):
            model(batch(0))
        train(model, optimizer)
        assert ways(engine)["tiled"] == 4 * 2 * 32 * HIDDEN

    spawn(rank, 1)
