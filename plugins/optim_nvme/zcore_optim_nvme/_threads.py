"""How many threads the kernel runs on."""

import contextlib
import functools
import os
from pathlib import Path

import torch

_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def count() -> int:
    """torch's own number, except under torchrun, which gives each rank one thread however many cores are idle."""
    threads = torch.get_num_threads()
    return _share_of_the_cores() if threads == 1 and "TORCHELASTIC_RUN_ID" in os.environ else threads


@functools.cache
def _share_of_the_cores() -> int:
    cores = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    with contextlib.suppress(OSError, ValueError):  # it says "max" where a container has no quota
        quota, period = map(int, _QUOTA.read_text().split())
        allowed = min(allowed, quota // period)
    return max(allowed // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)
