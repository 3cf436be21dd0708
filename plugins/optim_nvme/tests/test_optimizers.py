import copy
import math
import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from zcore import ZcoreError
from zcore_optim_nvme import CPUAdam, HybridAdam, _adam, _library


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def twins(dtype=torch.float32):
    params = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(7, 5), (33,), ()]]
    return params, copy.deepcopy(params)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def train(*optimizers, steps=4, schedulers=()):
    """Steps all optimizers on the same gradients."""
    for _ in range(steps):
        for params in zip(*map(params_of, optimizers), strict=True):
            grad = torch.randn(params[0].shape, dtype=params[0].dtype)
            for param in params:
                param.grad = grad.clone()
        for stepper in (*optimizers, *schedulers):
            stepper.step()


def assert_agree(ours, theirs):
    assert_close(params_of(ours), params_of(theirs))
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize("cls", [CPUAdam, HybridAdam])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"amsgrad": True},
        {"amsgrad": True, "fused": True},
        {"amsgrad": True, "foreach": True},
        {"maximize": True},
        {"fused": True},
        {"foreach": True},
        {"lr": torch.tensor(0.05)},
        {"lr": torch.tensor([0.05]), "betas": (torch.tensor(0.8), torch.tensor(0.9))},
        {"betas": (0.5, 0.6), "eps": 0.1},
    ],
    ids=str,
)
def test_adams_options_follow_adamw(cls, options):
    options = {"lr": 0.05, "weight_decay": 0.1, **options}
    mine, reference = twins()
    ours, theirs = cls(mine, **options), torch.optim.AdamW(reference, **options)
    train(ours, theirs)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("spelling", ["adamw_mode", "decoupled_weight_decay"])
@pytest.mark.parametrize("in_group", [False, True])
def test_coupled_decay_follows_adam(spelling, in_group):
    mine, reference = twins()
    if in_group:
        ours = CPUAdam([{"params": mine, spelling: False}], lr=0.05, weight_decay=0.5)
    else:
        ours = CPUAdam(mine, lr=0.05, weight_decay=0.5, **{spelling: False})
    theirs = torch.optim.Adam(reference, lr=0.05, weight_decay=0.5)
    train(ours, theirs)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16, torch.float16], ids=str)
def test_other_dtypes_get_exactly_torchs_result(dtype):
    mine, reference = twins(dtype)
    ours, theirs = CPUAdam(mine, eps=1e-3, weight_decay=0.01), torch.optim.AdamW(reference, eps=1e-3)
    train(ours, theirs)
    assert_close(mine, reference, rtol=0, atol=0)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"amsgrad": True, "fused": True}], ids=str)
def test_without_bias_correction_a_constant_gradient_follows_the_closed_form(options):
    param = torch.zeros(20)
    optimizer = CPUAdam([param], lr=0.1, betas=(0.5, 0.9), bias_correction=False, **options)
    for _ in range(3):
        param.grad = torch.full((20,), 2.0)
        optimizer.step()
    expected = -0.1 * sum((1 - 0.5**step) / math.sqrt(1 - 0.9**step) for step in (1, 2, 3))
    assert_close(param, torch.full((20,), expected))
    assert_close(optimizer.state[param]["step"], torch.tensor(3.0))


def test_a_channels_last_model_trains_on_the_kernel_through_a_closure(monkeypatch):
    if _library.load() is not None:
        monkeypatch.delattr(_adam, "_update_with_torch")
    model = torch.nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    images = torch.randn(2, 3, 6, 6)

    def losses(model, cls):
        optimizer = cls(model.parameters(), lr=0.01, weight_decay=0.1)

        def closure():
            optimizer.zero_grad()
            loss = model(images).square().mean()
            loss.backward()
            return loss

        return [optimizer.step(closure) for _ in range(4)], model.weight

    assert_close(losses(copy.deepcopy(model), CPUAdam), losses(model, torch.optim.AdamW))


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"fused": True, "amsgrad": True}], ids=str)
def test_a_gradient_in_another_layout_follows_torchs_loop(options):
    param = torch.randn(5, 7).t()
    ours = CPUAdam([param], lr=0.1, **options)
    theirs = torch.optim.Adam([param.clone()], lr=0.1, amsgrad=options.get("amsgrad", False))
    train(ours, theirs)
    assert_agree(ours, theirs)


