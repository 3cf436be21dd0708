"""Ranks that share a batch. To samplers, seeds and sums, each such group is one process."""

import functools
import os
import random
from collections.abc import Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from lightning.fabric.utilities.seed import pl_worker_init_function
from lightning_utilities import apply_to_collection
from torchmetrics import Metric
from torchmetrics.utilities.distributed import gather_all_tensors

from zcore import Engine

_NEUTRAL = {"sum": 0, "product": 1}
"""For each reduction that a repeat would change, the value that does not."""


class Groups:
    """The first rank of each speaks for it. Every rank makes it."""

    def __init__(self, engine: Engine) -> None:
        shares = _from_all_ranks(engine.data_rank)
        self._engine, self.firsts = engine, [shares.index(share) for share in range(engine.data_size)]
        self._first = self.firsts[engine.data_rank]

    def adapt_loader(self, loader: Any) -> None:
        """Lightning would seed its workers by the rank."""
        init = getattr(loader, "worker_init_fn", False)
        is_to_be_set = init is None and int(os.environ.get("PL_SEED_WORKERS", 0))
        if is_to_be_set or getattr(init, "func", None) is pl_worker_init_function:
            loader.worker_init_fn = functools.partial(pl_worker_init_function, rank=self._engine.data_rank)
        self.share_random_state()

    def share_random_state(self) -> None:
        """Take on the first rank's, so that samplers, collators and workers draw alike. A rank alone keeps its own."""
        if not self._engine.all_ranks_reach("the sharing of random states"):
            return
        device = self._engine.device
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        own = random.getstate(), numpy.random.get_state(), torch.get_rng_state(), on_device
        states = _from_all_ranks(own if dist.get_rank() == self._first else None)
        pythons, numpys, on_host, on_device = states[self._first]
        random.setstate(pythons)
        numpy.random.set_state(numpys)
        torch.set_rng_state(on_host)
        if on_device is not None:
            torch.get_device_module(device).set_rng_state(on_device, device)

    def to_reduce(self, tensor: torch.Tensor, reduction: Any) -> torch.Tensor:
        """What this rank adds to a reduction over all ranks, which Lightning makes in place."""
        name = reduction if isinstance(reduction, str) else getattr(reduction, "name", "sum")
        tensor = plain(tensor)
        if name.lower() in _NEUTRAL and dist.get_rank() != self._first:
            tensor.detach().fill_(_NEUTRAL[name.lower()])
        return tensor


def count_each_batch_once(module: torch.nn.Module, groups: Groups | None) -> None:
    """In its torchmetrics, unless they have been told how to synchronize. It undoes what an earlier call has done."""
    for metric in module.modules():
        if not isinstance(metric, Metric) or metric.process_group is not None:
            continue
        if metric.dist_sync_fn is None or getattr(metric.dist_sync_fn, "func", None) is _gather_states:
            metric.dist_sync_fn = groups and functools.partial(_gather_states, groups.firsts)


def _gather_states(firsts: Sequence[int], state: torch.Tensor, group: Any = None) -> list[torch.Tensor]:
    states = gather_all_tensors(plain(state), group)
    return [states[rank] for rank in firsts]


def plain(data: Any) -> Any:
    """A model's output may be divided over the group. This makes it whole, so every rank of the group calls it."""

    def whole(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is torch.Tensor:
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    return apply_to_collection(data, torch.Tensor, whole, allow_frozen=True)


def _from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
