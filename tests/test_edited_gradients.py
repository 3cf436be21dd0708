"""What a loop does to gradients between backward and the step: unscaling, clipping, clearing and assigning."""

import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import sgd, stack
from zcore_zoo import spawn


def test_the_norm_of_gradients_does_not_overflow_for_a_scale_that_has_been_taken_out():
    def run(model, scale, order):
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", init_scale=scale)
        scaler.scale(100 * model(torch.ones(2, 8)).square().sum()).backward()
        scaler.unscale_(optimizer)
        norms = [nn.utils.clip_grad_norm_(model.parameters(), most, order) for most in (1, 0.5)]
        scaler.step(optimizer)
        return norms, model.state_dict()

    def rank():
        engine = zcore.launch()
        for case in [(2.0**62, 2), (2.0**16, 8), (2.0**-100, 2), (2.0**62, float("inf"))]:
            assert_close(run(engine.prepare(stack())[0], *case), run(stack(), *case))

    spawn(rank, 2)


@pytest.mark.parametrize("offload", ["none", "host"])
def test_two_weights_may_share_a_gradient(offload):
    def run(model):
        optimizer = sgd(model)
        for _ in range(2):
            model(torch.ones(2, 8)).square().mean().backward()
            model[0][0].weight.grad = model[3][0].weight.grad
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    spawn(lambda: assert_close(run(zcore.launch(offload=offload).prepare(stack())[0]), run(stack())), 2)


@pytest.mark.parametrize("mend", [torch.Tensor.zero_, torch.Tensor.nan_to_num_])
def test_a_clip_by_nan_leaves_no_trace_once_the_gradients_are_mended(mend):
    def run(model):
        optimizer, norms = sgd(model), []
        for factor in (math.nan, 1, 1):
            (model(torch.ones(2, 7)).square().mean() * factor).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
            if norms[-1].isfinite():
                optimizer.step()
            for parameter in model.parameters():
                mend(parameter.grad)
        return norms[1:], model.state_dict()

    # Two ranks do not divide 7, so each tensor's last shard has padding.
    spawn(lambda: assert_close(run(zcore.launch().prepare(stack(width=7))[0]), run(stack(width=7))), 2)


@pytest.mark.parametrize("offload", ["none", "nvme"])
def test_an_assignment_to_data_leaves_the_old_values_to_their_aliases(offload, tmp_path):
    def run(model):
        optimizer, weight, seen = sgd(model), model[0][0].weight, []
        for _ in range(3):
            model(torch.ones(2, 8)).square().mean().backward()
            for tensor in (weight.grad, *optimizer.state[weight].values()):
                old, other = tensor.data, tensor.detach()
                tensor.data = torch.ones(8, 8)
                other.data = torch.zeros(8, 8)
                seen += [old.clone(), tensor.clone(), other.clone()]
                tensor.data = 2 * old
            model(torch.ones(2, 8)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return seen, model.state_dict()

    def rank():
        engine = zcore.launch(offload={"name": offload} | ({"dir": tmp_path} if offload == "nvme" else {}))
        assert_close(run(engine.prepare(stack())[0]), run(stack()))

    spawn(rank, 2)


def test_a_gradient_may_become_optimizer_state():
    def run(model):
        optimizer = sgd(model)
        model(torch.ones(2, 8)).sum().backward()
        for parameter in model.parameters():
            optimizer.state[parameter]["momentum_buffer"] = parameter.grad
        optimizer.zero_grad()
        model(torch.ones(2, 8)).square().mean().backward()
        optimizer.step()
        return model.state_dict()

    spawn(lambda: assert_close(run(zcore.launch().prepare(stack())[0]), run(stack())), 2)
