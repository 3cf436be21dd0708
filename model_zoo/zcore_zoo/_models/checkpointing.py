"""Registers a model twice: as it is, and with activation checkpointing."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from zcore_zoo._registry import ModelZoo


def register_both(
    zoo: ModelZoo,
    name: str,
    model_fn: Callable[[], torch.nn.Module],
    data_fn: Callable[[], Any],
    loss_fn: Callable[[Any], torch.Tensor],
    blocks: Callable[[Any], Iterable[torch.nn.Module]],
    tags: Sequence[str],
    requires: Iterable[str] = (),
) -> None:
    def checkpointed() -> torch.nn.Module:
        model = model_fn()
        for block in blocks(model):
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        return model

    zoo.register(name, model_fn, data_fn, loss_fn, tags=tags, requires=requires)
    zoo.register(
        f"{name}_checkpointed", checkpointed, data_fn, loss_fn, tags=[*tags, "checkpointed"], requires=requires
    )
