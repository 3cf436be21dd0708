"""How much a rank may keep in each tier. Each memory and disk is divided among the ranks that draw on it."""

import collections
from collections.abc import Mapping

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import OffloadStrategy
from zcore._kernel.settings import Settings, in_bytes
from zcore._kernel.sizes import format_size
from zcore._kernel.tiers import HOST, Tier
from zcore._runtime.control.launchers import number_in_environment
from zcore._runtime.control.peers import Peers
from zcore._runtime.storage.device_memory import DeviceMemory
from zcore._runtime.storage.host_memory import host_supplies, resident_bytes, trim_heap
from zcore._runtime.storage.slots import MemoryTier


class Capacities:
    """This rank's tiers by name, the nearest first, and their limits. On the CPU "device" and "host" are one tier."""

    def __init__(self, settings: Settings, device: torch.device, added: Mapping[str, Tier], peers: Peers) -> None:
        """Every rank calls it."""
        self.added = added
        """The offload strategy's own tiers."""
        self.are_stated = (settings.device_memory, settings.host_memory) != (None, None)
        supplies = host_supplies()
        self._device_memory = None
        if device.type != "cpu":  # before the meeting, after which other ranks start to fill it
            self._device_memory = DeviceMemory(device, settings.device_memory, peers.cluster.ranks_on_my_device)
            peers.on_close.append(self._device_memory.close)
        sharers = _count_sharers([*supplies, *(tier.supply for tier in added.values() if tier.supply)], peers)
        for tier in added.values():
            tier.capacity //= sharers[tier.supply] if tier.supply else 1
        host_total = min(supply.total // sharers[name] for name, supply in supplies.items())
        host_share = resident_bytes() + min(supply.free // sharers[name] for name, supply in supplies.items())
        on_host, on_device = (in_bytes(each, host_total) for each in (settings.host_memory, settings.device_memory))

        self.device_is_host = self._device_memory is None
        if self._device_memory is None:
            stated = [limit for limit in (on_device, on_host) if limit is not None]
            near = host = MemoryTier(HOST, min(stated, default=host_share))
        else:
            near = MemoryTier(device, self._device_memory.capacity)
            host = MemoryTier(HOST, host_share if on_host is None else on_host)
        self.tiers: Mapping[str, Tier] = {"device": near, "host": host, **added}
        self.by_tier = {name: tier.capacity for name, tier in self.tiers.items()}
        self.limit_tensors_only = self.device_is_host and on_device == host.capacity
        """Whether the host's limit comes from `device_memory`, which does not count the rest of the process."""
        self.enforced = self._device_memory is not None and self._device_memory.enforced

    def setting(self, tier: str) -> str:
        """A tier's limit as the user knows it."""
        size = format_size(self.by_tier[tier])
        if tier in self.added:
            return f'The capacity of {size} in the tier "{tier}"'
        if self.device_is_host:
            tier = "device" if self.limit_tensors_only else "host"
        return f"{tier}_memory={size}"

    def has_room(self, size: int) -> bool:
        """Whether the process could grow by that much within the host's limit."""
        most = self.by_tier["host"] - size
        if self.limit_tensors_only or resident_bytes() <= most:
            return True
        trim_heap()
        return resident_bytes() <= most

    def measure_the_device(self) -> None:
        if self._device_memory is not None:
            self._device_memory.measure_again()
            self.by_tier["device"] = self.tiers["device"].capacity = self._device_memory.capacity

    def keep_margin(self) -> None:
        if self._device_memory is not None:
            self._device_memory.keep_margin()
            self.by_tier["device"] = self.tiers["device"].capacity = self._device_memory.capacity


def added_tiers(offload: OffloadStrategy) -> Mapping[str, Tier]:
    added, culprit = offload.tiers(), type(offload).__name__
    if added.keys() & {"device", "host"}:
        raise ZcoreError(f'{culprit} may not replace the tiers "device" and "host". Rename its own.')
    for name in [offload.state_tier] if isinstance(offload.state_tier, str) else offload.state_tier or ():
        if name not in ("device", "host", *added):
            raise ZcoreError(f'{culprit} keeps state in "{name}", which it does not provide.')
    return added


def _count_sharers(supplies: list[str], peers: Peers) -> dict[str, int]:
    counts = collections.Counter(name for names in peers.agree("launch", value=supplies) for name in names)
    here = peers.cluster.ranks_on_my_host
    # Ranks outside the engine's group cannot be asked. They are taken to share whatever all of its ranks here do.
    outsiders = 0
    if peers.size < dist.get_world_size():
        outsiders = max(number_in_environment("LOCAL_WORLD_SIZE", default=0) - here, 0)
    return {name: counts[name] + (outsiders if counts[name] >= here else 0) for name in supplies}
