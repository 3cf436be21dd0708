"""Starts torch.distributed where the user has not, and makes the engine's private groups."""

import atexit
import contextlib
import datetime
import os
import secrets
import socket
import struct
import time
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zcore._errors import ZcoreError
from zcore._ranks import torch_private as private
from zcore._ranks.meetings import name_ranks


def backend_for(device: torch.device) -> str:
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    return backend if backend == "gloo" or device.type == "cpu" else f"cpu:gloo,{device.type}:{backend}"


def ensure_process_group(device: torch.device, timeout: float) -> None:
    if dist.is_initialized():
        return
    try:
        if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            limit = datetime.timedelta(seconds=timeout)
            store, rank, size = next(dist.rendezvous("env://", timeout=limit))
            store = dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store)
            dist.init_process_group(backend_for(device), timeout=limit, store=store, rank=rank, world_size=size)
        else:
            dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)
    except (RuntimeError, ValueError) as error:
        raise ZcoreError(
            f"The ranks could not find each other: {error} Check that every rank has started and can reach "
            "MASTER_ADDR:MASTER_PORT. With several interfaces, set GLOO_SOCKET_IFNAME."
        ) from error
    atexit.register(_destroy_process_group, os.getpid())


def _fresh_prefix(store: dist.Store, rank: int, size: int, timeout: float) -> str:
    """torchrun keeps its store over a restart, so the ranks would find the addresses of their dead predecessors.

    Its count of restarts differs between machines. So each rank asks rank 0, under a name that is new itself.
    """
    mine, deadline = secrets.token_hex(8), time.monotonic() + timeout
    store.set(f"zcore/asks/{rank}", mine)
    waiting = set(range(1, size) if rank == 0 else [0])
    while waiting := {other for other in waiting if not store.check([f"zcore/{mine}/{other}"])}:
        if time.monotonic() > deadline:
            raise ZcoreError(f"Rank {rank} waited for {name_ranks(waiting)} to call zcore.launch for {timeout:g} s.")
        for other in waiting if rank == 0 else ():
            if store.check([f"zcore/asks/{other}"]):
                store.set(f"zcore/{store.get(f'zcore/asks/{other}').decode()}/0", mine)
        time.sleep(0.01)
    prefix = store.get(f"zcore/{mine}/0").decode() if rank else mine
    store.set(f"zcore/{prefix}/{rank}", "")
    return prefix


def _destroy_process_group(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        dist.destroy_process_group()


def reachable_address() -> str:
    """An address of this machine that the other ranks can reach: loopback, if they are all here."""
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0]:
        with contextlib.suppress(OSError, ImportError), socket.socket() as probe:
            import fcntl

            get_address = 0x8915  # SIOCGIFADDR
            return socket.inet_ntoa(fcntl.ioctl(probe, get_address, struct.pack("256s", interface.encode()))[20:24])
    if os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size()):
        return "127.0.0.1"
    with contextlib.suppress(OSError):
        master = os.environ.get("MASTER_ADDR") or socket.gethostname()
        family, kind, _, _, address = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # sends nothing; it only chooses the route
            return probe.getsockname()[0]
    return "127.0.0.1"


class Groups:
    """Process groups over the engine's ranks, which carry nothing of the user's."""

    def __init__(self, parent: dist.ProcessGroup, name: str, device: torch.device, timeout: float) -> None:
        self._job_ranks = dist.get_process_group_ranks(parent)
        self._name, self._backend, self._timeout = name, backend_for(device), timeout
        self._made: dict[tuple[int, ...], dist.ProcessGroup] = {}

    def of(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        key = tuple(ranks)
        if key not in self._made:
            members = [self._job_ranks[rank] for rank in key]
            name = f"zcore-{self._name}-{hash(key):x}"
            self._made[key] = private.new_group(members, name, self._backend, self._timeout)
        return self._made[key]

    def usable(self) -> bool:
        """False once the user has destroyed all process groups."""
        return all(map(private.group_exists, self._made.values()))

    def abort(self) -> None:
        """Make the other ranks' transfers with this one fail now. gloo hangs up when a wait times out."""
        for group in list(self._made.values()):
            if group.size() > 1 and private.group_exists(group):
                with contextlib.suppress(RuntimeError):
                    never_sent = group.recv([torch.empty(1, device="cpu")], (group.rank() + 1) % group.size(), 1 << 20)
                    never_sent.wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        while self._made:
            _, group = self._made.popitem()
            if private.group_exists(group):
                dist.destroy_process_group(group)
