"""The private names of torch.distributed that the kernel depends on."""

import contextlib
import datetime
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def new_group(ranks: Sequence[int], name: str, backend: str, timeout: float) -> dist.ProcessGroup:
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


def collectives_issued(group: Any) -> int:
    """How many operations this rank has started on a group, over all its backends."""
    total = 0
    for device in group._device_types if group_exists(group) else ():
        with contextlib.suppress(RuntimeError, AttributeError):  # not every backend counts
            total += group._get_backend(device)._get_sequence_number_for_group()
    return total
