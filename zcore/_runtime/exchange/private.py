"""Weights that one rank has written to alone, as when the main process tries out a moving average.

Note: private weights
Under DDP such a write changes that rank's replica. Here, if the engine allows it, the new values become the weight's
whole tensor on that rank, and its unit is pinned. The shards stay as they were, and other ranks go on reading those.
A write that brings back the shared values ends this. Until then the rank is refused anything that all do together.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import Contents, Store
from zcore._runtime.storage.units import MasterStore, WeightStore
from zcore._torch.layout import checksum
from zcore._torch.modes import unobserved


class _Shared(NamedTuple):
    """What a private weight must come back to."""

    store: Store
    """The working values or the master: whichever the parameter shows."""
    digest: int
    whole: torch.Tensor | None
    """Of a unit that stays whole. Its shard may be a view of this."""


class PrivateWeights:
    """This rank's. See the note on private weights."""

    def __init__(self, residency: Residency) -> None:
        self._residency = residency
        self._shared: dict[WeightStore, _Shared] = {}
        self.are_allowed = False

    def __len__(self) -> int:
        return len(self._shared)

    def can_take(self, sources: Sequence[Source]) -> bool:
        return self.are_allowed and all(map(_working_values, sources))

    def write(self, store: Store, values: torch.Tensor, read: Callable[[Store], torch.Tensor]) -> None:
        """`values` are whole and flat, and so is what `read` gives."""
        working = _working_values(store)
        assert working is not None
        if working not in self._shared:
            kept = working.whole if working.unit.stays_whole else None
            self._shared[working] = _Shared(store, checksum(read(store)), kept)
            self._residency.pin_one(working.unit)
        for each in working.family:
            self._residency.forget(each)
            with unobserved():
                each.show(values.to(each.dtype))
        shared = self._shared[working]
        if checksum(values.to(shared.store.dtype)) == shared.digest:
            self._share_again(working)

    def require_none(self, subject: str) -> None:
        if self._shared:
            first, more = next(iter(self._shared)).name, len(self._shared) - 1
            raise ZcoreError(
                f"Refused {subject}: this rank alone has written to {first}{f' and {more} more' * bool(more)}. "
                "Write exactly the former values back first, or have every rank make that first write."
            )

    def _share_again(self, working: WeightStore) -> None:
        for each in working.family:
            self._residency.forget(each)
        if (kept := self._shared.pop(working).whole) is not None:
            working.show(kept)
        self._residency.unpin([working.unit])


def _working_values(source: Source) -> WeightStore | None:
    """None unless it is a weight that has values, and that a pass gathers all of."""
    working = source.working() if isinstance(source, MasterStore) else source
    if isinstance(working, WeightStore) and working.part is working and working.contents is not Contents.UNFILLED:
        return working
    return None
