"""What this rank holds for the others, and the served path by which they reach it.

The serving threads know only the shelf, so it can go on serving after this rank has dropped its engine.

Note: only copying
A thread that serves another rank may run while this rank's device spins in a collective that waits for that very rank.
CUDA loads a kernel at its first launch, and may first wait for all running kernels, which would be a deadlock. So such
threads launch none: they copy to the host, on a stream of their own, and do any arithmetic there.
"""

import contextlib
import io
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from zcore._errors import ZcoreError, reentry
from zcore._ranks.links import Buffers, Message
from zcore._ranks.party import Party
from zcore._strategies.tiers import HOST
from zcore._tensors.layout import bytes_of
from zcore._tensors.store import Cell, Holders, Store

_APART = 1 << 26  # bytes of delivered gradients that are kept apart by sender, to be summed in a repeatable order
_FINISHING = 10.0  # seconds that the device gets for the last joint change, once the engine has stopped


class Shelf:
    def __init__(self, party: Party, device: torch.device) -> None:
        self._party, self._device = party, device
        self._cells: dict[str, Cell] = {}
        self._dropped: deque[str] = deque()  # appended to by destructors, in any thread
        self._reported: set[str] = set()  # as dropped, and not yet freed
        self._updating: str | None = None
        self._serial = (0, 0)
        self._torn: str | None = None
        self.parcels: dict[str, Callable[[], Any]] = {}  # each packs optimizer state that this rank owns whole
        self._inbox: dict[int, dict[int, torch.Tensor]] = {}  # by weight, then by sender
        self._inbox_bytes = 0
        # A request names the last joint change that its sender made, and waits until this rank has made it too.
        # This rank cannot be further ahead, because the next change needs the sender.
        self._published: float = 0
        self._changed = threading.Condition()
        self._ready: torch.Event | None = None
        self._stream = None if device.type == "cpu" else torch.Stream(device)
        party.links.handlers.update(read=self._on_read, deliver=self._on_deliver, parcel=self._on_parcel)

    def add(self, store: Store) -> Store:
        """Give a store its key. All ranks add the same stores, in the same order, after a meeting."""
        (before, count), meeting = self._serial, self._party.number
        count = count + 1 if meeting == before else 0
        self._serial = meeting, count
        store.key = f"{meeting}.{count}"
        self._cells[store.key] = store.cell
        return store

    def drop(self, key: str) -> None:
        self._dropped.append(key)

    def take_dropped(self) -> list[str]:
        keys = list(self._dropped)
        self._reported.update(keys)
        for _ in keys:
            self._dropped.popleft()
        return keys

    def free(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._cells.pop(key, None)
            self._reported.discard(key)

    def free_all_dropped(self) -> None:
        """For a lone rank, whose meeting about them may have been interrupted."""
        self.take_dropped()
        self.free(list(self._reported))

    def publish(self, number: float) -> None:
        """Announce that this rank has done its part of a meeting."""
        if self._stream is not None:
            self._ready = torch.accelerator.current_stream(self._device).record_event()
        with self._changed:
            self._published = max(self._published, number)
            self._changed.notify_all()

    @contextlib.contextmanager
    def updating(self, subject: str) -> Iterator[None]:
        try:
            self._updating = subject
            yield
            self._updating = None
        except BaseException as error:
            self._updating = None
            self._torn = f"A step was left half-applied by {error!r}, so the model cannot be read or saved."
            raise

    def require_at_rest(self, doing: str) -> None:
        """For this rank's own reads. Those of other ranks wait for the update to be published."""
        self.require_whole()
        if self._updating is not None:
            raise reentry(doing, self._updating)

    def require_whole(self) -> None:
        if self._torn:
            raise ZcoreError(f"{self._torn} Go back to what you last saved.")

    @contextlib.contextmanager
    def working_on(self, stream: torch.Stream) -> Iterator[None]:
        """Put this thread's work on a stream meanwhile, after all that has been published."""
        before = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(stream)  # `with stream` cannot be entered by two threads at once
        try:
            if self._ready is not None:
                stream.wait_event(self._ready)
            yield
        finally:
            torch.accelerator.set_stream(before)

    def finish_published(self) -> None:
        """Collectives are about to be aborted. If the last step still needs one, it goes on with wrong gradients."""
        deadline = time.monotonic() + min(_FINISHING, self._party.timeout)
        while self._ready is not None and not self._ready.query():
            if time.monotonic() > deadline:
                self._torn = "The device had not finished a step when the engine stopped, so the model cannot be read."
                return
            time.sleep(0.001)

    def close(self) -> None:
        for cell in self._cells.values():
            cell.slot = None
        for table in (self._cells, self.parcels, self._inbox):
            table.clear()

    def fetch(self, stores: Sequence[Store], into: Sequence[torch.Tensor]) -> None:
        """Read whole tensors that have the same holders into flat host memory. No other rank need take part."""
        self.require_at_rest(f"a read of {stores[0].name}")
        holders = stores[0].holders
        for index, rank in enumerate(holders.row):
            parts = [flat[store.held_by(index)] for store, flat in zip(stores, into, strict=True)]
            if index == holders.index:
                for store, part in zip(stores, parts, strict=True):
                    part.copy_(store.cell.look()[: len(part)])
            elif any(len(part) for part in parts):
                wanted = [(store.key, len(part)) for store, part in zip(stores, parts, strict=True)]
                self._call(rank, "read", {"stores": wanted}, stores[0].name, into=[bytes_of(part) for part in parts])

    def deliver(self, weight: int, store: Store, gradient: torch.Tensor) -> None:
        """Send each holder of a weight its part of a whole gradient."""
        gradient = gradient.cpu()
        request = {"weight": weight, "dtype": str(gradient.dtype).removeprefix("torch.")}
        for row in store.holders.mesh.rows:
            for index, rank in enumerate(row):
                part = gradient[store.held_by(index)]
                if rank == self._party.rank:
                    self._accept(rank, weight, part.clone())
                elif len(part):
                    self._call(rank, "deliver", request, f"the gradient of {store.name}", send=[bytes_of(part)])

    def is_crowded(self) -> bool:
        return self._inbox_bytes > _APART

    def take_deliveries(self) -> dict[int, torch.Tensor]:
        with self._changed:
            inbox, self._inbox, self._inbox_bytes = self._inbox, {}, 0
        totals = {}
        for weight, parts in inbox.items():
            totals[weight], *others = (parts.pop(sender) for sender in sorted(parts))
            for part in others:
                totals[weight].add_(part)
        return totals

    def fetch_parcel(self, holders: Holders, owner: int, key: str) -> Any:
        data = self._call(holders.row[owner], "parcel", {"key": key}, "optimizer state")
        return torch.load(io.BytesIO(data), map_location=HOST, weights_only=True)

    def _call(self, rank: int, verb: str, request: Message, subject: str, **options: Any) -> bytearray:
        return self._party.call(rank, verb, request | {"after": self._published}, subject, **options)

    @contextlib.contextmanager
    def _caught_up(self, request: Message) -> Iterator[None]:
        with self._changed:
            if not self._changed.wait_for(lambda: self._published >= request["after"], self._party.timeout):
                raise ZcoreError(f"rank {self._party.rank} did not finish its last step or write within the timeout.")
        self.require_whole()
        # A stream of its own, because the main one may be held up by a collective that waits for the sender.
        with contextlib.nullcontext() if self._stream is None else self.working_on(self._stream), torch.no_grad():
            yield

    def _on_read(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        with self._caught_up(request):
            if any(key not in self._cells for key, _ in request["stores"]):
                raise ZcoreError(f"rank {self._party.rank} no longer has its part of a tensor that rank {sender} read.")
            return {}, [bytes_of(self._cells[key].look()[:count]) for key, count in request["stores"]]

    def _on_parcel(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        file = io.BytesIO()
        with self._caught_up(request):
            torch.save(self.parcels.get(request["key"], lambda: None)(), file)
        return {}, [file.getbuffer()]

    def _on_deliver(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        with self._caught_up(request):
            self._accept(sender, request["weight"], torch.frombuffer(data, dtype=getattr(torch, request["dtype"])))
        return {}, ()

    def _accept(self, sender: int, weight: int, part: torch.Tensor) -> None:
        part = part.to(torch.promote_types(part.dtype, torch.float32))
        with self._changed:
            parts = self._inbox.setdefault(weight, {})
            if sender in parts or (parts and self._inbox_bytes > _APART):
                parts[sender if sender in parts else min(parts)].add_(part)
            else:
                parts[sender] = part
                self._inbox_bytes += part.nbytes
