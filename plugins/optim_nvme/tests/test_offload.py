import copy
import functools

import pytest
import torch

import zcore
from support import run, torchrun
from zcore_optim_nvme import CPUAdam, HybridAdam
from zcore_zoo import compare, conformance, simdevice, spawn

test_conforms = pytest.mark.sample(5)(conformance("offload", "host", models="small"))
test_conforms_on_a_device = pytest.mark.sample(2)(
    conformance("offload", "host", models="custom_simple_net", device="sim")
)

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


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize(("cls", "options"), OPTIMIZERS, ids=lambda value: getattr(value, "__name__", str(value)))
def test_every_option_gives_the_plain_result(cls, options):
    optimizer = functools.partial(cls, **ADAM | options)
    spawn(lambda: compare("custom_simple_net", optimizer=optimizer, offload="host"), 2)


@pytest.mark.sample(2)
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
        calls, init = [], torch.optim.AdamW._init_group
        monkeypatch.setattr(torch.optim.AdamW, "_init_group", lambda *args: calls.append(1) or init(*args))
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


SCALED = {
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True, **ADAM),
    "fused amsgrad": lambda parameters: torch.optim.Adam(parameters, fused=True, amsgrad=True, maximize=True, **ADAM),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, fused=True),
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, **ADAM),
    "a key that torch ignores": lambda parameters: torch.optim.Adam([{"params": parameters, "bias_correction": False}]),
}


@pytest.mark.sample(5)
@pytest.mark.parametrize("clips", [False, True], ids=["", "clipped"])
@pytest.mark.parametrize("name", SCALED)
@pytest.mark.parametrize("offload", ["host", "nvme"])
def test_a_grad_scaler_unscales_and_skips_as_in_plain_pytorch(offload, name, clips, tmp_path):
    """The second step overflows on rank 1 alone."""

    def run(model, optimizer, ranks):
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        for step in range(5):
            for rank in ranks:
                x = torch.linspace(-1, rank + step, 4) * (float("inf") if (step, rank) == (1, 1) else 1)
                scaler.scale(model(x).square().mean() / len(ranks)).backward()
            if clips:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), optimizer.state_dict()["state"], scaler.get_scale()

    def rank(rank):
        plain = torch.nn.Linear(4, 3)
        model = copy.deepcopy(plain)
        engine = zcore.launch(offload="host" if offload == "host" else {"name": "nvme", "dir": tmp_path})
        actual = run(*engine.prepare(model, SCALED[name](model.parameters())), [rank])
        torch.testing.assert_close(actual, run(plain, SCALED[name](plain.parameters()), [0, 1]))

    spawn(rank, 2)


THREADS = """
import os, pathlib, torch
from zcore_optim_nvme import CPUAdam, _library, _threads

_threads._QUOTA = pathlib.Path("quota")
library, asked = _library.load(), []
stock, library.zcore_adam = library.zcore_adam, lambda *args: asked.append(args[2]) or stock(*args)
weights = [torch.nn.Parameter(torch.ones(1 << 16)) for _ in range(2)]
for weight, cls in zip(weights, (CPUAdam, torch.optim.AdamW)):
    weight.grad = torch.linspace(-1, 1, 1 << 16)
    cls([weight], lr=0.1, weight_decay=0).step()
torch.testing.assert_close(*weights)
cores = min(len(os.sched_getaffinity(0)), 2)
assert asked == [max(cores // int(os.environ["WORLD_SIZE"]), 1)] and torch.get_num_threads() == 1, asked
"""


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_under_torchrun_the_kernel_takes_the_ranks_share_of_the_cores(ranks, tmp_path):
    (tmp_path / "train.py").write_text(THREADS)
    (tmp_path / "quota").write_text("200000 100000\n")
    run(torchrun("train.py", ranks=ranks), cwd=tmp_path)
