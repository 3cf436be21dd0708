"""Names every store alike on all ranks, and keeps its shard for as long as any rank may ask for it."""

from collections import deque
from collections.abc import Sequence
from typing import TypeVar

from zcore._runtime.control.peers import Peers
from zcore._runtime.storage.slots import ShardSlot
from zcore._runtime.storage.stores import Store

_Store = TypeVar("_Store", bound=Store)


class Catalog:
    """Ranks drop a store at different times, as Python collects it. Its shard is freed once all have said so."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self.shards: dict[str, ShardSlot] = {}
        self._dropped: deque[str] = deque()  # appended to by destructors, in any thread
        self._reported: set[str] = set()  # as dropped, and not yet freed
        self._last_key = (0, 0)

    def add(self, store: _Store) -> _Store:
        """Give a store its key. All ranks add the same stores, in the same order, after a meeting."""
        (before, count), meeting = self._last_key, self._peers.number
        count = count + 1 if meeting == before else 0
        self._last_key = meeting, count
        store.enrol(key := f"{meeting}.{count}", self._dropped.append)
        self.shards[key] = store.shard
        return store

    def take_dropped(self) -> list[str]:
        """The keys to report at the next meeting."""
        keys = list(self._dropped)
        self._reported.update(keys)
        for _ in keys:
            self._dropped.popleft()
        return keys

    def free(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.shards.pop(key, None)
            self._reported.discard(key)

    def free_all_dropped(self) -> None:
        """For a lone rank, whose meeting about them may have been interrupted."""
        self.take_dropped()
        self.free(list(self._reported))

    def close(self) -> None:
        for shard in self.shards.values():
            shard.slot = None
        self.shards.clear()
