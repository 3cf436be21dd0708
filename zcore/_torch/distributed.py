"""Process groups."""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.distributed import distributed_c10d


def new_private_group(ranks: Sequence[int], name: str, backend: str, timeout: float) -> dist.ProcessGroup:
    """Make a group that only its members take part in making.

    `dist.new_group` either needs every rank of the job, or derives a name that repeats once a group is destroyed.
    """
    default = distributed_c10d._get_default_group()
    bound, default.bound_device_id = default.bound_device_id, None  # else NCCL would split the default group
    try:
        group, _ = distributed_c10d._new_process_group_helper(
            len(ranks),
            ranks.index(dist.get_rank()),
            list(ranks),
            dist.Backend(backend),
            distributed_c10d._get_default_store(),
            distributed_c10d.GroupName(name),
            timeout=datetime.timedelta(seconds=timeout),
            group_desc="zcore",
        )
    finally:
        default.bound_device_id = bound
    distributed_c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def group_exists(group: dist.ProcessGroup) -> bool:
    return group in distributed_c10d._world.pg_map


def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def abort_group(group: dist.ProcessGroup) -> None:
    """End its unfinished collectives, and forget it. torch would forget the default group only with all others."""
    if group is dist.group.WORLD:
        group.abort()
        return
    with contextlib.suppress(ValueError, KeyError):  # another thread has just done so
        distributed_c10d._abort_process_group(group)


def abort_all_groups() -> None:
    distributed_c10d._abort_process_group()


class Issued(NamedTuple):
    """The operations that this rank has started on a group."""

    blocking: int
    """Those that the host waits for, as on gloo."""
    queued: int
    """Those that only a device's stream waits for, as on NCCL."""


def collectives_issued(group: dist.ProcessGroup) -> Issued:
    counts = {False: 0, True: 0}
    for backend, queues in _backends(group).items():
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            counts[queues] += backend._get_sequence_number_for_group()
    return Issued(blocking=counts[False], queued=counts[True])


def queues_collectives(group: dist.ProcessGroup) -> bool:
    return any(_backends(group).values())


def _backends(group: Any) -> dict[Any, bool]:
    """Each of a group's backends, and whether it queues its collectives on a device."""
    backends = {}
    for device in group._device_types if group_exists(group) else ():
        with contextlib.suppress(RuntimeError):
            backend = group._get_backend(device)
            backends[backend] = device.type != "cpu" and backend.name() not in ("gloo", "mpi", "fake")
    return backends
