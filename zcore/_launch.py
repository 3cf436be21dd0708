"""Composes an engine from its settings."""

import os
import secrets
from collections.abc import Mapping
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore import _memory
from zcore._engine import Engine
from zcore._errors import ZcoreError
from zcore._ranks.groups import Groups, ensure_process_group
from zcore._ranks.party import Party
from zcore._registry import Registry
from zcore._runtime.runtime import Runtime, Strategies
from zcore._runtime.world import EngineWorld
from zcore._settings import Named, Settings, read_settings
from zcore._strategies.offload import OffloadStrategy
from zcore._strategies.placement import PlacementStrategy
from zcore._strategies.sharding import ShardingStrategy
from zcore._strategies.tiers import MemoryTier, Tier
from zcore._strategies.topology import TopologyStrategy

_BASES: dict[str, type] = {
    "sharding": ShardingStrategy,
    "placement": PlacementStrategy,
    "offload": OffloadStrategy,
    "topology": TopologyStrategy,
}
_PER_RANK = ("group", "device", "device_memory", "host_memory")
_GRACE = 10.0  # seconds for which a rank with bad settings waits to tell the others


def launch(path: str | os.PathLike[str] | None = None, **settings: Any) -> Engine:
    """Start an engine from a TOML file, keywords or both. Keywords win. Every rank calls it."""
    try:
        chosen = read_settings(path, settings)
        device = _choose_device(chosen.device)
        strategies = _compose(chosen)
    except ZcoreError as error:
        _tell_the_others(error, settings.get("group"))
        raise
    ensure_process_group(device, chosen.timeout)
    party = _join(chosen.group, chosen.timeout)
    party.on_close += [strategy.close for strategy in attrs.astuple(strategies, recurse=False)]
    try:
        with party.all_or_none("launch"):
            tiers = _tiers(chosen, device, strategies.offload)
        advice = "Give every rank the same settings."
        name = party.agree("launch", _facts(chosen, device), advice, value=secrets.token_hex(8))[0]
        groups = Groups(chosen.group or _world(), name, device, chosen.timeout)
        party.on_close.insert(0, groups.close)
        party.on_break = groups.abort
        groups.of(range(party.size))
        with party.all_or_none("launch"):
            strategies.topology.setup(EngineWorld(party, groups))
            runtime = Runtime(chosen, strategies, tiers, party, groups)
    except BaseException as error:
        party.start_leaving(None if isinstance(error, ZcoreError) else error)
        party.finish_leaving()
        raise
    return Engine(runtime)


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _join(group: object, timeout: float) -> Party:
    return Party(group if isinstance(group, dist.ProcessGroup) else _world(), timeout)


def _tell_the_others(error: ZcoreError, group: object) -> None:
    """The other ranks' settings may be good, and they would wait for this one."""
    if (group is not None and not isinstance(group, dist.ProcessGroup)) or not (
        dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) > 1
    ):
        return
    try:
        ensure_process_group(_choose_device(None), _GRACE)
    except ZcoreError:
        return
    party = _join(group, _GRACE)
    try:
        with party.all_or_none("launch"):
            raise error
    except ZcoreError:
        party.start_leaving()
        party.finish_leaving()


def _choose_device(device: torch.device | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = device or accelerator or torch.device("cpu")
    if device.type == "cpu":
        return torch.device("cpu")
    if accelerator is None or device.type != accelerator.type:
        choices = '"cpu"' if accelerator is None else f'"cpu" or "{accelerator.type}"'
        raise ZcoreError(f'device="{device}" is not available on this machine. Use {choices}.')
    count, index = torch.accelerator.device_count(), device.index
    if index is None:
        local = os.environ.get("LOCAL_RANK")
        index = torch.accelerator.current_device_index() if local is None else int(local) % count
    if index >= count:
        raise ZcoreError(f'device="{device}" does not exist: this machine has {count}, numbered from 0.')
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def _compose(settings: Settings) -> Strategies:
    registry, strategies = Registry(), {}
    for kind, base in _BASES.items():
        value = getattr(settings, kind)
        strategy = registry.create(kind, value.name, value.options) if isinstance(value, Named) else value
        if not isinstance(strategy, base):
            raise ZcoreError(
                f"{kind}={_label(value)} gives {strategy!r}, which is not a zcore.{base.__name__}. "
                'A strategy is a name, a table with "name" in it, or an instance of that class.'
            )
        strategies[kind] = strategy
    return Strategies(**strategies)  # type: ignore[arg-type]


def _tiers(settings: Settings, device: torch.device, offload: OffloadStrategy) -> Mapping[str, Tier]:
    if device.type == "cpu":
        limits = [limit for limit in (settings.device_memory, settings.host_memory) if limit is not None]
        host = on_device = MemoryTier(device, min(limits) if limits else _memory.host_share())
    else:
        host = MemoryTier(torch.device("cpu"), _or_else(settings.host_memory, _memory.host_share()))
        on_device = MemoryTier(device, _or_else(settings.device_memory, _memory.device_share(device)))
    tiers = {"device": on_device, "host": host}
    extra = offload.tiers()
    if tiers.keys() & extra.keys():
        raise ZcoreError(f'{type(offload).__name__} may not replace the tiers "device" and "host". Rename its own.')
    for name in [offload.state_tier] if isinstance(offload.state_tier, str) else offload.state_tier or ():
        if name not in (*tiers, *extra):
            raise ZcoreError(f'{type(offload).__name__} keeps state in "{name}", which it does not provide.')
    return {**tiers, **extra}


def _or_else(value: int | None, default: int) -> int:
    return default if value is None else value


def _facts(settings: Settings, device: torch.device) -> dict[str, str]:
    values = {k: v for k, v in attrs.asdict(settings, recurse=False).items() if k not in _PER_RANK}
    return {name: _label(value) for name, value in values.items()} | {"device": device.type}


def _label(value: object) -> str:
    if isinstance(value, Named):
        return f'"{value.name}"' + "".join(f" {key}={option!r}" for key, option in sorted(value.options.items()))
    return type(value).__name__ if isinstance(value, tuple(_BASES.values())) else repr(value)
