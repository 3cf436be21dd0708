"""Turns the settings that name plugins into instances."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from zcore._kernel.checkpoints import CheckpointFormat
from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import OffloadStrategy
from zcore._kernel.placement import PlacementStrategy
from zcore._kernel.registry import Registry
from zcore._kernel.settings import Named, Settings
from zcore._kernel.sharding import ShardingStrategy
from zcore._kernel.topology import TopologyStrategy
from zcore._kernel.transform import Transform

_BASES: dict[str, type] = {
    "sharding": ShardingStrategy,
    "placement": PlacementStrategy,
    "offload": OffloadStrategy,
    "topology": TopologyStrategy,
    "checkpoints": CheckpointFormat,
    "transforms": Transform,
}
_ALWAYS = tuple(Named(name, {}) for name in ("model_libraries", "tied_embeddings", "large_products"))
"""The transforms that ship with the kernel. They come before any that the user names."""


@attrs.frozen(kw_only=True)
class Plugins:
    """What one engine is composed of."""

    sharding: ShardingStrategy
    placement: PlacementStrategy
    offload: OffloadStrategy
    topology: TopologyStrategy
    checkpoints: CheckpointFormat
    transforms: Sequence[Transform]

    def closers(self) -> list[Callable[[], None]]:
        singles = self.sharding, self.placement, self.offload, self.topology, self.checkpoints
        return [each.close for each in singles] + [each.close for each in self.transforms]


def compose(settings: Settings, registry: Registry) -> Plugins:
    singles = {kind: _create(kind, getattr(settings, kind), registry) for kind in _BASES if kind != "transforms"}
    return Plugins(**singles, transforms=compose_transforms(settings, registry))


def compose_transforms(settings: Settings, registry: Registry) -> list[Transform]:
    named = [each for each in settings.transforms if each not in _ALWAYS]
    return [_create("transforms", each, registry) for each in (*_ALWAYS, *named)]


def label(value: object, kind: str, registry: Registry) -> str:
    """A setting as the ranks compare it, and as errors show it."""
    if isinstance(value, tuple) and kind in _BASES:
        return f"[{', '.join(label(each, kind, registry) for each in value)}]"
    if isinstance(value, Named):
        options = "".join(f" {key}={option!r}" for key, option in sorted(value.options.items()))
        return f'"{registry.spelling(kind, value.name)}"{options}'
    return type(value).__name__ if isinstance(value, tuple(_BASES.values())) else repr(value)


def _create(kind: str, value: object, registry: Registry) -> Any:
    made = value
    if isinstance(value, Named):
        made = registry.create(kind, registry.spelling(kind, value.name), value.options)
    if not isinstance(made, _BASES[kind]):
        raise ZcoreError(
            f"{kind}={label(value, kind, registry)} gives {made!r}, which is not a zcore.{_BASES[kind].__name__}. "
            'A strategy is a name, a table with "name" in it, or an instance of that class.'
        )
    return made
