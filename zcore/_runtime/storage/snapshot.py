"""Keeps tensors as they were at one moment, for a thread that writes them out while training goes on.

Note: snapshots
A shard is not copied when the snapshot is taken. The writer reads it where it lies, and whoever is about to change it
calls `protect` first. If it has not been written by then, it is copied to the host, or, with no room for that, the
change waits. So frozen weights are never copied, nor is what has been written by the next step.

The engine does not see other tensors change, so those are copied at once.
"""

import threading
from collections.abc import Callable, Collection, Iterator

import torch

from zcore._kernel.observer import Events
from zcore._kernel.tiers import HOST
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.host_memory import peak_resident_bytes
from zcore._runtime.storage.slots import MemorySlot, ShardSlot

_SMALL = 1 << 16  # bytes of a tensor, such as a counter, that is copied whatever the room

Read = Callable[[], Iterator[torch.Tensor]]


class Held:
    """One tensor of a snapshot. It is a `zcore.HeldTensor`."""

    def __init__(self, read: Read, size: int, shard: ShardSlot | None, is_steady: bool) -> None:
        self._read: Read | None = read
        self.size, self.shard, self.is_steady = size, shard, is_steady
        self.is_copied, self._readers = False, 0
        self._changed = threading.Condition()

    @property
    def is_released(self) -> bool:
        return self._read is None

    def pieces(self) -> Iterator[torch.Tensor]:
        with self._changed:
            self._readers += 1
        try:
            assert self._read is not None
            yield from self._read()
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    def release(self) -> None:
        with self._changed:
            self._read = None
            self._changed.notify_all()

    def copy(self, take_room: Callable[[int], bool]) -> bool:
        """Returns whether the original may change now."""
        with self._changed:
            self._changed.wait_for(lambda: self.is_released or not self._readers)
            if self._read is not None and not self.is_copied and take_room(self.size):
                copies = [piece.to(HOST, copy=True) for piece in self._read()]
                self._read, self.is_copied = lambda: iter(copies), True
            return self.is_copied or self.is_released

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.is_released)


class Snapshot:
    """The tensors of the one save that may be under way."""

    def __init__(self, capacities: Capacities, device: torch.device, events: Events) -> None:
        self._capacities, self._device, self._events = capacities, device, events
        self._held: list[Held] = []
        self._copied = self._most_copied = 0  # bytes, in this save and in any
        self._peak = 0  # of the process, without copies
        self._lock = threading.Lock()
        self.is_open = False
        """Whether the snapshot has been taken. Until then there is no writer that could be waited for."""

    def hold(self, read: Read, size: int) -> Held:
        """A tensor that the engine does not see change."""
        self._held.append(held := Held(read, size, None, is_steady=False))
        return held

    def hold_shard(self, shard: ShardSlot, count: int, size: int, is_steady: bool) -> Held:
        """Its first `count` elements, in its compact form if it has one."""
        training = None if self._device.type == "cpu" else torch.accelerator.current_stream(self._device)

        def read() -> Iterator[torch.Tensor]:
            slot, left = shard.resolve(), count
            for piece in [slot.look()] if isinstance(slot, MemorySlot) else slot.read_pieces():
                if training is not None and not piece.is_cpu:  # it may be on its way from another tier
                    torch.accelerator.current_stream(self._device).wait_stream(training)
                yield piece[:left]
                left = max(left - len(piece), 0)

        self._held.append(held := Held(read, size, shard, is_steady))
        return held

    def copy_unwatched(self) -> bool:
        """Take the snapshot, if they have room. If not, all must be written before the user's code runs again."""
        self._copied = 0
        unwatched = [held for held in self._held if held.shard is None]
        if sum(held.size for held in unwatched if held.size > _SMALL) > self._room():
            return False
        self._copied = sum(held.size for held in unwatched)
        for held in unwatched:
            held.copy(lambda size: True)
        self.is_open = True
        return True

    def begin_writing(self) -> None:
        """For the writer's thread. It first takes off the device what the next step would have to wait for."""
        if self._device.type != "cpu":
            torch.accelerator.set_stream(torch.Stream(self._device))
            for held in reversed(self._held):
                if held.shard is not None and held.shard.tier == "device" and not held.is_steady:
                    held.copy(self._take_room)

    def protect(self, shards: Collection[ShardSlot]) -> None:
        """These are about to change. The last to be written go first, so that the writer works meanwhile."""
        changing = set(shards)
        concerned = [held for held in reversed(self._held) if held.shard in changing]
        with self._events.during("disk", "the last save"):
            for held in [held for held in concerned if not held.copy(self._take_room)]:
                held.wait()

    def give_way(self) -> bool:
        """Wait until the copies are gone, since their room is needed. Returns whether there were any."""
        copies = [held for held in self._held if self.is_open and held.is_copied and not held.is_released]
        for held in copies:
            held.wait()
        return bool(copies)

    def close(self) -> None:
        everything, self._held, self.is_open = self._held, [], False
        for held in everything:
            held.release()
        self._most_copied = max(self._most_copied, self._copied)

    def _room(self) -> int:
        """Copies outlast a step, so they must fit beside its peak. They take half, in case a later step needs more."""
        self._peak = max(self._peak, peak_resident_bytes() - max(self._most_copied, self._copied))
        return max((self._capacities.by_tier["host"] - self._peak) // 2 - self._copied, 0)

    def _take_room(self, size: int) -> bool:
        with self._lock:
            has_room = size <= self._room()
            self._copied += size * has_room
            return has_room
