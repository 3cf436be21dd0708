"""What Linux has counted of this process."""

from pathlib import Path


def _fields(name: str) -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path("/proc/self", name).read_text().splitlines())


def peak_resident() -> int:
    return int(_fields("status")["VmHWM"].split()[0]) * 1024


def disk_traffic() -> tuple[int, int]:
    """The bytes that have come from storage, and gone to it."""
    fields = _fields("io")
    return int(fields["read_bytes"]), int(fields["write_bytes"])
