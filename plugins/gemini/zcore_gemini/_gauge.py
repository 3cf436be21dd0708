"""How much room the device has at this moment."""

import mmap

import torch

import zcore
from zcore_gemini._meters import LiveBytes, Meter

_MARGIN = 64  # one part in this many of a process's budget stays free, for what kernels allocate inside
_UNSEEN = 512  # and one part in this many may be allocated between two looks at its resident memory


class Gauge:
    """On the CPU, tensors are not all that grows in a process, so the system's own figure is heeded too."""

    def __init__(self, memory: zcore.Memory, meter: Meter) -> None:
        self._memory, self._meter = memory, meter
        self._on_the_host = memory.device.type == "cpu"
        self.overhead = 0
        """What the process takes of the device's capacity for anything but tensors."""
        self._unseen = self._highest = 0

    @property
    def capacity(self) -> int:
        return self._memory.capacities["device"]

    def used(self) -> int:
        return self.overhead + self._meter.used()

    def lacks(self, size: int) -> int:
        """The bytes that must go before this many more have room. If only the system objects, that is 1.

        A negative size asks what would be if that much had gone.
        """
        short = self.used() + size - self.capacity
        if short > 0 or not self._on_the_host:
            return max(short, 0)
        self._unseen += max(size, 0)
        if self._unseen < self.capacity // _UNSEEN:
            return 0
        if not self._memory.has_room(size + 2 * self.capacity // _MARGIN):
            return 1
        self._unseen = 0
        return 0

    def look_again(self) -> None:
        """Have `lacks` ask the system at its next call, however little it has been told of since the last."""
        self._unseen = self.capacity

    def make_resident(self, tensor: torch.Tensor) -> None:
        """The system counts a page only once it is written. One kernel may then fill many new tensors at once."""
        if self.overhead and tensor.nbytes >= self.capacity // _UNSEEN:
            pages = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())[:: mmap.PAGESIZE]
            pages.bitwise_or_(0)  # which keeps the NaNs that deterministic algorithms fill it with

    def would_exceed(self, size: int) -> bool:
        """Whether that many more bytes are beyond the budget itself, as opposed to the caution of `lacks`."""
        if self.overhead:
            return not self._memory.has_room(size + self.capacity // _MARGIN)
        return self.used() + size > self.capacity

    def note_the_peak(self) -> None:
        """A script that logs the allocator's peak may reset it in every step."""
        self._highest = max(self._highest, self._meter.peak())

    def forget_the_peak(self) -> None:
        self._highest = 0

    def could_double(self) -> bool:
        """Whether half has been free all along."""
        self.note_the_peak()
        return self.overhead + self._highest <= self.capacity // 2

    def has_room_to_spare(self) -> bool:
        """Whether it `could_double`, and a growth would show even with no operator seen."""
        if not self.could_double():
            return False
        half = self.capacity // 2
        return not isinstance(self._meter, LiveBytes) or (self.overhead > 0 and self._memory.has_room(half))

    def note(self, tensor: torch.Tensor) -> None:
        """Count a tensor that no operator of this thread has made."""
        if isinstance(self._meter, LiveBytes):
            self._meter.note(tensor)
