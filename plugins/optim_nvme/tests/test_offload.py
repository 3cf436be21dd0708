import functools

import pytest
import torch

import zcore
from zcore_optim_nvme import CPUAdam, HybridAdam
from zcore_zoo import compare, conformance, simdevice, spawn

test_conforms = conformance("offload", "host", models="small")
test_conforms_on_a_device = conformance("offload", "host", models="custom_simple_net", device="sim")

ADAM = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.1}
OPTIMIZERS = [
    (torch.optim.Adam, {}),
    (torch.optim.Adam, {"maximize": True, "betas": (0.5, 0.7)}),
    (torch.optim.Adam, {"decoupled_weight_decay": True, "fused": True}),
    (torch.optim.AdamW, {"lr": torch.tensor(0.01)}),
    (torch.optim.AdamW, {"amsgrad": True}),
    (CPUAdam, {"adamw_mode": False}),
    (HybridAdam, {"bias_correction": False}),
]


@pytest.mark.parametrize(("cls", "options"), OPTIMIZERS, ids=lambda value: getattr(value, "__name__", str(value)))
def test_every_option_gives_the_plain_result(cls, options):
    optimizer = functools.partial(cls, **ADAM | options)
    spawn(lambda: compare("custom_simple_net", optimizer=optimizer, offload="host"), 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_low_precision_weights_follow_their_masters(precision, device):
    def rank():
        if device == "sim":
            simdevice.install()
        optimizer = functools.partial(torch.optim.AdamW, **ADAM)
        compare("simple_net", optimizer=optimizer, offload="host", precision=precision, device=device)

    simdevice.build()
    spawn(rank, 2)


@pytest.mark.parametrize(("amsgrad", "calls_to_torch"), [(False, 0), (True, 1)])
def test_torch_steps_only_for_what_the_kernel_lacks(amsgrad, calls_to_torch, monkeypatch):
    def rank():
        calls, init = [], torch.optim.Adam._init_group
        monkeypatch.setattr(torch.optim.Adam, "_init_group", lambda *args: calls.append(1) or init(*args))
        model = torch.nn.Linear(3, 3)
        engine = zcore.launch(offload="host")
        _, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), amsgrad=amsgrad))
        model(torch.ones(3)).sum().backward()
        optimizer.step()
        assert len(calls) == calls_to_torch

    spawn(rank, 1)


def test_no_optimizer_state_is_on_the_device():
    def rank():
        device, model = simdevice.install(), torch.nn.Linear(256, 256, bias=False)
        engine = zcore.launch(offload="host", precision="bf16")
        _, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        model(torch.ones(256, device=device)).sum().backward()
        optimizer.step()
        return simdevice.used()

    simdevice.build()
    assert spawn(rank, 2) == [256 * 256 // 2 * (2 + 4)] * 2  # bf16 weights and fp32 gradients
