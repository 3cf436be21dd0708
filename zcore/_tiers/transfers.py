"""Copies between an accelerator and pinned host memory, each direction on a stream of its own."""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from zcore._errors import ZcoreError
from zcore._runtime.pool import Pool
from zcore._strategies.sharding import Allocator, ShardingStrategy
from zcore._strategies.tiers import HOST, MemorySlot, moved
from zcore._tensors.sharded import ShardedTensor, from_shard
from zcore._tensors.store import Store

Gathered = Callable[[], list[torch.Tensor]]
"""Finishes a gather, and gives the whole tensors, flat."""


@attrs.define(eq=False)
class PinnedSlot(MemorySlot):
    """The host neither touches nor frees it while a copy is under way."""

    down: torch.Stream
    written: torch.Event | None = None
    uploaded: torch.Event | None = None
    """This may lie behind a collective, so a thread that serves another rank must not wait for it."""

    def look(self) -> torch.Tensor:
        if (written := self.written) is not None:
            written.synchronize()
        return self.tensor

    def read(self) -> torch.Tensor:
        for event in filter(None, (self.written, self.uploaded)):
            event.synchronize()
        self.written = self.uploaded = None
        return self.tensor

    def start_adding(self, values: torch.Tensor, alpha: float) -> bool:
        """By way of the device, since the host would have to wait for the values."""
        if values.is_cpu:
            return False
        total = torch.empty(len(values), dtype=self.tensor.dtype, device=values.device)
        with self.downloading(values, total):
            total.copy_(self.tensor, non_blocking=True).add_(values, alpha=alpha)
            self.tensor.copy_(total, non_blocking=True)
        return True

    @contextlib.contextmanager
    def downloading(self, *used: torch.Tensor) -> Iterator[None]:
        self.down.wait_stream(torch.accelerator.current_stream(used[0].device))
        with self.down:
            yield
        for tensor in used:
            tensor.record_stream(self.down)
        self.written = self.down.record_event()

    def write(self, values: torch.Tensor) -> None:
        if values is not self.read():
            self.tensor.copy_(values)

    def __del__(self) -> None:
        self.read()


class Transfers:
    def __init__(self, device: torch.device, sharding: ShardingStrategy) -> None:
        self._device, self._sharding = device, sharding
        self.pinned = Pool(functools.partial(_pinned, device))
        self._up = self._down = None
        if device.type != "cpu":
            up, down = torch.Stream(device), torch.Stream(device)
            if up.stream_id != down.stream_id:  # a backend without streams gives its only one
                self._up, self._down = up, down

    def pin(self, values: torch.Tensor) -> MemorySlot:
        """Put values in host memory that the device can read and write by itself."""
        if self._down is None:
            return MemorySlot(values.to(HOST))
        slot = PinnedSlot(self.pinned.empty(len(values), values.dtype, HOST), self._down)
        if values.is_cpu:
            slot.tensor.copy_(values)
            return slot
        with slot.downloading(values):
            slot.tensor.copy_(values, non_blocking=True)
        return slot

    def start_gather(self, stores: Sequence[Store], empty: Allocator) -> Gathered:
        """Gather stores that have the same holders. Collective."""
        up, group = self._up, stores[0].holders.group
        pinned = {store: slot for store in stores if isinstance(slot := store.cell.slot, PinnedSlot)}
        shards = {store: moved(store.cell.values(), self._device) for store in stores if store not in pinned}
        if up is None or not pinned:
            tensors = [_in_transit(store, shard) for store, shard in shards.items()]
            return functools.partial(_finish, tensors, self._sharding.start_gather(tensors, group, empty))

        # The collective must follow the copies without the computation doing so, so it starts on their stream.
        # Memory belongs to the computation's stream, and is held until that has waited for theirs.
        computing, held = torch.accelerator.current_stream(self._device), []

        def allocate(numel: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
            torch.accelerator.set_stream(computing)
            try:
                held.append(empty(numel, dtype, device))
            finally:
                torch.accelerator.set_stream(up)
            return held[-1]

        shards |= {store: empty(len(slot.tensor), store.dtype, self._device) for store, slot in pinned.items()}
        held += shards.values()
        up.wait_stream(computing)
        with up:
            for store, slot in pinned.items():
                if slot.written is not None:
                    up.wait_event(slot.written)
                shards[store].copy_(slot.tensor, non_blocking=True)
            copied = up.record_event()
            for slot in pinned.values():
                slot.uploaded = copied
            tensors = [_in_transit(store, shards[store]) for store in stores]
            arrived = self._sharding.start_gather(tensors, group, allocate)
        started = up.record_event()

        def wait() -> None:
            torch.accelerator.current_stream(self._device).wait_event(started)
            arrived()
            held.clear()

        return functools.partial(_finish, tensors, wait)


def _in_transit(store: Store, shard: torch.Tensor) -> ShardedTensor:
    return from_shard(shard, torch.Size([store.numel]))


def _finish(tensors: Sequence[ShardedTensor], wait: Callable[[], None]) -> list[torch.Tensor]:
    wait()
    return [tensor.payload for tensor in tensors]


def _pinned(device: torch.device, size: int) -> torch.Tensor:
    """torch's allocator for CUDA rounds up to a power of two, so there pages of our own are registered."""
    if device.type != "cuda" or size < mmap.PAGESIZE:
        return torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=True)
    pages, runtime = mmap.mmap(-1, size), torch.cuda.cudart()
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    portable = 1
    if error := int(runtime.cudaHostRegister(address, size, portable)):
        raise ZcoreError(f"{size} more bytes of host memory cannot be pinned (CUDA error {error}). Offload less.")
    lease = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(lease, _unpin, runtime, address, pages).atexit = False
    return torch.frombuffer(lease, dtype=torch.uint8)


def _unpin(runtime: Any, address: int, pages: mmap.mmap) -> None:
    runtime.cudaHostUnregister(address)
    pages.close()
