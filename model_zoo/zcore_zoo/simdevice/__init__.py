"""A second torch device, "sim", for testing accelerator code on machines that have none."""

from zcore_zoo.simdevice._build import build
from zcore_zoo.simdevice._install import install
from zcore_zoo.simdevice._memory import moved, peak, reset_peak, set_capacity, used

__all__ = ["build", "install", "moved", "peak", "reset_peak", "set_capacity", "used"]
