"""Finds the plugin that knows a weight's or an optimizer's class, by the package that the class comes from."""

import functools
from typing import Any, cast

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.libraries import OptimizerRules, WeightFormat
from zcore._kernel.registry import Registry, home_of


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
