"""Turns the settings that name plugins into instances."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import attrs
from torch.distributed.device_mesh import DeviceMesh

from zcore._kernel.activations import ActivationStrategy
from zcore._kernel.checkpoints import CheckpointFormat
from zcore._kernel.errors import ZcoreError
from zcore._kernel.observer import Observer
from zcore._kernel.offload import OffloadStrategy
from zcore._kernel.placement import PlacementStrategy
from zcore._kernel.registry import Registry
from zcore._kernel.settings import Named, Settings
from zcore._kernel.sharding import ShardingStrategy
from zcore._kernel.topology import TopologyStrategy
from zcore._kernel.transform import Transform
from zcore._runtime.engine.arrangement import topologies_for
from zcore._runtime.engine.topologies import Topologies
from zcore._runtime.engine.transforms import NamedTransform
from zcore._runtime.exchange.alone import Alone
from zcore._runtime.storage.wrapping import Wrapper, Wrappers

_BASES: dict[str, type] = {
    "sharding": ShardingStrategy,
    "placement": PlacementStrategy,
    "activations": ActivationStrategy,
    "offload": OffloadStrategy,
    "topology": TopologyStrategy,
    "checkpoints": CheckpointFormat,
    "transforms": Transform,
    "observers": Observer,
}
_ALWAYS = {
    "transforms": ("model_libraries", "tied_embeddings", "large_products"),
    "observers": ("report", "profiler", "log"),
}
"""The kinds that stack, with those of each that ship with the kernel. They come before any that the user names."""


class _Reporter(Protocol):
    """The observer "report"."""

    def report(self) -> dict[str, Any]: ...


@attrs.frozen(kw_only=True)
class Plugins:
    """What one engine is composed of."""

    sharding: ShardingStrategy
    placement: PlacementStrategy
    activations: ActivationStrategy
    offload: OffloadStrategy
    topology: TopologyStrategy
    device_mesh: DeviceMesh | None
    """The user's own arrangement of the ranks, from the setting `topology`."""
    checkpoints: CheckpointFormat
    transforms: Sequence[NamedTransform]
    observers: Sequence[tuple[str, Observer]]
    """Each with its label."""

    def report(self) -> dict[str, Any]:
        _, first = self.observers[0]
        report = cast(_Reporter, first).report()
        report["activations"] = {module: dict(sizes) for module, sizes in self.activations.report().items()}
        return report

    def wrappers(self) -> Wrappers:
        """Of those plugins that have a `wrap_slot` of their own."""
        plugins: list[tuple[str, Transform | OffloadStrategy]] = [
            (each.label, each.transform) for each in self.transforms
        ]
        plugins.append((f"offload {type(self.offload).__name__}", self.offload))
        defaults = Transform.wrap_slot, OffloadStrategy.wrap_slot
        return Wrappers(
            [
                Wrapper(name, each.wrap_slot)
                for name, each in plugins
                if getattr(each.wrap_slot, "__func__", None) not in defaults
            ]
        )

    def closers(self) -> list[Callable[[], None]]:
        singles = self.sharding, self.placement, self.activations, self.offload, self.topology, self.checkpoints
        return [each.close for each in singles] + [each.close for each in self.transforms]


def with_a_sharding(settings: Settings, registry: Registry, ranks: int) -> Settings:
    """The settings, with the default sharding if they name none."""
    if settings.sharding is not None:
        return settings
    return attrs.evolve(settings, sharding=registry.default_sharding(ranks) or Alone())


def compose(settings: Settings, registry: Registry) -> Plugins:
    singles: dict[str, Any] = {}
    singles["topology"], singles["device_mesh"] = _compose_topology(settings.topology, registry)
    for kind in [kind for kind in _BASES if kind not in _ALWAYS and kind not in singles]:
        chosen = getattr(settings, kind)
        if kind == "activations" and chosen is None:
            chosen = Named(singles["placement"].default_activations, {})
        singles[kind] = _create(kind, chosen, registry)
    observers = _stack("observers", settings, registry)
    return Plugins(**singles, transforms=compose_transforms(settings, registry), observers=observers)


def _compose_topology(chosen: object, registry: Registry) -> tuple[TopologyStrategy, DeviceMesh | None]:
    """An axis of a `DeviceMesh` brings its topology along, unless that is listed too."""
    listed = list(chosen) if isinstance(chosen, tuple) else [chosen]
    mesh = next((each for each in listed if isinstance(each, DeviceMesh)), None)
    listed = [each for each in listed if each is not mesh]
    members = [_create("topology", each, registry) for each in listed]
    if mesh is not None:
        named = {each.name.lower() for each in listed if isinstance(each, Named)}
        taken = {axis.name for member in members for axis in member.named_axes([0] * mesh.size())}
        wanted = [name for axis, name in topologies_for(mesh).items() if name not in named and axis not in taken]
        members += [_create("topology", Named(name, {}), registry) for name in wanted]
    members = members or [_create("topology", Named("data", {}), registry)]
    return members[0] if len(members) == 1 else Topologies(members), mesh


def compose_transforms(settings: Settings, registry: Registry) -> list[NamedTransform]:
    return [NamedTransform(*labelled) for labelled in _stack("transforms", settings, registry)]


def _stack(kind: str, settings: Settings, registry: Registry) -> list[tuple[str, Any]]:
    always = [Named(name, {}) for name in _ALWAYS[kind]]
    chosen = always + [each for each in getattr(settings, kind) if each not in always]
    return [(label(each, kind, registry), _create(kind, each, registry)) for each in chosen]


def label(value: object, kind: str, registry: Registry) -> str:
    """A setting as the ranks compare it, and as errors show it."""
    if isinstance(value, tuple) and kind in _BASES:
        return f"[{', '.join(label(each, kind, registry) for each in value)}]"
    if isinstance(value, DeviceMesh):
        return f"DeviceMesh {value.mesh_dim_names} of {value.mesh.tolist()}"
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
