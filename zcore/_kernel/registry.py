"""Finds the installed plugins and turns a name into what it stands for."""

import contextlib
import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import attrs
import importlib_metadata
import pluggy

from zcore._kernel.errors import ZcoreError, suggestion
from zcore._kernel.hookspecs import PLUGIN_API, Factory, Hooks

_HOOKS = [name for name in vars(Hooks) if name.startswith("zcore_")]
KINDS = tuple(name.removeprefix("zcore_") for name in _HOOKS if name != "zcore_status")

_HOMES = {
    ("sharding", "bucket"): "zcore-shard-bucket",
    ("sharding", "tensor"): "zcore-shard-tensor",
    ("placement", "host"): "zcore-gemini",
    ("placement", "static"): "zcore-gemini",
    ("placement", "auto"): "zcore-gemini",
    ("activations", "auto"): "zcore-gemini",
    ("offload", "host"): "zcore-optim-nvme",
    ("offload", "nvme"): "zcore-optim-nvme",
    ("topology", "expert"): "zcore-moe-ep",
    ("topology", "context"): "zcore-context",
    ("topology", "tensor"): "zcore-tensor",
    ("weights", "bitsandbytes"): "zcore-quantized",
    ("weights", "torchao"): "zcore-quantized",
    ("optimizers", "bitsandbytes"): "zcore-quantized",
    ("optimizers", "torchao"): "zcore-quantized",
    ("optimizers", "transformers"): "zcore-transformers",
}


def home_of(kind: str, name: str) -> str | None:
    """The first-party distribution that provides a name."""
    return _HOMES.get((kind, name))


@attrs.define
class Plugin:
    """One entry point, and what it provides or why it cannot."""

    distribution: str
    version: str
    module: str
    provides: dict[str, dict[str, Factory]] = attrs.Factory(dict)
    status: Callable[[], str] | None = None
    error: str | None = None


class Registry:
    """The plugins that are installed now. A faulty one spoils only what it provides."""

    def __init__(self) -> None:
        points = importlib_metadata.entry_points(group="zcore")
        self.plugins = sorted((_read(point) for point in points), key=lambda p: (p.distribution, p.module))

    def names(self, kind: str) -> list[str]:
        return sorted({name for plugin in self.plugins if not plugin.error for name in plugin.provides.get(kind, ())})

    def spelling(self, kind: str, name: str) -> str:
        """A name in the letter case that it is registered in."""
        known = [*self.names(kind), *(each for other, each in _HOMES if other == kind)]
        return name if name in known else next((each for each in known if each.lower() == name.lower()), name)

    def clash(self, kind: str, name: str) -> str | None:
        claimants = self._claimants(kind, name)
        if len(claimants) < 2:
            return None
        rivals = " and ".join(plugin.distribution for plugin in claimants)
        return f'{kind} "{name}" is claimed by {rivals}. Uninstall all but one of them.'

    def load(self, kind: str, name: str) -> Callable[..., Any]:
        """Import the factory that is registered under a name."""
        if clash := self.clash(kind, name):
            raise ZcoreError(clash)
        claimants = self._claimants(kind, name)
        if not claimants:
            raise ZcoreError(self._not_installed(kind, name))
        (plugin,) = claimants
        if plugin.error:
            raise ZcoreError(f'{kind} "{name}" cannot be used: {plugin.distribution} {plugin.error}')
        factory = plugin.provides[kind][name]
        try:
            return pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
        except Exception as error:
            raise ZcoreError(f'{kind} "{name}" cannot be used: {plugin.distribution} {_broken(error)}') from error

    def create(self, kind: str, name: str, options: Mapping[str, Any]) -> Any:
        factory, label = self.load(kind, name), f'{kind} "{name}"'
        options = _checked(label, factory, options) if options else {}  # a signature is slow to read in a forked rank
        try:
            return factory(**options)
        except ZcoreError:
            raise
        except Exception as error:
            _checked(label, factory, options)  # one may be missing
            raise ZcoreError(f"{label} could not be made from the options {options}: {error!r}") from error

    def default_sharding(self, ranks: int) -> str | None:
        """The name to use if the user gives none. None means that no plugin is needed."""
        names = self.names("sharding")
        if "bucket" in names or len(names) == 1:
            return "bucket" if "bucket" in names else names[0]
        if ranks == 1:
            return None
        if names:
            raise ZcoreError(
                f'Several shardings are installed: {", ".join(names)}. Name one, as sharding="{names[0]}".'
            )
        raise ZcoreError(f"{ranks} ranks need a sharding plugin: {self._not_installed('sharding', 'bucket')}")

    def _claimants(self, kind: str, name: str) -> list[Plugin]:
        claimants = [plugin for plugin in self.plugins if name in plugin.provides.get(kind, ())]
        return [plugin for plugin in claimants if not plugin.error] or claimants[:1]

    def _not_installed(self, kind: str, name: str) -> str:
        names = self.names(kind)
        home = home_of(kind, name)
        advice = f" It is in {home}." if home else suggestion(name, [*names, *(n for k, n in _HOMES if k == kind)])
        # What a plugin that does not load would have provided is unknown, so it may be the one that was meant.
        faults = "".join(f" The plugin {plugin.distribution} {plugin.error}" for plugin in self.plugins if plugin.error)
        return f'{kind} "{name}" is not installed (installed: {", ".join(names) or "none"}).{advice}{faults}'


