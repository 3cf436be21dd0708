"""The hooks for other libraries' classes, with a format that no plugin knows."""

import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, run, sgd, train
from zcore_zoo import spawn


class Parts(zcore.WeightFormat):
    def inner_tensors(self, parameter):
        return {"scales": parameter.scales}


class Unknown(nn.Parameter):
    """Its own memory has the codes."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return nn.Parameter.__torch_function__(function, types, args, kwargs or {})


class Coded(Unknown):
    zcore_format = Parts()


class Layer(nn.Module):
    def __init__(self, cls):
        super().__init__()
        self.first, self.weight = nn.Linear(8, 8), cls(torch.randint(-127, 128, (8, 8), dtype=torch.int8), False)
        self.weight.scales = torch.rand(8) / 100

    def forward(self, x):
        return nn.functional.linear(self.first(x), self.weight.to(x.dtype)) * self.weight.scales


def build(cls=Coded, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 8), *(Layer(cls) for _ in range(3)))


@pytest.mark.parametrize("init", [False, True])
def test_a_class_with_a_format_is_sharded_counted_and_saved_as_its_inner_tensors(init, tmp_path):
    def rank():
        engine = zcore.launch(unit_size=0)
        with engine.init() if init else torch.device("cpu"):
            model = build()
        train(*engine.prepare(model, sgd(model)), steps=2)
        assert engine.report()["memory"]["host"]["weights"] == (4 * 72 + 3 * (4 * 72 + 64 + 4 * 8)) // 2
        engine.save(tmp_path, model=model)
        engine, other, _ = prepared(build(seed=1))
        engine.load(tmp_path, model=other)
        train(plain := build(), sgd(plain), steps=2)
        assert_close(other(torch.ones(8)), plain(torch.ones(8)))

    spawn(rank, 2)


def test_a_class_with_no_format_is_refused_with_the_hook_that_would_help():
    with pytest.raises(zcore.ZcoreError, match=r"1\.weight is a Unknown.*hook zcore_weights"):
        spawn(lambda: prepared(build(Unknown)), 1)


WITHOUT_THE_PLUGIN = """
import bitsandbytes as bnb, torch, zcore
from zcore._kernel.registry import Registry

names = Registry.names
Registry.names = lambda self, kind: [] if kind in ("weights", "optimizers") else names(self, kind)
engine, model = zcore.launch(), torch.nn.Linear(8, 8)
engine.prepare(model, bnb.optim.AdamW8bit(model.parameters()))
engine.prepare(bnb.nn.Linear4bit(8, 8))
"""


@pytest.mark.slow
def test_a_known_librarys_classes_name_the_missing_plugin():
    errors = run([sys.executable, "-c", WITHOUT_THE_PLUGIN], check=False).stderr
    assert "Or install zcore-quantized, which may know it." in errors
    assert "weight is a Params4bit, which no installed plugin knows. Install zcore-quantized." in errors
