"""Before they can talk to each other, the ranks say through torch's store which host and device each is on.

A launcher's variables cannot tell that: srun may show each task one GPU, and two torchruns may share a machine.
"""

import contextlib
import hashlib
import json
import os
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control import network
from zcore._runtime.control.meetings import name_ranks

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1  # seconds between looks at the store, whose own wait cannot be interrupted


class Location(NamedTuple):
    """Where one rank is."""

    host: str
    """Ranks with the same one can reach each other over loopback."""
    device: str | None
    """None for the CPU."""
    address: str | None
    """Where other hosts reach it, if it knows yet."""


class Cluster:
    """Every rank's location, as one rank sees them."""

    def __init__(self, locations: Sequence[Location], rank: int) -> None:
        self._locations, self._mine = locations, locations[rank]
        numbers = {host: number for number, host in enumerate(dict.fromkeys(location.host for location in locations))}
        self.hosts = tuple(numbers[location.host] for location in locations)
        """For each rank, its host's number."""
        self.ranks_on_my_host = self.hosts.count(self.hosts[rank])
        self.ranks_on_my_device = sum(location.device == self._mine.device for location in locations)

    def sharing_a_device(self) -> list[int]:
        """The ranks of the first accelerator that has several, if there is one."""
        by_device: dict[str | None, list[int]] = {}
        for rank, location in enumerate(self._locations):
            by_device.setdefault(location.device, []).append(rank)
        return next((ranks for device, ranks in by_device.items() if device and len(ranks) > 1), [])

    def open_address(self) -> str:
        """The address for this rank to listen on. gloo is told to use it too, where its own choice would fail."""
        if not any(self.hosts):
            return network.gloos_address() or network.LOOPBACK
        addresses = {rank: location.address for rank, location in enumerate(self._locations) if location.address}
        if trapped := [rank for rank, address in addresses.items() if network.is_loopback(address)]:
            raise ZcoreError(
                f"The ranks are on several hosts, but GLOO_SOCKET_IFNAME names loopback on {name_ranks(trapped)}. "
                "Set it to the interface that joins the hosts, or unset it."
            )
        # On the master, MASTER_ADDR may resolve to loopback. It then goes by its route to another host.
        elsewhere = [
            location.address for location in self._locations if location.address and location.host != self._mine.host
        ]
        address = self._mine.address or network.outward_address(elsewhere[:1]) or network.any_outward_address()
        network.point_gloo_at(address)
        return address


def discover(store: dist.Store, rank: int, size: int, device: torch.device, timeout: float) -> Cluster:
    """Every rank calls it, with a store whose keys are new."""
    if size == 1:
        return Cluster([Location("", None, None)], rank)
    deadline = time.monotonic() + timeout
    store.set(f"location/{rank}", json.dumps(_my_location(store, device)))
    keys = [f"location/{other}" for other in range(size)]
    if rank == 0 and _wait_for(store, keys, deadline):
        store.set("locations", f"[{','.join(store.get(key).decode() for key in keys)}]")
    if not _wait_for(store, ["locations"], deadline):
        absent = [other for other, key in enumerate(keys) if not store.check([key])] or [0]
        raise ZcoreError(
            f"Rank {rank} waited for launch, but {name_ranks(absent)} did not call zcore.launch within "
            f"timeout={timeout:g} s."
        )
    return Cluster([Location(*fields) for fields in json.loads(store.get("locations"))], rank)


def machine_name() -> str:
    """Equal for all processes under one running kernel, in whichever container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return socket.gethostname()


def _my_location(store: dist.Store, device: torch.device) -> Location:
    host = [machine_name(), socket.gethostname()]
    with contextlib.suppress(OSError):
        host.append(str(os.stat("/proc/self/ns/net").st_ino))
    address = network.gloos_address() or network.outward_address(_known_hosts(store))
    return Location(_digest(host), None if device.type == "cpu" else _digest(_device_name(device)), address)


def _known_hosts(store: dist.Store) -> list[str]:
    """Names that lie on the network which joins the ranks, the surest first."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    names = [os.environ.get("MASTER_ADDR"), store.host if isinstance(store, dist.TCPStore) else None]
    return [name for name in names if name] or [socket.gethostname()]


def _device_name(device: torch.device) -> list[object]:
    """An index alone says little, since each process may see other devices under the same ones."""
    properties = getattr(torch.get_device_module(device), "get_device_properties", lambda device: None)(device)
    if (uuid := getattr(properties, "uuid", None)) is not None:
        return [machine_name(), str(uuid)]
    visible = sorted(item for item in os.environ.items() if item[0].endswith(("VISIBLE_DEVICES", "AFFINITY_MASK")))
    return [machine_name(), socket.gethostname(), visible, device.index]


def _digest(facts: Sequence[object]) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _wait_for(store: dist.Store, keys: list[str], deadline: float) -> bool:
    pause = _FIRST_PAUSE
    while not store.check(keys):
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE)
    return True
