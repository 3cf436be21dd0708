"""What both strategies have in common. Each is Lightning's DDP strategy, for its way of starting and joining ranks."""

import importlib.metadata
import inspect
import os
from typing import Any

import torch
import torch.distributed as dist

import zcore
from zcore import Engine, ZcoreError
from zcore_lightning._groups import Groups, plain

_TESTED = "2.6"
_LIGHTNINGS = ("accelerator", "parallel_devices", "cluster_environment", "process_group_backend", "start_method")


class EngineStrategy:
    """The first base of a strategy. It has the settings, and the engine once the ranks have started."""

    root_device: torch.device

    def __init__(
        self, path: str | os.PathLike[str] | None = None, *, sharded_checkpoints: bool = True, **settings: Any
    ) -> None:
        super().__init__(**{name: settings.pop(name) for name in _LIGHTNINGS if name in settings})
        self._path, self._settings, self._is_sharded = path, settings, sharded_checkpoints
        self._engine: Engine | None = None
        self._groups: Groups | None = None  # None where each rank has a batch of its own

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ZcoreError("The strategy has no engine until its ranks have started, in fit() or fabric.launch().")
        return self._engine

    def _launch(self) -> Engine:
        self._engine = self._engine or zcore.launch(self._path, **{"device": self.root_device} | self._settings)
        if self._groups is None and self._engine.data_size < self._engine.world_size:
            self._groups = Groups(self._engine)
        return self._engine

    # Ranks that share a batch

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        if self._groups is None:
            return super().distributed_sampler_kwargs  # type: ignore[misc]
        return {"num_replicas": self.engine.data_size, "rank": self.engine.data_rank}

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._groups is not None:
            self._groups.adapt_loader(dataloader)
        return dataloader

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        gathered = super().all_gather(tensor if self._groups is None else plain(tensor), group, sync_grads)  # type: ignore[misc]
        return gathered[self._groups.firsts] if self._groups is not None and _is_everyone(group) else gathered

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        """Every rank has a vote."""
        groups, self._groups = self._groups, None
        try:
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        finally:
            self._groups = groups

    def _to_reduce(self, tensor: Any, group: Any, reduction: Any) -> Any:
        if self._groups is None or not isinstance(tensor, torch.Tensor):
            return tensor
        return self._groups.to_reduce(tensor, reduction) if _is_everyone(group) else plain(tensor)


def _is_everyone(group: Any) -> bool:
    return group is None or group is dist.group.WORLD


def require_overridden(cls: type, stock: type, *own: str) -> None:
    """If Lightning renamed a method, the override would silently not run. `own` has the class's new names."""
    methods = [name for name, value in vars(cls).items() if inspect.isfunction(value) or isinstance(value, property)]
    if missing := [name for name in methods if name not in own and not hasattr(stock, name)]:
        raise ZcoreError(
            f"In lightning {importlib.metadata.version('lightning')}, {stock.__name__} has no {' or '.join(missing)}, "
            f"which zcore-lightning overrides. Install the version that it is tested with: {_TESTED}."
        )
