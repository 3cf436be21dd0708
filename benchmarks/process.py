"""What Linux has counted of a process."""

import contextlib
from collections.abc import Iterable
from pathlib import Path


def _fields(name: str, process: int | str = "self") -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path("/proc", str(process), name).read_text().splitlines())


def _size(field: str) -> int:
    return int(field.split()[0]) * 1024


def peak_resident() -> int:
    return _size(_fields("status")["VmHWM"])


def disk_traffic() -> tuple[int, int]:
    """The bytes that have come from storage, and gone to it."""
    fields = _fields("io")
    return int(fields["read_bytes"]), int(fields["write_bytes"])


def joint_resident(processes: Iterable[int]) -> int:
    """What they take together. Memory that they share counts once, and so do the libraries that each has loaded.

    Their summed PSS would not do, since it gives a part of those libraries to any other process that has them too.
    """
    own = libraries = 0
    for process in processes:
        with contextlib.suppress(OSError, KeyError):  # it has ended
            shares = _fields("smaps_rollup", process)
            own += _size(shares["Pss_Anon"]) + _size(shares["Pss_Shmem"])
            libraries = max(libraries, _size(_fields("status", process)["RssFile"]))
    return own + libraries
