"""A second torch device, "sim", for testing accelerator code on machines that have none."""

from zcore_zoo.simdevice._build import build
from zcore_zoo.simdevice._install import install
from zcore_zoo.simdevice._memory import (
    Counts,
    counts,
    moved,
    occupy,
    peak,
    reset_peak,
    set_capacity,
    set_link_rate,
    set_overheads,
    used,
)

__all__ = [
    "Counts",
    "build",
    "counts",
    "install",
    "moved",
    "occupy",
    "peak",
    "reset_peak",
    "set_capacity",
    "set_link_rate",
    "set_overheads",
    "used",
]
