"""CPUAdam and HybridAdam with state on disk, and no engine."""

import copy
import itertools
import os

import pytest
import torch
from torch.testing import assert_close

import zcore
from support import spawn_on_sim
from zcore import ZcoreError
from zcore_optim_nvme import CPUAdam, HybridAdam
from zcore_optim_nvme._disk.queue import BLOCK
from zcore_zoo import model_zoo, simdevice, spawn

OPTIONS = {"lr": 0.01, "weight_decay": 0.1}


def step(*optimizers, seed=0):
    for optimizer in optimizers:
        random = torch.Generator().manual_seed(seed)
        for param in optimizer.param_groups[0]["params"]:
            param.grad = torch.randn(param.shape, generator=random, dtype=param.dtype).to(param.device)
        optimizer.step()


def params_of(optimizer):
    return [param.detach().cpu() for param in optimizer.param_groups[0]["params"]]


def elements_on_disk(optimizer):
    return sum(p.numel() for p, state in optimizer.state.items() if isinstance(state["exp_avg"], zcore.Slot))


@pytest.mark.parametrize("cls", [CPUAdam, HybridAdam])
def test_every_fraction_and_folder_matches_torch(cls, tmp_path):
    def rank():
        for fraction, folder, decoupled in itertools.product((0, 0.5, 1), (None, tmp_path / "a" / "b"), (False, True)):
            weights = list(model_zoo["custom_simple_net"].model_fn().parameters())
            devices = itertools.cycle(["sim", "cpu"] if cls is HybridAdam else ["cpu"])
            params = [weight.detach().to(next(devices), copy=True) for weight in weights]
            disk = {"nvme_offload_fraction": fraction, "nvme_offload_dir": folder}
            ours = cls(params, adamw_mode=decoupled, **OPTIONS, **disk)
            theirs = (torch.optim.AdamW if decoupled else torch.optim.Adam)(weights, **OPTIONS)
            for seed in range(3):
                step(ours, theirs, seed=seed)
            assert_close(params_of(ours), params_of(theirs))
            assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], check_device=False)
            assert elements_on_disk(ours) / sum(map(torch.numel, params)) == pytest.approx(fraction, abs=0.02)

    spawn_on_sim(rank, 1)
    assert list((tmp_path / "a" / "b").iterdir()) == []


def awkward():
    torch.manual_seed(0)
    shapes = [(), (0, 3), (BLOCK // 4 * 2 + 5,)]
    others = [torch.randn(5, 7).t(), torch.randn(8)[::2], torch.randn(9).double(), torch.randn(3, dtype=torch.cfloat)]
    return [torch.randn(shape) for shape in shapes] + others


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}], ids=str)
def test_awkward_tensors_and_ones_of_several_blocks(options):
    def rank():
        ours = CPUAdam(awkward(), nvme_offload_fraction=1, **OPTIONS | options)
        theirs = torch.optim.AdamW(awkward(), **OPTIONS | options)
        for seed in range(3):
            step(ours, theirs, seed=seed)
        assert_close(params_of(ours), params_of(theirs))
        assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])

    spawn(rank, 1)


def test_state_dicts_and_copies_interchange_with_torchs_while_offloaded():
    def rank():
        ours, theirs = CPUAdam(awkward(), nvme_offload_fraction=1, **OPTIONS), torch.optim.AdamW(awkward(), **OPTIONS)
        step(ours, theirs)
        saved = [copy.deepcopy(each.state_dict()) for each in (theirs, ours)]
        ours, theirs = CPUAdam(params_of(ours), nvme_offload_fraction=1), torch.optim.AdamW(params_of(theirs))
        for optimizer, state in zip((ours, theirs), saved, strict=True):
            optimizer.load_state_dict(state)
        twin = copy.deepcopy(ours)
        step(ours, theirs, twin, seed=1)
        for optimizer in (ours, twin):
            assert_close(params_of(optimizer), params_of(theirs))
            assert elements_on_disk(optimizer) == sum(map(torch.numel, awkward()))

    spawn(rank, 1)


def test_a_small_disk_is_refused_at_once(tmp_path):
    vast = torch.zeros(1).expand(1 << 50).requires_grad_()
    with pytest.raises(ZcoreError, match=rf"{tmp_path} cannot hold .* needs 9007TB \(\d+ bytes\), and .* is free"):
        CPUAdam([vast], nvme_offload_fraction=1, nvme_offload_dir=tmp_path)


def test_after_a_failed_step_nothing_works_until_state_is_loaded(tmp_path):
    def rank():
        optimizer = CPUAdam([torch.ones(9)], nvme_offload_fraction=1, nvme_offload_dir=tmp_path)
        step(optimizer)
        saved = copy.deepcopy(optimizer.state_dict())
        os.ftruncate(optimizer._offloaded._disk.file._file.fileno(), 0)
        with pytest.raises(ZcoreError, match=f"{tmp_path} .* truncated"):
            step(optimizer)
        for action in (optimizer.step, optimizer.state_dict):
            with pytest.raises(ZcoreError, match="half-applied"):
                action()
        optimizer.load_state_dict(saved)
        step(optimizer)
        assert optimizer.state_dict()["state"][0]["step"] == 2

    spawn(rank, 1)


@pytest.mark.filterwarnings("error")
def test_an_engine_divides_their_state_and_points_to_its_own_offload():
    def rank():
        model, engine = torch.nn.Linear(2, 2), zcore.launch()
        with pytest.raises(ZcoreError, match=r'launch with offload=\{"name": "nvme", "fraction": 0.5'):
            engine.prepare(model, HybridAdam(model.parameters(), nvme_offload_fraction=0.5))
        engine.prepare(model, CPUAdam(model.parameters()))

    spawn(rank, 2)


def test_the_share_is_of_the_trained_parameters():
    params = [torch.nn.Parameter(torch.ones(8), requires_grad=index > 5) for index in range(10)]
    optimizer = CPUAdam(params, nvme_offload_fraction=0.5)
    for param in params[6:]:
        param.grad = torch.ones(8)
    optimizer.step()
    assert elements_on_disk(optimizer) == 2 * 8
    step(optimizer)
    assert elements_on_disk(optimizer) == 5 * 8


def test_loading_does_not_take_the_state_through_the_device():
    def rank():
        optimizer = HybridAdam([torch.nn.Parameter(torch.ones(999, device="sim"))], nvme_offload_fraction=1)
        step(optimizer)
        saved = optimizer.state_dict()
        simdevice.set_capacity(simdevice.used())
        optimizer.load_state_dict(saved)
        assert_close(optimizer.state_dict()["state"], saved["state"])

    spawn_on_sim(rank, 1)
