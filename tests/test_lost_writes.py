"""In plain PyTorch a write to a state dict reaches the model. Here it is an error, unless the dict is then loaded."""

import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

from interrupt_support import Reference, adam, backward
from support import prepared, spawn_on_sim, stack
from zcore import ZcoreError
from zcore_zoo import spawn

WRITTEN = r"of a state_dict\(\) was written to"
WRITES = {
    "in place": lambda tensor: tensor.fill_(1),
    "through data": lambda tensor: tensor.data.fill_(1),
    "through a view": lambda tensor: tensor.data.view(-1)[3:].add_(1),
    "through numpy": lambda tensor: tensor.numpy().fill(1),
    "as out": lambda tensor: torch.neg(tensor, out=tensor.data),
}


@pytest.mark.slow(keep=4)
@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("settings", [{"stage": 3}, {"stage": 1, "precision": "bf16"}], ids=str)
def test_a_write_is_an_error_at_the_next_use_and_changes_nothing(write, settings, tmp_path):
    def rank():
        engine, model, optimizer = prepared(**settings)
        uses = [lambda: backward(model, 0), optimizer.step, model.state_dict, lambda: model[0][0].bias.sum()]
        for use in [*uses, lambda: engine.save(tmp_path, model=model)]:
            WRITES[write](model.state_dict()["0.0.bias"])
            with pytest.raises(ZcoreError, match=f'"0.0.bias" {WRITTEN}'):
                use()
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 2)


def test_a_write_to_a_dict_that_is_kept_is_noticed_steps_later():
    def rank():
        _, model, optimizer = prepared()
        state = model.state_dict()
        for number in range(2):
            backward(model, number)
            optimizer.step()
        state["2.0.weight"].data.mul_(2)
        with pytest.raises(ZcoreError, match=WRITTEN):
            backward(model, 2)

    spawn(rank, 2)


def test_a_write_that_is_loaded_lands():
    def rank():
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam)
        for each in (plain.model, model):
            state = each.state_dict()
            state["0.0.bias"].data.fill_(1)
            each.load_state_dict(state)
        backward(model, 0)
        optimizer.step()
        assert_close(model.state_dict(), plain.step(0).model.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("held", [lambda tensor: tensor, torch.Tensor.numpy], ids=["a tensor", "an array"])
def test_a_write_after_the_dict_has_been_loaded_or_checked_is_noticed_too(held):
    def rank():
        _, model, _ = prepared()
        state = model.state_dict()
        bias = held(state["0.0.bias"])
        model.load_state_dict(state)
        backward(model, 0)
        bias += 1
        with pytest.raises(ZcoreError, match=WRITTEN):
            backward(model, 1)

    spawn(rank, 2)


def test_reading_saving_and_editing_a_clone_are_no_writes():
    def rank():
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam)
        for number in range(2):
            state = model.state_dict()
            torch.save([state, optimizer.state_dict()], io.BytesIO())
            state["0.0.bias"].numpy().sum()
            state["0.0.weight"].share_memory_()
            state["1.0.bias"].clone().zero_()
            state["2.0.bias"] = torch.zeros(8)
            backward(model, number)
            optimizer.step()
            optimizer.zero_grad()
            plain.step(number)
        assert_close(model.state_dict(), plain.model.state_dict())

    spawn(rank, 2)


def test_torchs_distributed_checkpoint_must_be_followed_by_load_state_dict(tmp_path):
    def rank():
        trained = Reference(2).step(0).model.state_dict()
        dcp.save(trained, checkpoint_id=tmp_path)
        _, model, _ = prepared()
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        with pytest.raises(ZcoreError, match=rf"{WRITTEN}.* torch\.distributed\.checkpoint\.load"):
            backward(model, 0)
        dcp.load(state := model.state_dict(), checkpoint_id=tmp_path)
        model.load_state_dict(state)
        backward(model, 0)
        assert_close(model.state_dict(), trained)

    spawn(rank, 2)


@pytest.mark.parametrize("key", ["exp_avg", "step"])
def test_a_write_to_an_optimizers_state_dict_is_an_error_unless_it_is_loaded(key):
    def rank():
        plain, (_, model, optimizer) = Reference(2).step(0), prepared(optimizer=adam)
        backward(model, 0)
        optimizer.step()
        optimizer.state_dict()["state"][0][key].data.zero_()
        with pytest.raises(ZcoreError, match=WRITTEN):
            optimizer.step()
        for each in (plain.optimizer, optimizer):
            state = each.state_dict()
            state["state"][0][key].data.zero_()
            each.load_state_dict(state)
            each.step()
        assert_close(model.state_dict(), plain.model.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_write_to_a_buffer_lands_on_the_host_and_is_an_error_on_a_device(device):
    def rank():
        _, model, _ = prepared(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8, affine=False)).eval(), device=device)
        model.state_dict()["1.running_mean"].data.fill_(1)
        if device == "cpu":
            assert model[1].running_mean.tolist() == [1] * 8
            return
        with pytest.raises(ZcoreError, match=f'"1.running_mean" {WRITTEN}'):
            backward(model, 0)
        state = model.state_dict()
        state["1.running_mean"].fill_(1)
        model.load_state_dict(state)
        backward(model, 0)
        assert model[1].running_mean.tolist() == [1] * 8

    (spawn if device == "cpu" else spawn_on_sim)(rank, 2)
