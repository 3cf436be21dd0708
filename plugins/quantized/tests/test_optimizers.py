"""Other libraries' low-bit optimizers, against their own results unsharded."""

import contextlib
import warnings

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
import transformers
from torch.testing import assert_close

from support import prepared, stack, train
from zcore_zoo import spawn

WIDTH = 64  # a matrix then has the 4,096 elements from which these libraries quantize


def with_an_override(model):
    """As the Trainer does for embeddings."""
    bnb.optim.GlobalOptimManager.get_instance().register_module_override(model[1][0], "weight", {"optim_bits": 32})
    return bnb.optim.AdamW8bit(model.parameters(), lr=0.01)


def with_an_override_by_place(model):
    (manager := bnb.optim.GlobalOptimManager.get_instance()).override_config(model[2][0].weight, "lr", 0.0)
    manager.register_parameters(model.parameters())
    manager.pid2config.clear()
    return bnb.optim.AdamW8bit(model.parameters(), lr=0.01)


OPTIMIZERS = {
    "bnb-AdamW8bit": lambda model: bnb.optim.AdamW8bit(model.parameters(), lr=0.01),
    "bnb-PagedAdamW32bit": lambda model: bnb.optim.PagedAdamW32bit(model.parameters(), lr=0.01),
    "bnb-override": with_an_override,
    "bnb-override-by-place": with_an_override_by_place,
    "ao-AdamW8bit": lambda model: torchao.optim.AdamW8bit(model.parameters(), lr=0.01),
    "ao-Adam4bit": lambda model: torchao.optim.Adam4bit(model.parameters(), lr=0.01),
    "ao-AdamWFp8": lambda model: torchao.optim.AdamWFp8(model.parameters(), lr=0.01),
    "Adafactor": lambda model: transformers.Adafactor(model.parameters(), lr=0.01, relative_step=False),
}
NEEDS = {"Adafactor": [pytest.mark.needs("zcore-transformers")]}


def compiling_quickly():
    """torchao compiles its step. This takes all of torch.compile's way but the C++ compiler."""
    return torch.compiler.set_stance(force_backend="aot_eager")


def reference(make, *runs):
    optimizer = make(plain := stack(3, WIDTH))
    for steps, ranks in runs:
        train(plain, optimizer, steps, WIDTH, range(ranks))
    return plain, optimizer


def check_division(make, **settings):
    warnings.filterwarnings("error", ".*(may look across tensors|will refuse this optimizer)")
    _, model, optimizer = prepared(stack(3, WIDTH), make, **settings)
    train(model, optimizer, 3, WIDTH)
    plain, plain_optimizer = reference(make, (3, 2))
    assert_close(model.state_dict(), plain.state_dict())
    assert optimizer.state_dict()["state"].keys() == plain_optimizer.state_dict()["state"].keys()
    return len(optimizer.state)


@pytest.mark.slow(keep=1)
@pytest.mark.sample(5)
@pytest.mark.parametrize("name", [pytest.param(name, marks=NEEDS.get(name, [])) for name in OPTIMIZERS])
def test_it_is_divided_with_nothing_declared_and_resumes_on_other_ranks(name, tmp_path):
    make = OPTIMIZERS[name]

    def save():
        with compiling_quickly():
            held = check_division(make)
            engine, model, optimizer = prepared(stack(3, WIDTH), make)
            train(model, optimizer, 2, WIDTH)
        engine.save(tmp_path, model=model, optimizer=optimizer)
        return held

    def resume():
        engine, model, optimizer = prepared(stack(3, WIDTH), make)
        engine.load(tmp_path, model=model, optimizer=optimizer)
        with compiling_quickly():
            train(model, optimizer, 1, WIDTH)
            optimizer.load_state_dict(optimizer.state_dict())
            train(model, optimizer, 1, WIDTH)
            assert_close(model.state_dict(), reference(make, (2, 2), (2, 1))[0].state_dict())

    held = spawn(save, 2)
    assert sum(held) == 6 and min(held) > 0
    spawn(resume, 1)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.needs("zcore-gemini", "zcore-optim-nvme")
@pytest.mark.parametrize("settings", [{"placement": "auto"}, {"offload": "nvme"}], ids=str)
@pytest.mark.parametrize("name", ["bnb-AdamW8bit", "ao-AdamW8bit"])
def test_it_runs_under_a_watcher_and_with_a_disk(name, settings, request):
    """With `--zcore-all`, torchao's step is really compiled."""

    def rank():
        with contextlib.nullcontext() if request.config.getoption("--zcore-all") else compiling_quickly():
            check_division(OPTIMIZERS[name], **settings)

    spawn(rank, 2, timeout=600)
