"""Makes a rank's tiers, and divides each memory and disk among the ranks that say they draw on it."""

import collections
from collections.abc import Mapping

import attrs
import torch
import torch.distributed as dist

from zcore import _memory
from zcore._errors import ZcoreError
from zcore._ranks.launchers import number
from zcore._ranks.party import Party
from zcore._settings import Settings, in_bytes
from zcore._strategies.offload import OffloadStrategy
from zcore._strategies.tiers import HOST, MemoryTier, Tier
from zcore._tiers.device_memory import DeviceMemory


def further_tiers(offload: OffloadStrategy) -> Mapping[str, Tier]:
    further, culprit = offload.tiers(), type(offload).__name__
    if further.keys() & {"device", "host"}:
        raise ZcoreError(f'{culprit} may not replace the tiers "device" and "host". Rename its own.')
    for name in [offload.state_tier] if isinstance(offload.state_tier, str) else offload.state_tier or ():
        if name not in ("device", "host", *further):
            raise ZcoreError(f'{culprit} keeps state in "{name}", which it does not provide.')
    return further


def divide_tiers(
    settings: Settings, device: torch.device, further: Mapping[str, Tier], party: Party
) -> tuple[Settings, dict[str, Tier], DeviceMemory | None]:
    """The settings with any percentage in bytes, and all tiers with this rank's capacities. Every rank calls it."""
    supplies = _memory.host_supplies()
    device_memory = None
    if device.type != "cpu":  # before the meeting, after which other ranks start to fill it
        device_memory = DeviceMemory(device, settings.device_memory, party.roll.ranks_on_my_device)
        party.on_close.append(device_memory.close)
    sharers = _count_sharers([*supplies, *(tier.supply for tier in further.values() if tier.supply)], party)
    for tier in further.values():
        tier.capacity //= sharers[tier.supply] if tier.supply else 1
    host_total = min(supply.total // sharers[name] for name, supply in supplies.items())
    host_share = _memory.resident() + min(supply.free // sharers[name] for name, supply in supplies.items())
    on_host = in_bytes(settings.host_memory, host_total)
    on_device = in_bytes(settings.device_memory, host_total) if device_memory is None else device_memory.stated
    if device_memory is None:
        stated = [limit for limit in (on_device, on_host) if limit is not None]
        tiers = dict.fromkeys(("device", "host"), MemoryTier(HOST, min(stated, default=host_share)))
    else:
        tiers = {"device": MemoryTier(device, device_memory.capacity)}
        tiers["host"] = MemoryTier(HOST, host_share if on_host is None else on_host)
    return attrs.evolve(settings, device_memory=on_device, host_memory=on_host), {**tiers, **further}, device_memory


def _count_sharers(supplies: list[str], party: Party) -> dict[str, int]:
    counts = collections.Counter(name for names in party.agree("launch", value=supplies) for name in names)
    here = party.roll.ranks_on_my_host
    # Ranks outside the engine's group cannot be asked. They are taken to share whatever all of its ranks here do.
    outsiders = max(number("LOCAL_WORLD_SIZE", default=0) - here, 0) if party.size < dist.get_world_size() else 0
    return {name: counts[name] + (outsiders if counts[name] >= here else 0) for name in supplies}
