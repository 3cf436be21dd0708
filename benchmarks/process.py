"""What Linux has counted of a process."""

from pathlib import Path


def _fields(name: str, process: int | str = "self") -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path("/proc", str(process), name).read_text().splitlines())


def peak_resident() -> int:
    return int(_fields("status")["VmHWM"].split()[0]) * 1024


def disk_traffic() -> tuple[int, int]:
    """The bytes that have come from storage, and gone to it."""
    fields = _fields("io")
    return int(fields["read_bytes"]), int(fields["write_bytes"])


def proportional_share(process: int) -> int:
    """Its PSS, in which a page that several processes share counts in part."""
    try:
        return int(_fields("smaps_rollup", process)["Pss"].split()[0]) * 1024
    except (OSError, KeyError):  # it has ended
        return 0
