"""What both strategies have in common. Each is Lightning's DDP strategy, for its way of starting and joining ranks."""

import importlib.metadata
import inspect
import os
from typing import Any

import torch

import zcore
from zcore import Engine, ZcoreError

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

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ZcoreError("The strategy has no engine until its ranks have started, in fit() or fabric.launch().")
        return self._engine

    def _launch(self) -> Engine:
        self._engine = self._engine or zcore.launch(self._path, **{"device": self.root_device} | self._settings)
        return self._engine


def require_overridden(cls: type, stock: type, *own: str) -> None:
    """If Lightning renamed a method, the override would silently not run. `own` has the class's new names."""
    methods = [name for name, value in vars(cls).items() if inspect.isfunction(value) or isinstance(value, property)]
    if missing := [name for name in methods if name not in own and not hasattr(stock, name)]:
        raise ZcoreError(
            f"In lightning {importlib.metadata.version('lightning')}, {stock.__name__} has no {' or '.join(missing)}, "
            f"which zcore-lightning overrides. Install the version that it is tested with: {_TESTED}."
        )
