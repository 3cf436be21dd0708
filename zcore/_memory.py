"""How much memory a rank has, uses and may use."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch


def host_share() -> int:
    """What this process has, and its share of what is free."""
    return resident() + _available() // _ranks_here()


def device_share(device: torch.device) -> int:
    try:
        free, _ = torch.accelerator.get_memory_info(device)
        held = torch.accelerator.memory_reserved(device)
    except (RuntimeError, NotImplementedError):  # not every backend says
        return sys.maxsize
    return held + free // -(-_ranks_here() // max(torch.accelerator.device_count(), 1))


def limit_device(device: torch.device, limit: int | None) -> Callable[[], None] | None:
    """Have the device's allocator refuse more than a limit, if it can. Returns the way to lift that."""
    module = torch.get_device_module(device)
    if not hasattr(module, "set_per_process_memory_fraction") or not hasattr(module, "mem_get_info"):
        return None
    before = getattr(module, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    if limit is None:
        return lambda: None
    module.set_per_process_memory_fraction(min(limit / torch.accelerator.get_memory_info(device)[1], 1.0), device)
    return lambda: module.set_per_process_memory_fraction(before, device)


def _ranks_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def trim() -> None:
    """Have glibc's allocator give back the pages that it keeps for later."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def resident() -> int:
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
