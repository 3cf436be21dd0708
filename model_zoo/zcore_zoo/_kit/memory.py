"""A strategy must not leak, during training or after it."""

from collections.abc import Mapping
from typing import Any

import torch

import zcore
from zcore_zoo._kit import KINDS
from zcore_zoo._live import live_bytes
from zcore_zoo._registry import model_zoo


def _held(device: torch.device) -> int:
    return sum(map(live_bytes, {"cpu", device.type}))


def memory_is_flat_and_given_back(entry: str, settings: Mapping[str, Any]) -> None:
    engine = zcore.launch(**settings)
    before = _held(engine.device)
    case = model_zoo[entry].case(engine.rank, engine.device)
    model = case.model()
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    held = []
    for _ in range(2):
        for _ in range(5):
            torch.manual_seed(0)
            case.loss(model, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
        engine.clip_grad_norm_(model, 1.0)  # with no gradients, it only waits for an update that was deferred
        held.append(_held(engine.device))
    assert held[1] <= held[0], f"Memory leaks: {(held[1] - held[0]) // 5} more bytes of tensors are alive each step."
    engine.close()
    device, _strategies = engine.device, [getattr(engine, kind) for kind in KINDS]
    del engine, model, optimizer  # the model's buffers stay with it
    kept = _held(device) - before
    assert kept <= 0, f"Memory leaks: {kept} bytes of tensors are still alive after close(). Drop them in close()."
