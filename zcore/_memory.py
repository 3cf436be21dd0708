"""How much memory a rank may use when the user has not said."""

import contextlib
import os
import sys
from pathlib import Path

import torch


def host_share() -> int:
    """What this process has, and its share of what is free."""
    return _resident() + _available() // _ranks_here()


def device_share(device: torch.device) -> int:
    try:
        free, _ = torch.accelerator.get_memory_info(device)
        held = torch.accelerator.memory_reserved(device)
    except (RuntimeError, NotImplementedError):  # not every backend says
        return sys.maxsize
    return held + free // -(-_ranks_here() // max(torch.accelerator.device_count(), 1))


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _resident() -> int:
    return _fields("/proc/self/status").get("VmRSS:", 0) * 1024


def _available() -> int:
    available = _fields("/proc/meminfo").get("MemAvailable:", sys.maxsize // 2048) * 1024
    with contextlib.suppress(OSError, ValueError):  # a container's limit, where it has one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        available = min(available, limit - _fields("/sys/fs/cgroup/memory.stat").get("anon", 0))
    return available


def _fields(path: str) -> dict[str, int]:
    try:
        rows = [line.split() for line in Path(path).read_text().splitlines()]
    except OSError:
        return {}
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
