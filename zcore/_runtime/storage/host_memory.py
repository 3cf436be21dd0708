"""How much of the host's memory a rank has, uses and may use."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from zcore._runtime.control.discovery import machine_name

_ROOT = Path("/")
_NO_LIMIT = 1 << 60  # bytes; cgroup v1 writes a number above this where v2 writes "max"


class _Controller(NamedTuple):
    """The names in one version of the memory controller of control groups."""

    limits: tuple[str, ...]
    """Files."""
    held: tuple[str, ...]
    """Lines of memory.stat, for what cannot be dropped to make room, as the page cache can."""


_V1 = _Controller(limits=("memory.limit_in_bytes",), held=("total_rss", "total_shmem"))
_V2 = _Controller(limits=("memory.max", "memory.high"), held=("anon", "shmem"))


class Supply(NamedTuple):
    """Memory that processes draw on, in bytes."""

    total: int
    free: int


def host_supplies() -> dict[str, Supply]:
    """All that this process draws on: the machine, and each control group with a limit above it.

    Ranks that draw on the same supply give it the same name.
    """
    machine = f"the memory of {machine_name()}"
    fields = _fields(_ROOT / "proc/meminfo")
    supplies = {
        machine: Supply(*(fields.get(name, sys.maxsize // 2048) * 1024 for name in ("MemTotal:", "MemAvailable:")))
    }
    for folder, controller in _control_groups():
        statistics = _fields(folder / "memory.stat")
        limits = [_number(folder / name) for name in controller.limits]
        limits.append(statistics.get("hierarchical_memory_limit", _NO_LIMIT))  # in v1, of groups that are hidden too
        if min(limits) < _NO_LIMIT:
            held = sum(statistics.get(name, 0) for name in controller.held)
            supplies[f"{machine}, group {folder.stat().st_ino}"] = Supply(min(limits), max(min(limits) - held, 0))
    return supplies


def trim_heap() -> None:
    """Have glibc's allocator give back the pages that it keeps for later."""
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def resident_bytes() -> int:
    return _fields(Path("/proc/self/status")).get("VmRSS:", 0) * 1024


def peak_resident_bytes() -> int:
    return _fields(Path("/proc/self/status")).get("VmHWM:", 0) * 1024


def _control_groups() -> Iterator[tuple[Path, _Controller]]:
    """The folder of this process's group, and that of each group above it, as far as they are mounted."""
    paths: dict[str, PurePosixPath] = {}
    for line in _lines(_ROOT / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(group))  # v2's line names no controller
    for fields in map(str.split, _lines(_ROOT / "proc/self/mountinfo")):
        top, mount_point, kind, options = fields[3], fields[4], fields[fields.index("-") + 1], fields[-1]
        if kind == "cgroup2":
            path, controller = paths.get(""), _V2
        elif kind == "cgroup" and "memory" in options.split(","):
            path, controller = paths.get("memory"), _V1
        else:
            continue
        # A container may have only its own part of the tree mounted.
        inside = path.relative_to(top) if path and path.is_relative_to(top) else PurePosixPath()
        for each in (inside, *inside.parents):
            yield _ROOT / mount_point.lstrip("/") / each, controller


def _number(path: Path) -> int:
    text = "".join(_lines(path))
    return int(text) if text.isdigit() else _NO_LIMIT


def _fields(path: Path) -> dict[str, int]:
    return {row[0]: int(row[1]) for row in map(str.split, _lines(path)) if len(row) > 1 and row[1].isdigit()}


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
