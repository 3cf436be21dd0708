"""Ranks that share a batch, as Accelerate is to see them.

Note: a group is one process
Scripts and Trainers work out batch sizes, schedules, loss factors and metrics from `accelerator.num_processes`,
`process_index` and `gather`. So those three speak of groups, and all that arithmetic stays right as it is. Accelerate's
global state goes on counting ranks, since it decides which one prints, and names the files of each.
"""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, PartialState, is_initialized
from accelerate.utils import operations

from zcore import Engine


class Groups:
    """They are numbered in the order of their first ranks, each of which speaks for its group. Every rank makes it."""

    def __init__(self, engine: Engine) -> None:
        shares = _from_all_ranks(engine.data_rank)
        self._engine, self._first = engine, shares.index(engine.data_rank)
        self._firsts = sorted({shares.index(share) for share in shares})
        self.count, self.index = len(self._firsts), self._firsts.index(self._first)
        self.is_first = dist.get_rank() == self._first

    @contextlib.contextmanager
    def as_processes(self) -> Iterator[None]:
        """Meanwhile Accelerate's global state counts groups too, for code that asks it directly."""
        state = PartialState()
        stock = state.num_processes, state.process_index
        state.num_processes, state.process_index = self.count, self.index
        try:
            yield
        finally:
            state.num_processes, state.process_index = stock
            if is_initialized():
                AcceleratorState()  # each such call copies the other state, and one may have been made meanwhile

    def gather(self, tensor: Any) -> Any:
        def of_each_group(own: torch.Tensor) -> torch.Tensor:
            parts = operations.gather(_plain(own)).tensor_split(dist.get_world_size())
            return torch.cat([parts[rank] for rank in self._firsts])

        return operations.recursively_apply(of_each_group, tensor, error_on_other_type=True)

    def own_objects(self, objects: Any) -> Any:
        """What this rank adds to Accelerate's `gather_object`, which joins the ranks' lists."""
        whole = operations.recursively_apply(_plain, objects)
        return whole if self.is_first else []

    def gather_object(self, object: Any) -> Any:
        return operations.gather_object(self.own_objects(object))

    def reduce(self, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
        """Repeats change neither a mean nor a maximum. Accelerate takes any other reduction for a sum."""
        tensors = operations.recursively_apply(_plain, tensor)
        if not self.is_first and reduction not in ("mean", "max"):
            tensors = operations.recursively_apply(torch.zeros_like, tensors)
        return operations.reduce(tensors, reduction, scale)

    def share_random_state(self, generators: Sequence[torch.Generator] = ()) -> None:
        """Take on the first rank's, so that samplers, collators and workers draw alike. A rank alone keeps its own."""
        if not self._engine.all_ranks_reach("the start of a data loader"):
            return
        device = self._engine.device
        on_device = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
        generators = [torch.default_generator, *generators]
        own = random.getstate(), numpy.random.get_state(), on_device, [each.get_state() for each in generators]
        pythons, numpys, on_device, states = _from_all_ranks(own if self.is_first else None)[self._first]
        random.setstate(pythons)
        numpy.random.set_state(numpys)
        if on_device is not None:
            torch.get_device_module(device).set_rng_state(on_device, device)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


latest: Groups | None = None
"""Those of the Accelerator that was made last, unless each of its ranks has a batch of its own."""


def _from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """Logits may be divided over the group, and a collective sends memory."""
    if type(tensor) is torch.Tensor:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())
