"""A model whose activations are far larger than its weights, and how it trains under a budget."""

import collections
import contextlib
import ctypes
from pathlib import Path

import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import prepared, sgd

LAYERS, WIDTH, ROWS = 8, 16, 512
HIDDEN = ROWS * WIDTH * 4
UNTOUCHED = LAYERS * 14 * HIDDEN  # a little less than what Block saves: 2 tensors of the width, and 3 of four times it
BUDGET = UNTOUCHED // 2


class Block(nn.Module):
    def __init__(self, middle=nn.GELU):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.middle, self.down = middle(), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.middle(self.up(self.norm(x))).tanh() * 2)


class Gated(nn.Module):
    """Its widest tensors are 32 times its input."""

    def __init__(self, activation=nn.functional.silu):
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 32 * WIDTH), nn.Linear(WIDTH, 32 * WIDTH)
        self.activation, self.down = activation, nn.Linear(32 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.activation(self.gate(x)) * self.up(x))


class Places(zcore.Observer):
    count = 0

    def placed(self, units, placements, budget):
        self.latest, self.count = placements, self.count + 1


def net(block=Block, layers=LAYERS):
    torch.manual_seed(0)
    return nn.Sequential(*(block() for _ in range(layers)))


def loose_layers():
    """Those of `net`, in no blocks, so that nothing can be recomputed."""
    return nn.Sequential(*(layer for block in net() for layer in block.children()))


def batch(seed, rows=ROWS, device="cpu"):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(seed)).to(device)


def train(
    model,
    optimizer,
    device="cpu",
    ranks=(0,),
    rows=lambda step, rank: ROWS,
    around=contextlib.nullcontext,
    backward=torch.Tensor.backward,
):
    torch.manual_seed(1)
    for step in range(2):
        for rank in ranks:
            with around():
                loss = model(batch(10 * step + rank, rows(step, rank), device)).float().square().mean()
            backward(loss / len(ranks))
        optimizer.step()
        optimizer.zero_grad()
    return {key: value.cpu().clone() for key, value in model.state_dict().items()}, torch.rand(3, device=device).cpu()


def peak():
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def peak_from_now():
    """Forget the peak so far, and give back what the heap keeps. Returns what is resident then."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def ways(engine):
    return sum(map(collections.Counter, engine.report()["activations"].values()), collections.Counter())


def compare(build=net, device="cpu", around=contextlib.nullcontext, change=lambda model: None, **settings):
    """Returns the bytes that were treated in each way."""
    reference = build().to(device)
    expected = train(reference, sgd(reference), device, around=around)
    del reference
    engine, model, optimizer = prepared(build(), **{"placement": "auto", "device_memory": BUDGET} | settings)
    with engine:
        change(model)
        assert_close(train(model, optimizer, device, around=around), expected)
        return ways(engine)
