"""All-gather and reduce-scatter, each by the fastest means of the backend.

gloo's own versions are three to four times as slow as its sends and receives, so there they are built from those.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import Allocator, Wait

_Pair = tuple[torch.Tensor, torch.Tensor]  # a collective's output and input
# A process group's methods, and their names before torch 2.13.
_ALL_GATHER = "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
_REDUCE_SCATTER = "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"


class Transfers:
    """Those of one unit. On gloo each starts at once. On a device they start together, as one collective."""

    def __init__(self, group: dist.ProcessGroup, empty: Allocator) -> None:
        self.group, self.empty, self.world = group, empty, group.size()
        self._gathers: list[_Pair] = []
        self._reductions: list[_Pair] = []

    def all_gather(self, rows: torch.Tensor, mine: torch.Tensor) -> Wait:
        """Fill `rows` with every rank's `mine`, end to end."""
        if not mine.numel():
            return _nothing
        group, rows, mine = self.group, rows.view(torch.uint8), mine.view(torch.uint8)
        if not is_gloo(mine, group) and dist.get_backend(group) != "gloo":
            self._gathers.append((rows, mine))
            return _nothing
        parts = rows.view(self.world, -1).unbind()
        if not mine.is_cpu:  # ranks share a device. gloo's coalesced all-gather now and then corrupts the heap.
            return _waiting_for([group.allgather([list(parts)], [mine])])
        wait = _exchange(dict(enumerate(parts)), [mine] * self.world, group)
        parts[group.rank()].copy_(mine)
        return wait

    def reduce_scatter(self, total: torch.Tensor, rows: torch.Tensor) -> Wait:
        """Fill `total` with the sum over all ranks of the row that belongs to this one."""
        if not total.numel():
            return _nothing
        group, total, rows = self.group, total.view(total.dtype.to_real()), rows.view(rows.dtype.to_real())
        if not is_gloo(total, group):
            self._reductions.append((total, rows.view(-1)))
            return _nothing
        first, *others = (rank for rank in range(self.world) if rank != group.rank())
        parts = {first: total, group.rank(): rows[group.rank()]}
        parts |= {rank: self.empty(len(total), total.dtype, total.device) for rank in others}
        arrived = _exchange(parts, list(rows.unbind()), group)

        def wait() -> None:
            arrived()
            add_up([total], [[parts[rank]] for rank in sorted(parts.keys() - {first})])

        return wait

    def start(self) -> Wait:
        """Start those on a device. Its `Wait` comes before those of the single transfers."""
        works = [self._coalesced(_ALL_GATHER, self._gathers)] if self._gathers else []
        works += [self._coalesced(_REDUCE_SCATTER, self._reductions)] if self._reductions else []
        return in_turn([_waiting_for(works), self._gathers.clear, self._reductions.clear])

    def _coalesced(self, names: tuple[str, str], pairs: list[_Pair]) -> Any:
        collective = getattr(self.group, names[0], None) or getattr(self.group, names[1])
        return collective([output for output, _ in pairs], [given for _, given in pairs])


def add_up(totals: Sequence[torch.Tensor], terms: Sequence[Sequence[torch.Tensor]]) -> None:
    """In the order given, so that a run can be repeated; in fp32, so that bf16 is rounded once."""
    for total, *parts in zip(totals, *terms, strict=True):
        running = total.float() if len(parts) > 1 and total.itemsize < 4 else total
        for part in parts:
            (running if part.shape == running.shape else running[: len(part)]).add_(part)
        if running is not total:
            total.copy_(running)


def is_gloo(tensor: torch.Tensor, group: dist.ProcessGroup) -> bool:
    return tensor.is_cpu and "gloo" in dist.get_backend(group)


def _exchange(incoming: dict[int, torch.Tensor], outgoing: list[torch.Tensor], group: dist.ProcessGroup) -> Wait:
    # Messages between two ranks match in the order of posting, so one tag serves all.
    peers = [(group.rank() + offset) % group.size() for offset in range(1, group.size())]
    works = [group.recv([incoming[peer]], peer, 0) for peer in peers]
    return _waiting_for(works + [group.send([outgoing[peer]], peer, 0) for peer in peers])


def in_turn(waits: list[Wait]) -> Wait:
    """Each is dropped, with what it holds, once it is done."""

    def wait() -> None:
        while waits:
            waits.pop(0)()

    return wait


def _nothing() -> None:
    return None


def _waiting_for(works: list[Any]) -> Wait:
    return in_turn([work.wait for work in reversed(works)])
