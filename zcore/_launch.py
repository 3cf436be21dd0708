"""Composes an engine from its settings."""

import logging
import os
import secrets
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore._engine import Engine
from zcore._errors import ZcoreError
from zcore._ranks.groups import Groups, backend_for, ensure_process_group, world
from zcore._ranks.launchers import adopt_launchers_variables, number
from zcore._ranks.meetings import name_ranks
from zcore._ranks.party import Party
from zcore._registry import Registry
from zcore._runtime.runtime import Runtime, Strategies
from zcore._runtime.world import EngineWorld
from zcore._settings import Named, Settings, read_settings
from zcore._strategies.offload import OffloadStrategy
from zcore._strategies.placement import PlacementStrategy
from zcore._strategies.sharding import ShardingStrategy
from zcore._strategies.topology import TopologyStrategy
from zcore._tiers.capacities import divide_tiers, further_tiers

_BASES: dict[str, type] = {
    "sharding": ShardingStrategy,
    "placement": PlacementStrategy,
    "offload": OffloadStrategy,
    "topology": TopologyStrategy,
}
_PER_RANK = ("group", "device", "device_memory", "host_memory")
_GRACE = 10.0  # seconds for which a rank with bad settings waits to tell the others

_log = logging.getLogger("zcore")


def launch(path: str | os.PathLike[str] | None = None, **settings: Any) -> Engine:
    """Start an engine from a TOML file, keywords or both. Keywords win. Every rank calls it."""
    if not dist.is_initialized():
        adopt_launchers_variables()
    try:
        registry = Registry()
        chosen = _respell(read_settings(path, settings), registry)
        device = _choose_device(chosen.device)
        strategies = _compose(chosen, registry)
    except ZcoreError as error:
        _tell_the_others(error, settings.get("group"))
        raise
    ensure_process_group(device, chosen.timeout)
    party = Party(chosen.group or world(), device, chosen.timeout)
    party.on_close += [strategy.close for strategy in attrs.astuple(strategies, recurse=False)]
    try:
        with party.all_or_none("launch"):
            further = further_tiers(strategies.offload)
        groups = _make_groups(party, chosen, device)
        chosen, tiers, device_memory = divide_tiers(chosen, device, further, party)
        with party.all_or_none("launch"):
            strategies.topology.setup(EngineWorld(party, groups))
            runtime = Runtime(chosen, strategies, tiers, device_memory, party, groups)
    except BaseException as error:
        party.start_leaving(None if isinstance(error, ZcoreError) else error)
        party.finish_leaving()
        raise
    return Engine(runtime)


def _make_groups(party: Party, settings: Settings, device: torch.device) -> Groups:
    advice = "Give every rank the same settings."
    name = party.agree("launch", _facts(settings, device), advice, value=secrets.token_hex(8))[0]
    groups = Groups(settings.group or world(), name, device, backend_for(device, party.roll), settings.timeout)
    party.on_close.insert(0, groups.close)
    party.on_break = groups.hang_up
    party.on_stop.append(groups.abort)
    groups.of(range(party.size))
    if party.rank == 0 and (sharing := party.roll.sharing_a_device()):
        _log.warning(
            "One %s device is shared by %s, so their tensors travel over gloo, by way of the host. "
            "For speed, start one rank for each device.",
            device.type,
            name_ranks(sharing),
        )
    return groups


def _tell_the_others(error: ZcoreError, group: object) -> None:
    """The other ranks' settings may be good, and they would wait for this one."""
    if group is not None and not isinstance(group, dist.ProcessGroup):
        return
    try:
        if not dist.is_initialized() and number("WORLD_SIZE", default=1) == 1:
            return
        device = _choose_device(None)
        ensure_process_group(device, _GRACE)
        party = Party(group or world(), device, _GRACE)
    except ZcoreError:
        return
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
        # A task that is shown only its own device has that as index 0, whatever its local rank.
        is_known = os.environ.get("LOCAL_RANK", "-1") != "-1"  # which is transformers' word for none
        index = number("LOCAL_RANK") % count if is_known else torch.accelerator.current_device_index()
    if index >= count:
        raise ZcoreError(f'device="{device}" does not exist: this machine has {count}, numbered from 0.')
    torch.accelerator.set_device_index(index)
    return torch.device(device.type, index)


def _respell(settings: Settings, registry: Registry) -> Settings:
    """With each strategy's name in the letter case that its plugin has."""
    respelled: dict[str, Any] = {}
    for kind in _BASES:
        if isinstance(value := getattr(settings, kind), Named):
            respelled[kind] = Named(registry.spelling(kind, value.name), value.options)
    return attrs.evolve(settings, **respelled)


def _compose(settings: Settings, registry: Registry) -> Strategies:
    strategies = {}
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


def _facts(settings: Settings, device: torch.device) -> dict[str, str]:
    values = {k: v for k, v in attrs.asdict(settings, recurse=False).items() if k not in _PER_RANK}
    return {name: _label(value) for name, value in values.items()} | {"device": device.type}


def _label(value: object) -> str:
    if isinstance(value, Named):
        return f'"{value.name}"' + "".join(f" {key}={option!r}" for key, option in sorted(value.options.items()))
    return type(value).__name__ if isinstance(value, tuple(_BASES.values())) else repr(value)
