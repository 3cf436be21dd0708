"""Whether a process stays inside `host_memory`, for models whose CPU kernels allocate much inside themselves.

Each trains for two steps under a ladder of budgets. A budget is what is resident at the start, and some room.
"""

import argparse
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from process import peak_resident
from torch import nn

import zcore
from zcore_zoo import spawn

MB = 10**6
ROOMS = range(60 * MB, 481 * MB, 30 * MB)


class Recurrent(nn.LSTM):
    """It gives only its output."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return super().forward(x)[0]


def up_and_down() -> nn.Module:
    down = nn.Conv2d(3, 32, 3, padding=1), nn.GroupNorm(8, 32), nn.SiLU(), nn.Conv2d(32, 32, 3, 2, 1)
    return nn.Sequential(*down, nn.ConvTranspose2d(32, 16, 4, 2, 1), nn.PixelShuffle(2), nn.Conv2d(4, 3, 3))


def with_channels_last() -> nn.Module:
    model: Any = up_and_down()
    return model.to(memory_format=torch.channels_last)


def residual_stem() -> nn.Module:
    return nn.Sequential(nn.Conv2d(3, 64, 7, 2, 3), nn.BatchNorm2d(64), nn.MaxPool2d(3, 2), nn.Conv2d(64, 64, 3))


def vocoder() -> nn.Module:
    return nn.Sequential(nn.Conv1d(1, 64, 10, 5), nn.GELU(), nn.ConvTranspose1d(64, 32, 16, 8), nn.Conv1d(32, 1, 7))


# Each with the shape of its batch.
MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "A ResNet's stem": (residual_stem, (16, 3, 224, 224)),
    "Down and up, as in a U-Net": (up_and_down, (8, 3, 160, 160)),
    "The same, channels last": (with_channels_last, (8, 3, 160, 160)),
    "Depthwise": (lambda: nn.Sequential(nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 7, groups=32)), (16, 3, 128, 128)),
    "Volumes": (lambda: nn.Sequential(nn.Conv3d(1, 8, 3), nn.ReLU(), nn.Conv3d(8, 8, 3)), (1, 1, 64, 96, 96)),
    "Audio": (vocoder, (2, 1, 64000)),
    "An LSTM": (lambda: Recurrent(64, 128, 2), (200, 64, 64)),
    "An encoder layer with dropout": (lambda: nn.TransformerEncoderLayer(128, 4, 512), (512, 8, 128)),
}


class Outcome(NamedTuple):
    """Of one job."""

    trained: bool
    growth: int
    """How far its peak lies above what was resident at the start."""


def train(model: Any, optimizer: torch.optim.Optimizer, batch: torch.Tensor) -> None:
    for _ in range(2):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def job(name: str, room: int | None) -> Outcome:
    """With no room given, it is plain PyTorch. A first job with no budget does the imports."""
    build, shape = MODELS[name]
    model, batch = build(), torch.randn(shape)
    with zcore.launch(placement="auto") as engine:
        train(*engine.prepare(first := build(), torch.optim.SGD(first.parameters())), batch)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    resident, optimizer = peak_resident(), torch.optim.SGD(model.parameters())
    try:
        if room is not None:
            zcore.launch(placement="auto", host_memory=resident + room).prepare(model, optimizer)
        train(model, optimizer, batch)
    except zcore.ZcoreError:
        return Outcome(False, peak_resident() - resident)
    return Outcome(True, peak_resident() - resident)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"| Model | Plain PyTorch takes, MB | Least room that trains, MB | Budgets exceeded, of {len(ROOMS)} |")
    print("|---|---|---|---|")
    for name in MODELS:
        plain, *outcomes = (spawn(functools.partial(job, name, room), 1)[0] for room in (None, *ROOMS))
        ladder = list(zip(ROOMS, outcomes, strict=True))
        least = next((room // MB for room, outcome in ladder if outcome.trained), "None")
        exceeded = sum(outcome.growth > room for room, outcome in ladder)
        print(f"| {name} | {plain.growth // MB} | {least} | {exceeded} |", flush=True)


if __name__ == "__main__":
    main()