def test_groups_follow_a_scheduler_that_moves_lr_and_momentum():
    optimizers = []
    for cls, params in zip((CPUAdam, torch.optim.AdamW), twins(), strict=True):
        optimizer = cls([{"params": params[:1], "weight_decay": 0.3}, {"params": params[1:2]}], weight_decay=0.0)
        optimizer.add_param_group({"params": params[2], "amsgrad": True})
        optimizers.append(optimizer)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, [0.1, 0.2, 0.3], total_steps=10) for each in optimizers]
    train(*optimizers, steps=9, schedulers=schedulers)
    assert_agree(*optimizers)


def test_a_parameter_without_a_gradient_is_left_alone():
    params, before = twins()
    optimizer = CPUAdam(params, weight_decay=0.5)
    params[0].grad = torch.ones(7, 5)
    optimizer.step()
    assert_close(params[1:], before[1:], rtol=0, atol=0)
    assert list(optimizer.state_dict()["state"]) == [0]


@pytest.mark.parametrize("fused", [None, True])
def test_a_grad_scaler_unscales_and_skips_overflows(fused):
    optimizers = [cls([torch.ones(20, requires_grad=True)], fused=fused) for cls in (CPUAdam, torch.optim.Adam)]
    for optimizer in optimizers:
        scaler = torch.amp.GradScaler("cpu")
        for factor in (1.0, math.inf, 2.0):
            optimizer.zero_grad()
            scaler.scale(params_of(optimizer)[0].sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
    assert_agree(*optimizers)


def test_a_differentiable_step_has_torchs_derivative():
    def derivative(cls):
        grad = torch.linspace(1, 2, 5, requires_grad=True)
        param = torch.ones(5, requires_grad=True).clone()
        param.retain_grad()
        param.grad = grad
        cls([param], lr=0.5, eps=1.0, differentiable=True).step()
        return torch.autograd.grad(param.sum(), grad)

    assert_close(derivative(CPUAdam), derivative(torch.optim.Adam))


def test_capturable_is_refused_on_the_host_as_in_torch():
    with pytest.raises(AssertionError, match="capturable=True"):
        train(CPUAdam(twins()[0], capturable=True))


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"amsgrad": True}], ids=str)
@pytest.mark.parametrize("to_torch", [False, True])
def test_training_resumes_from_the_others_state_dict(cls, options, to_torch):
    options = {"lr": 0.05, "weight_decay": 0.3, **options}
    params, _ = twins()
    source = CPUAdam(params, adamw_mode=cls is torch.optim.AdamW, **options) if to_torch else cls(params, **options)
    train(source)
    target = (cls if to_torch else CPUAdam)(copy.deepcopy(params))
    target.load_state_dict(copy.deepcopy(source.state_dict()))
    train(source, target)
    assert_agree(target, source)


def test_an_old_state_dict_with_integer_steps_and_few_options_loads():
    mine, reference = twins()
    theirs = torch.optim.AdamW(reference, lr=0.05)
    train(CPUAdam(mine, lr=0.05, weight_decay=0.01), theirs)
    old = copy.deepcopy(theirs.state_dict())
    old["param_groups"] = [{"params": [0, 1, 2], "lr": 0.05, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}]
    for state in old["state"].values():
        state["step"] = 4
    ours = CPUAdam(mine)
    ours.load_state_dict(old)
    train(ours, theirs)
    assert_agree(ours, theirs)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_carries_on_like_the_original(duplicate):
    original = CPUAdam(twins()[0], lr=0.05, bias_correction=False)
    train(original)
    other = duplicate(original)
    train(original, other)
    assert type(other) is CPUAdam
    assert_agree(other, original)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1}, "lr=-1 is invalid"),
        ({"lr": math.nan}, "lr=nan is invalid"),
        ({"lr": "1e-3"}, "lr='1e-3' is invalid"),
        ({"lr": torch.ones(2)}, "one finite number"),
        ({"eps": -1e-8}, "eps=-1e-08"),
        ({"weight_decay": -0.1}, "weight_decay=-0.1"),
        ({"betas": (0.9, 1.0)}, "below 1"),
        ({"betas": 0.9}, "two numbers"),
        ({"fused": True, "foreach": True}, "exclude each other"),
        ({"fused": True, "differentiable": True}, "exclude each other"),
        ({"adamw_mode": False, "decoupled_weight_decay": True}, "contradicts"),
        ({"nvme_offload_fraction": 50}, "from 0 to 1"),
        ({"nvme_offload_fraction": 1, "nvme_offload_dir": "/dev/null/x"}, "Give a writable folder"),
        ({"nvme_offload_fraction": 1, "differentiable": True}, "neither capturable nor differentiable"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ZcoreError, match=message):
        HybridAdam(twins()[0], **options)