def _checked(label: str, factory: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(factory)
    options = dict(_as_declared(signature, key, value) for key, value in options.items())
    try:
        signature.bind(**options)
    except TypeError as error:
        known = list(signature.parameters)
        hints = "".join(suggestion(option, known) for option in options if option not in known)
        raise ZcoreError(f"{label}: {error}.{hints} Its options: {', '.join(known) or 'none'}.") from None
    return options


def _as_declared(signature: inspect.Signature, key: str, value: Any) -> tuple[str, Any]:
    """An option under its parameter's name. Text becomes the number or truth value that the annotation asks for."""
    if key not in signature.parameters:
        key = {each.lower(): each for each in signature.parameters}.get(key.lower(), key)
    if isinstance(value, str) and key in signature.parameters:
        kinds, text = set(re.findall(r"\w+", str(signature.parameters[key].annotation))), value.strip().lower()
        with contextlib.suppress(ValueError, KeyError):
            if "str" in kinds:
                return key, value
            if "float" in kinds:
                return key, float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            if "int" in kinds:
                return key, int(text)
            if "bool" in kinds:
                return key, {"true": True, "false": False}[text]
    return key, value


def installed(kind: str) -> Mapping[str, Callable[..., Any]]:
    """The factories of a kind by name, such as `installed("sharding")`. Each is imported when it is looked up."""
    if kind not in KINDS:
        raise ZcoreError(f'"{kind}" is no kind of plugin.{suggestion(kind, KINDS)} The kinds: {", ".join(KINDS)}.')
    return _Factories(Registry(), kind)


@attrs.frozen(eq=False)
class _Factories(Mapping[str, Callable[..., Any]]):
    """Lists names without importing what they stand for."""

    _registry: Registry
    _kind: str

    def __getitem__(self, name: str) -> Callable[..., Any]:
        if name not in self:
            raise KeyError(name)
        return self._registry.load(self._kind, name)

    def __contains__(self, name: object) -> bool:
        return name in self._registry.names(self._kind)

    def __iter__(self) -> Any:
        return iter(self._registry.names(self._kind))

    def __len__(self) -> int:
        return len(self._registry.names(self._kind))


def _broken(error: Exception) -> str:
    return f"failed to load ({type(error).__name__}: {error}). Reinstall or uninstall it."


def _read(point: importlib_metadata.EntryPoint) -> Plugin:
    assert point.dist is not None
    plugin = Plugin(point.dist.name, point.dist.version, point.value)
    try:
        module = point.load()
        plugin.error = _call_hooks(plugin, module)
        api = getattr(module, "ZCORE_PLUGIN_API", 1)
        if api != PLUGIN_API:
            plugin.error = (
                f"is written for plugin API {api}, but zcore-kernel provides {PLUGIN_API}. "
                "Install versions of the two that match."
            )
    except Exception as error:
        plugin.error = _broken(error)
    return plugin


def _call_hooks(plugin: Plugin, module: object) -> str | None:
    """Fill in what a plugin provides, and return what is wrong with its hooks."""
    manager = pluggy.PluginManager("zcore")
    manager.add_hookspecs(Hooks)
    manager.register(module)
    for kind in KINDS:
        for factories in getattr(manager.hook, f"zcore_{kind}")():
            if not isinstance(factories, Mapping):
                return f"returns {factories!r} from zcore_{kind}. It must return a dict of factories by name."
            plugin.provides[kind] = dict(factories)
    if manager.hook.zcore_status.get_hookimpls():
        plugin.status = lambda: " ".join(manager.hook.zcore_status())
    implemented = [caller.name for caller in manager.get_hookcallers(module) or ()]
    for name in implemented:
        if name not in _HOOKS:
            return f"implements {name}, which is no hook.{suggestion(name, _HOOKS)} The hooks: {', '.join(_HOOKS)}."
    for name in _HOOKS:
        if hasattr(module, name) and name not in implemented:
            return f"defines {name} without marking it. Decorate it with @zcore.hookimpl."
    return None
