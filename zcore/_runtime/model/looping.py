"""Keeps weights gathered during a method that calls its module again and again, as `generate` does for each token."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from zcore._kernel.transform import Transform
from zcore._runtime.model.calls import units_of
from zcore._runtime.model.wrappers import WrappedMethod
from zcore._runtime.storage.units import Unit
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.placer import Placer


@attrs.define(eq=False)
class LoopingMethods:
    """Wraps the methods that the transforms name."""

    _pager: Pager
    _placer: Placer
    _transforms: Sequence[Transform]

    def wrap(self, model: torch.nn.Module) -> None:
        for module in model.modules():
            for name in {name for transform in self._transforms for name in transform.looping_methods(module)}:
                if not isinstance(method := getattr(module, name), WrappedMethod):
                    vars(module)[name] = WrappedMethod(method, functools.partial(self._call, module))

    def _call(self, module: torch.nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._pager.pinned(self._that_fit(units_of(module))):
            return method(*args, **kwargs)

    def _that_fit(self, units: Sequence[Unit]) -> list[Unit]:
        """They get half of the device's spare room, since a cache grows meanwhile. All ranks choose alike."""
        room, chosen = self._placer.spare // 2, []
        for unit in dict.fromkeys(units):
            if not unit.stays_whole and unit.info.gathered <= room:
                room -= unit.info.gathered
                chosen.append(unit)
        return chosen