def test_a_bad_group_is_a_value_error_and_is_not_added():
    params, _ = twins()
    optimizer = CPUAdam(params[:1])
    with pytest.raises(ValueError, match="lr=-1"):
        optimizer.add_param_group({"params": params[1:], "lr": -1})
    assert len(optimizer.param_groups) == 1


def test_a_sparse_gradient_is_refused_before_any_parameter_moves():
    params, before = twins()
    params[0].grad, params[1].grad = torch.ones(7, 5), torch.ones(33).to_sparse()
    with pytest.raises(ZcoreError, match="SparseAdam"):
        CPUAdam(params).step()
    assert_close(params, before, rtol=0, atol=0)


def test_state_from_another_model_is_refused():
    small, large = CPUAdam([torch.ones(3)]), CPUAdam([torch.ones(300)])
    train(small)
    large.load_state_dict(small.state_dict())
    with pytest.raises(ZcoreError, match=r"shape \[300\], the state holds shape \[3\]"):
        train(large)


def test_cpu_adam_points_to_hybrid_adam_for_other_devices():
    with pytest.raises(ZcoreError, match=r"is on meta.*HybridAdam"):
        CPUAdam([torch.ones(3), torch.ones(3, device="meta")])


ON_TWO_DEVICES = """
import copy

import torch
from torch.testing import assert_close

from zcore_optim_nvme import HybridAdam
from zcore_optim_nvme._adam import adam_update
from zcore_zoo import simdevice

sim = simdevice.install()
for options in ({}, {"amsgrad": True}, {"foreach": True}):
    reference = [torch.randn(5, 7), torch.randn(33), torch.randn(4)]
    params = [p.to(device, copy=True) for p, device in zip(reference, (sim, "cpu", sim))]
    options = {"lr": 0.05, "weight_decay": 0.1, **options}
    ours, theirs = HybridAdam(params, **options), torch.optim.AdamW(reference, **options)
    for _ in range(3):
        for param, expected in zip(params, reference):
            expected.grad = torch.randn_like(expected)
            param.grad = expected.grad.to(param.device)
        ours.step()
        theirs.step()
        assert_close(params, reference, check_device=False)
        assert all(ours.state[p]["exp_avg"].device == p.device and ours.state[p]["step"].is_cpu for p in params)
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))

for home, away in (("cpu", sim), (sim, "cpu"), (sim, sim)):
    expected, grad = torch.randn(33), torch.randn(33).bfloat16()
    weight, low = expected.to(home, copy=True), torch.empty(33, dtype=torch.bfloat16, device=away)
    exp_avg = torch.zeros_like(weight)
    rule = {"lr": 0.05, "betas": (0.9, 0.99), "eps": 0.1, "weight_decay": 0.1}
    adam_update(weight, grad.to(away), exp_avg, exp_avg.clone(), step=1, decoupled=True, grad_scale=3, low=low, **rule)
    expected.grad = grad.float() * 3
    torch.optim.AdamW([expected], **rule).step()
    assert_close(weight.cpu(), expected)
    assert torch.equal(low.cpu(), weight.cpu().bfloat16())
"""


@pytest.mark.slow
def test_parameters_on_two_devices_follow_torch():
    pytest.importorskip("zcore_zoo.simdevice")
    # A device cannot be unregistered, so it gets a process of its own.
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES], check=True)
