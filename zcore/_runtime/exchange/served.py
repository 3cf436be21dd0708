"""The served path: one rank reads shards from their owners, or sends them gradients, with no collective.

A thread on each owner answers, so no other rank's training thread takes part. It is slow, and always right.

Note: only copying
A thread that serves another rank may run while this rank's device spins in a collective that waits for that very rank.
CUDA loads a kernel at its first launch, and may first wait for all running kernels, which would be a deadlock. So such
threads launch none: they copy to the host, on a stream of their own, and do any arithmetic there.
"""

import io
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import HOST
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.wire import Buffers, Message
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.storage.stores import Store
from zcore._torch.layout import bytes_of

_APART = 1 << 26  # bytes of delivered gradients that are kept apart by sender, to be summed in a repeatable order


class ServedPath:
    """Both its ends. It refers to nothing that keeps the engine alive, so it can serve after that has been dropped."""

    def __init__(self, peers: Peers, catalog: Catalog, publication: Publication) -> None:
        self._peers, self._catalog, self._publication, self._observers = peers, catalog, publication, peers.observers
        self.offered: dict[str, Callable[[], Any]] = {}
        """Each packs optimizer state that this rank owns whole, for `fetch_offered`."""
        self._inbox: dict[int, dict[int, torch.Tensor]] = {}  # delivered gradients, by weight and then by sender
        self._inbox_bytes = 0
        self._inbox_lock = threading.RLock()
        peers.rpc.handlers.update(read=self._on_read, deliver=self._on_deliver, offered=self._on_offered)

    def fetch(self, stores: Sequence[Store], into: Sequence[torch.Tensor]) -> None:
        """Read whole tensors that have the same mesh into flat host memory."""
        self._publication.require_at_rest(f"a read of {stores[0].name}")
        with self._observers.on_the_served_path(stores[0].name):
            self._fetch(stores, into)

    def _fetch(self, stores: Sequence[Store], into: Sequence[torch.Tensor]) -> None:
        mesh = stores[0].mesh
        for index, rank in enumerate(mesh.row):
            pieces = [flat[mesh.held_by(index, len(flat))] for flat in into]
            if index == mesh.index:
                for store, piece in zip(stores, pieces, strict=True):
                    piece.copy_(store.shard.look()[: len(piece)])
            elif any(map(len, pieces)):
                self._observers.moved("served", sum(piece.nbytes for piece in pieces), stores[0].name)
                wanted = [(store.key, len(piece)) for store, piece in zip(stores, pieces, strict=True)]
                self._call(rank, "read", {"stores": wanted}, stores[0].name, into=list(map(bytes_of, pieces)))

    def fetch_offered(self, rank: int, key: str) -> Any:
        with self._observers.on_the_served_path("optimizer state"):
            data = self._call(rank, "offered", {"key": key}, "optimizer state")
        self._observers.moved("served", len(data), "optimizer state")
        return torch.load(io.BytesIO(data), map_location=HOST, weights_only=True)

    def deliver(self, weight: int, store: Store, gradient: torch.Tensor) -> None:
        """Send each holder of a weight its piece of a whole gradient."""
        with self._observers.on_the_served_path(f"{store.name}.grad"):
            self._deliver(weight, store, gradient.cpu())

    def _deliver(self, weight: int, store: Store, gradient: torch.Tensor) -> None:
        request = {"weight": weight, "dtype": str(gradient.dtype).removeprefix("torch.")}
        for row in store.mesh.rows:
            for index, rank in enumerate(row):
                piece = gradient[store.mesh.held_by(index, store.numel)]
                if rank == self._peers.rank:
                    self._accept(rank, weight, piece.clone())
                elif len(piece):
                    self._observers.moved("served", piece.nbytes, f"{store.name}.grad")
                    self._call(rank, "deliver", request, f"the gradient of {store.name}", send=[bytes_of(piece)])

    def is_crowded(self) -> bool:
        """Whether delivered gradients should be taken out now. They wait on the host, whatever their tier."""
        return self._inbox_bytes > _APART

    def take_deliveries(self) -> dict[int, torch.Tensor]:
        """The sum of what has arrived for each weight."""
        with self._inbox_lock:
            inbox, self._inbox, self._inbox_bytes = self._inbox, {}, 0
        totals = {}
        for weight, pieces in inbox.items():
            totals[weight], *others = (pieces.pop(sender) for sender in sorted(pieces))
            for piece in others:
                totals[weight].add_(piece)
        return totals

    def close(self) -> None:
        self.offered.clear()
        self._inbox.clear()

    def _call(self, rank: int, verb: str, request: Message, subject: str, **options: Any) -> bytearray:
        position = [self._publication.number, self._publication.has_missed_a_change]
        return self._peers.call(rank, verb, request | {"after": position}, subject, **options)

    def _on_read(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        shards = self._catalog.shards
        with self._publication.serving(*request["after"]):
            if any(key not in shards for key, _ in request["stores"]):
                raise ZcoreError(f"rank {self._peers.rank} no longer has its part of a tensor that rank {sender} read.")
            return {}, [bytes_of(shards[key].look()[:count]) for key, count in request["stores"]]

    def _on_offered(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        file = io.BytesIO()
        with self._publication.serving(*request["after"]):
            torch.save(self.offered.get(request["key"], lambda: None)(), file)
        return {}, [file.getbuffer()]

    def _on_deliver(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        with self._publication.serving(*request["after"]):
            self._accept(sender, request["weight"], torch.frombuffer(data, dtype=getattr(torch, request["dtype"])))
        return {}, ()

    def _accept(self, sender: int, weight: int, piece: torch.Tensor) -> None:
        piece = piece.to(torch.promote_types(piece.dtype, torch.float32))
        with self._inbox_lock:
            pieces = self._inbox.setdefault(weight, {})
            if sender in pieces or (pieces and self.is_crowded()):
                pieces[sender if sender in pieces else min(pieces)].add_(piece)
            else:
                pieces[sender] = piece
                self._inbox_bytes += piece.nbytes
