"""What Linux has counted of a process."""

import threading
import time
from collections.abc import Sequence
from pathlib import Path


def _fields(name: str, process: int | str = "self") -> dict[str, str]:
    return dict(line.split(":", 1) for line in Path("/proc", str(process), name).read_text().splitlines())


def peak_resident() -> int:
    return int(_fields("status")["VmHWM"].split()[0]) * 1024


def disk_traffic() -> tuple[int, int]:
    """The bytes that have come from storage, and gone to it."""
    fields = _fields("io")
    return int(fields["read_bytes"]), int(fields["write_bytes"])


class PeakShare(threading.Thread):
    """Samples the sum of some processes' PSS, in which a shared page counts once. That takes time, so it can pause."""

    def __init__(self, processes: Sequence[int]) -> None:
        super().__init__(daemon=True)
        self.peak, self.sampling, self._processes = 0, threading.Event(), processes

    def run(self) -> None:
        while self.sampling.wait():
            sizes = (int(_fields("smaps_rollup", process)["Pss"].split()[0]) * 1024 for process in self._processes)
            self.peak = max(self.peak, sum(sizes))
            time.sleep(0.02)
