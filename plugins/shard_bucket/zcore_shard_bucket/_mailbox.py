"""Ranks that share memory send each other one number at a time, to say that something is ready and where.

The receives are posted well ahead. One that is posted after its send draws an answer at once, and on busy cores gloo's
thread then spins for the lock that the poster still holds. That costs about a millisecond each time.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import Wait
from zcore_shard_bucket._transport import in_turn

_AHEAD = 16
_TAGS = range(1 << 30, 1 << 31)  # clear of the engine's


class Mailbox:
    """Receives cannot be taken back, so each mailbox on a group needs a `key` of its own, the same on every rank."""

    def __init__(self, peers: Sequence[int], key: int) -> None:
        self._peers, self._tag = peers, _TAGS[key % len(_TAGS)]
        self._posted: deque[tuple[dict[int, torch.Tensor], list[Any]]] = deque()

    def swap(self, numbers: Mapping[int, int], group: dist.ProcessGroup) -> tuple[dict[int, torch.Tensor], Wait]:
        """Send each peer its number. Theirs may be read after the wait."""
        while len(self._posted) <= _AHEAD:
            incoming = {peer: _number(0) for peer in self._peers}
            self._posted.append((incoming, [group.recv([incoming[peer]], peer, self._tag) for peer in self._peers]))
        incoming, works = self._posted.popleft()
        works += [group.send([_number(numbers[peer])], peer, self._tag) for peer in self._peers]
        return incoming, in_turn([work.wait for work in works])


def _number(value: int) -> torch.Tensor:
    return torch.tensor([value], device="cpu")
