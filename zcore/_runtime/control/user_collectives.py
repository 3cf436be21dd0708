"""Follows the collectives that the user's own code starts, since a rank that waits in one cannot come to a meeting.

Note: queued collectives
On gloo, a collective blocks its caller until every rank has started it. On NCCL it returns at once, and blocks the
device's stream. The host runs on, and stops wherever it next needs a value: in `float(loss)`, `synchronize()`, a
`print` or an object collective. No list of such places is complete, so the engine does not look for them. It counts
instead: a rank that has queued a collective which another has yet to start is waiting for that one, whatever its host
is doing. That is true of its stream, and the engine makes it true of the rank. Before a rank joins a meeting or takes
further gradients, it waits until all ranks have started as many collectives as it has. So no work of the engine's
ever lies on a stream behind a collective that needs this work to finish first, and ranks behave as they do on gloo.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

import torch.distributed as dist

from zcore._torch.distributed import Issued, collectives_issued, queues_collectives

Counts = tuple[int, ...]
"""One for each of the user's groups that holds all of the engine's ranks, the default group first."""


class UserCollectives:
    """What this rank has started since all ranks last did something alike."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.groups = list(dict.fromkeys([dist.group.WORLD or group, group]))
        self._any_queue = any(map(queues_collectives, self.groups))
        self.restart()

    def restart(self) -> None:
        """Count from now on. torch counts some sends and receives too, which need not be as many on every rank."""
        self._before = [collectives_issued(group) for group in self.groups]
        self.joined: Counts = (0,) * len(self.groups)
        """Of the queued ones, as many as every rank is known to have started."""

    def blocking(self) -> Counts:
        return tuple(now.blocking - before.blocking for now, before in self._now_and_before())

    def queued(self) -> Counts:
        if not self._any_queue:
            return self.joined
        return tuple(now.queued - before.queued for now, before in self._now_and_before())

    def started(self) -> int:
        """Of any kind, and with no restart."""
        return sum(now.blocking + now.queued for now in map(collectives_issued, self.groups))

    def close(self) -> None:
        self.groups.clear()

    def _now_and_before(self) -> Iterator[tuple[Issued, Issued]]:
        return zip(map(collectives_issued, self.groups), self._before, strict=False)


def exceeds(counts: Sequence[int], others: Sequence[int]) -> bool:
    """Whether a rank with these counts has started a collective that one with the others has not."""
    return any(count > other for count, other in zip(counts, others, strict=False))


class Tally:
    """On rank 0: how many queued collectives each rank is known to have started. The caller holds a lock."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._known: dict[int, Counts] = {}
        self._ranks_at: collections.Counter[Counts] = collections.Counter()  # so that a note costs no pass over ranks

    def note(self, counts_by_rank: Mapping[int, Sequence[int]]) -> None:
        for rank, counts in counts_by_rank.items():
            if rank in self._known and not exceeds(counts, self._known[rank]):
                continue
            self._ranks_at -= collections.Counter([self._known[rank]] if rank in self._known else [])
            self._known[rank] = tuple(counts)
            self._ranks_at[tuple(counts)] += 1

    def all_have_reached(self, counts: Counts) -> bool:
        return len(self._known) == self._size and not any(exceeds(counts, others) for others in self._ranks_at)

    def behind(self, counts: Counts) -> list[int]:
        return [rank for rank in range(self._size) if rank not in self._known or exceeds(counts, self._known[rank])]

    def restart(self) -> None:
        self._known.clear()
        self._ranks_at.clear()
