"""Starts torch.distributed where the user has not, and makes the engine's private groups."""

import atexit
import contextlib
import datetime
import os
import secrets
import sys
import time
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.discovery import Cluster, discover
from zcore._runtime.control.launchers import number_in_environment
from zcore._runtime.control.meetings import name_ranks
from zcore._runtime.control.threads import engine_thread
from zcore._torch.distributed import (
    abort_all_groups,
    abort_group,
    all_groups,
    group_exists,
    new_private_group,
    queues_collectives,
)

_ABORT_SECONDS = 10.0
_HELD_UP = 3.0  # seconds after which an abort is taken to be waiting for another group's kernel


def backend_for(device: torch.device, cluster: Cluster) -> str:
    """The device's own backend, such as NCCL, unless ranks share a device, which those refuse."""
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    if backend == "gloo" or device.type == "cpu":
        return backend
    if not (sharing := cluster.sharing_a_device()):
        return f"cpu:gloo,{device.type}:{backend}"
    if device.type not in dist.Backend.backend_capability["gloo"]:
        raise ZcoreError(
            f"One {device.type} device is shared by {name_ranks(sharing)}. {backend} refuses that, and gloo cannot "
            f"take its place there. Start one rank for each device: this one sees {torch.accelerator.device_count()}."
        )
    return "gloo"


def ensure_process_group(device: torch.device, timeout: float) -> None:
    if dist.is_initialized():
        return
    try:
        store, rank, size = _rendezvous(timeout)
        cluster = discover(dist.PrefixStore("zcore", store), rank, size, device, timeout)
        cluster.open_address()
        limit = datetime.timedelta(seconds=timeout)
        dist.init_process_group(backend_for(device, cluster), timeout=limit, store=store, rank=rank, world_size=size)
        _connect(world(), device)
    except (RuntimeError, ValueError) as error:
        raise ZcoreError(
            f"The ranks could not find each other: {error} Check that every rank has started and can reach "
            "MASTER_ADDR:MASTER_PORT. With several interfaces, set GLOO_SOCKET_IFNAME."
        ) from error
    atexit.register(_end_process_group, os.getpid())


def world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _rendezvous(timeout: float) -> tuple[dist.Store, int, int]:
    if "RANK" not in os.environ or number_in_environment("WORLD_SIZE", default=1) == 1:
        return dist.HashStore(), 0, 1
    store, rank, size = next(dist.rendezvous("env://", timeout=datetime.timedelta(seconds=timeout)))
    return dist.PrefixStore(_fresh_prefix(store, rank, size, timeout), store), rank, size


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


def _connect(group: dist.ProcessGroup, device: torch.device) -> None:
    """NCCL takes its memory at a group's first collective. That must come before anyone measures what is free."""
    if queues_collectives(group):
        with torch.no_grad():
            dist.all_reduce(torch.zeros(1, dtype=torch.float32, device=device), group=group)


def abort_all(device: torch.device) -> None:
    """Give up every collective that this process has queued, on the user's groups too."""
    _abort(all_groups(), device, _ABORT_SECONDS)


def _abort(groups: Iterable[dist.ProcessGroup], device: torch.device, seconds: float) -> bool:
    """Stop the kernels that wait for other ranks. Destroying a group would wait for them, until NCCL's watchdog.

    All go at once, because aborting one communicator frees memory, which waits for the kernels of the others.
    Returns whether they have all finished.
    """
    queuing = [group for group in groups if queues_collectives(group)]
    threads = [engine_thread(device, abort_group, group) for group in queuing]
    deadline = time.monotonic() + seconds
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))
    return not any(thread.is_alive() for thread in threads)


def _end_process_group(owner: int) -> None:
    if os.getpid() != owner or not dist.is_initialized():
        return
    if (ProcessGroups.any_stopped or hasattr(sys, "last_value")) and queues_collectives(world()):
        abort_all_groups()  # it is too late for threads, so torch's own way has to do
    else:
        dist.destroy_process_group()


class ProcessGroups:
    """Process groups over the engine's ranks, which carry nothing of the user's."""

    any_stopped = False
    """Whether an engine of this process has failed, so that the user's own collectives may never finish either."""

    def __init__(self, parent: dist.ProcessGroup, name: str, device: torch.device, backend: str, timeout: float):
        self.job_ranks = dist.get_process_group_ranks(parent)
        """The number that each of the engine's ranks has in the default group."""
        self._name, self._device, self._backend, self._timeout = name, device, backend, timeout
        self._made: dict[tuple[str, tuple[int, ...]], dist.ProcessGroup] = {}
        self.aborted = False
        """If so, memory that a collective was to fill may hold anything."""

    def of(self, ranks: Sequence[int], purpose: str = "") -> dist.ProcessGroup:
        """Each purpose has a group of its own, so that its collectives do not queue behind those of another."""
        key = purpose, tuple(ranks)
        if key not in self._made:
            members = [self.job_ranks[rank] for rank in ranks]
            name = f"zcore-{self._name}{purpose}-{hash(tuple(ranks)):x}"
            self._made[key] = new_private_group(members, name, self._backend, self._timeout)
            _connect(self._made[key], self._device)
        return self._made[key]

    def usable(self) -> bool:
        """False once the user has destroyed all process groups."""
        return all(map(group_exists, self._made.values()))

    def queue_collectives(self) -> bool:
        """Whether a collective returns at once and holds up its stream, as on NCCL."""
        return any(map(queues_collectives, list(self._made.values())))

    def hang_up(self) -> None:
        """Make the other ranks' transfers over gloo with this one fail now. It hangs up when a wait times out.

        A wait for a rank that has hung up already fails at once, and closes nothing. So it tries each rank.
        """
        for group in filter(group_exists, list(self._made.values())):
            for peer in set(range(group.size())) - {group.rank()}:
                with contextlib.suppress(RuntimeError):
                    never_sent = group.recv([torch.empty(1, device="cpu")], peer, 1 << 20)
                    never_sent.wait(datetime.timedelta(milliseconds=1))

    def abort(self) -> None:
        """The engine has stopped, so give up the collectives that are queued on the device."""
        ProcessGroups.any_stopped = True
        if self.queue_collectives():
            self.aborted = True
            self.hang_up()  # an aborted group is gone, with its part that is gloo
            if not _abort(list(self._made.values()), self._device, _HELD_UP):
                abort_all(self._device)

    def close(self) -> None:
        while self._made:
            _, group = self._made.popitem()
            if group_exists(group) and not (self.aborted and queues_collectives(group)):
                dist.destroy_process_group(group)
