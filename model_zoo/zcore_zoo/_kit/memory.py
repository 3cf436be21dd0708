"""A strategy must not leak, during training or after it."""

import math
import time
from collections.abc import Mapping
from typing import Any

import torch

import zcore
from zcore_zoo._kit import KINDS
from zcore_zoo._live import live_bytes
from zcore_zoo._registry import model_zoo

_LOOKS = 5


def _held(device: torch.device, expected: float = math.inf) -> int:
    """A backend's thread may let go of a collective's tensors a moment after it has ended."""
    for _ in range(_LOOKS):
        if (size := sum(map(live_bytes, {"cpu", device.type}))) <= expected:
            break
        time.sleep(0.1)
    return size


def memory_is_flat_and_given_back(entry: str, settings: Mapping[str, Any]) -> None:
    engine = zcore.launch(**settings)
    before = _held(engine.device)
    case = model_zoo[entry].case(engine.data_rank, engine.device)
    model = case.model()
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    held: list[int] = []
    for _ in range(2):
        for _ in range(5):
            torch.manual_seed(0)
            case.loss(model, 0).backward()
            optimizer.step()
            optimizer.zero_grad()
        engine.clip_grad_norm_(model, 1.0)  # with no gradients, it only waits for an update that was deferred
        held.append(_held(engine.device, *held))
    assert held[1] <= held[0], f"Memory leaks: {(held[1] - held[0]) // 5} more bytes of tensors are alive each step."
    engine.close()
    device, _strategies = engine.device, [getattr(engine, kind) for kind in KINDS]
    del engine, model, optimizer  # the model's buffers stay with it
    kept = _held(device, before) - before
    assert kept <= 0, f"Memory leaks: {kept} bytes of tensors are still alive after close(). Drop them in close()."
