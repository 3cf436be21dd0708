"""Accelerate's data loaders and scheduler, where ranks share a batch. See the note in _groups.py."""

import functools
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, get_sampler
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils import initialize_tensors

from zcore_transformers import _private
from zcore_transformers._groups import Groups


class _Mark(NamedTuple):
    """It stands as a loader's `torch_device_mesh`, which `skip_first_batches` hands on to the loader that it makes."""

    groups: Groups
    generators: list[torch.Generator]
    mesh_dim_names: tuple[str, ...] = ()


class _Shard(DataLoaderShard):  # type: ignore[misc]
    """Every rank of a group reads the group's batches."""

    def __iter__(self) -> Iterator[Any]:
        self.torch_device_mesh.groups.share_random_state(self.torch_device_mesh.generators)
        yield from super().__iter__()


class _Dispatcher(DataLoaderDispatcher):  # type: ignore[misc]
    """Rank 0 reads a batch for each group, and sends them to all. A rank keeps its group's."""

    def __iter__(self) -> Iterator[Any]:
        self.torch_device_mesh.groups.share_random_state()  # for what the loop draws before its first forward pass
        yield from super().__iter__()

    def _fetch_batches(self, iterator: Any) -> Any:
        """Accelerate takes the process with the first slice for the one that reads, but a whole group has it."""
        rank, index = PartialState().process_index, self.state.process_index
        self.state.process_index = rank
        try:
            batch, info = super()._fetch_batches(iterator)
        finally:
            self.state.process_index = index
        is_sent_one = index == 0 and rank != 0 and info[0] is not None
        return initialize_tensors(info[0]) if is_sent_one else batch, info

    def adjust_state_dict_for_prefetch(self) -> None:
        with self.torch_device_mesh.groups.as_processes():
            super().adjust_state_dict_for_prefetch()


class GroupScheduler(AcceleratedScheduler):  # type: ignore[misc]
    """It takes one step for each group's batch, where Accelerate's takes one for each rank."""

    groups: Groups

    def step(self, *args: Any, **kwargs: Any) -> None:
        with self.groups.as_processes():
            super().step(*args, **kwargs)


def share(loader: Any, given: Any, groups: Groups) -> None:
    """Change, in place, the loader that Accelerate has made of the given one."""
    _keep_marks()
    owned = (getattr(each, "generator", None) for each in (given, get_sampler(given), given.dataset))
    _adapt(loader, _Mark(groups, [each for each in owned if isinstance(each, torch.Generator)]))


def _adapt(loader: Any, mark: _Mark) -> None:
    loader.torch_device_mesh, groups = mark, mark.groups
    if is_dispatcher := isinstance(loader, DataLoaderDispatcher):
        device = PartialState().device
        loader.state = types.SimpleNamespace(num_processes=groups.count, process_index=groups.index, device=device)
    # Accelerate's loaders hide `__class__` behind a property.
    vars(object)["__class__"].__set__(loader, _Dispatcher if is_dispatcher else _Shard)


@functools.cache
def _keep_marks() -> None:
    """From now on a loader that is made from a marked one is adapted too. Others stay as they are."""
    _private.require("accelerate", DataLoaderDispatcher, "_fetch_batches", "adjust_state_dict_for_prefetch")

    def adapting(stock: Any) -> Any:
        @functools.wraps(stock)
        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **kwargs)
            if isinstance(mark := kwargs.get("torch_device_mesh"), _Mark):
                _adapt(self, mark)

        return init

    for cls in (DataLoaderShard, DataLoaderDispatcher):
        cls.__init__ = adapting(cls.__init__)
