"""The hooks for other libraries' classes: quantized weights, and optimizers.

No setting names these plugins. Each is registered under a library's package, and is asked about that library's classes.
"""

import abc
import contextlib
import functools
from collections.abc import Mapping
from typing import Any, cast

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.registry import Registry, home_of


class WeightFormat(abc.ABC):
    """Says which plain tensors a frozen weight is made of, such as its codes and their scales.

    The engine shards each of them in place, so the weight is whole again wherever they are gathered.
    """

    @abc.abstractmethod
    def inner_tensors(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor] | None:
        """By name: the very objects that it computes with, besides any memory of its own.

        None for a class that this format does not know, and for a weight that has yet to be quantized.
        """

    def adapt(self, module: torch.nn.Module, parameter: torch.Tensor, device: torch.device) -> None:  # noqa: B027
        """Make a weight and its layer ready to be sharded, and to run on a device. It may be called again later."""


class OptimizerRules(abc.ABC):
    """Says how a library's optimizers may be divided over the ranks."""

    @abc.abstractmethod
    def update(self, optimizer: torch.optim.Optimizer) -> str | None:
        """What its `zcore_update` would be. None for a class that these rules do not know."""

    def standing_in(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[torch.Tensor, torch.Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Around each call of `step` in which other tensors take parameters' places. It maps each to its parameter."""
        return contextlib.nullcontext()


def weight_format(parameter: torch.Tensor) -> WeightFormat | None:
    """The one that its class has as `zcore_format`, or else an installed one for the class's library."""
    cls = type(parameter)
    return getattr(cls, "zcore_format", None) or _plugin_for("weights", WeightFormat, cls)


def may_quantize(module: torch.nn.Module) -> bool:
    """Whether it is a layer of a library that has a format."""
    return _plugin_for("weights", WeightFormat, cast(type, type(module))) is not None


def rules_for(optimizer: torch.optim.Optimizer) -> OptimizerRules | None:
    return _plugin_for("optimizers", OptimizerRules, cast(type, type(optimizer)))


def missing_plugin(kind: str, value: object) -> str | None:
    """The first-party distribution that would know an object's library, if no plugin that is installed does."""
    packages = _packages_of(type(value))
    homes = [home for package in packages if (home := home_of(kind, package))]
    return homes[0] if homes and set(packages).isdisjoint(Registry().names(kind)) else None


def _packages_of(cls: type) -> list[str]:
    """Those of a class and its bases, but for the ones that every tensor or optimizer has."""
    packages = dict.fromkeys(base.__module__.partition(".")[0] for base in cls.__mro__)
    return [package for package in packages if package not in ("torch", "zcore", "builtins")]


@functools.lru_cache(maxsize=256)
def _plugin_for(kind: str, base: type, cls: type) -> Any:
    if not (packages := _packages_of(cls)):
        return None
    registry = Registry()
    if (package := next((each for each in packages if each in registry.names(kind)), None)) is None:
        return None
    if not isinstance(plugin := registry.create(kind, package, {}), base):
        raise ZcoreError(f'{kind} "{package}" gives {plugin!r}, which is not a zcore.{base.__name__}.')
    return plugin
