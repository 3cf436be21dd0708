"""All-gather and reduce-scatter, each by the fastest means of the backend.

gloo's own versions are three to four times as slow as its sends and receives, so there they are built from those.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore import Allocator, Wait


def all_gather(rows: torch.Tensor, mine: torch.Tensor, group: dist.ProcessGroup) -> Wait:
    """Fill `rows` with every rank's `mine`, end to end."""
    if not len(mine):
        return lambda: None
    rows, mine = rows.view(torch.uint8), mine.view(torch.uint8)
    if not is_gloo(mine, group):
        collective = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        return _waiting_for([collective(rows, mine, group, async_op=True)])
    parts = rows.view(group.size(), -1).unbind()
    wait = _exchange(dict(enumerate(parts)), [mine] * group.size(), group)
    parts[group.rank()].copy_(mine)
    return wait


def reduce_scatter(total: torch.Tensor, rows: torch.Tensor, group: dist.ProcessGroup, empty: Allocator) -> Wait:
    """Fill `total` with the sum over all ranks of the row that belongs to this one."""
    if not len(total):
        return lambda: None
    total, rows = total.view(total.dtype.to_real()), rows.view(rows.dtype.to_real())
    if not is_gloo(total, group):
        collective = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        return _waiting_for([collective(total, rows.view(-1), group=group, async_op=True)])
    first, *others = (rank for rank in range(group.size()) if rank != group.rank())
    parts = {first: total, group.rank(): rows[group.rank()]}
    parts |= {rank: empty(len(total), total.dtype, total.device) for rank in others}
    arrived = _exchange(parts, list(rows.unbind()), group)

    def wait() -> None:
        arrived()
        add_up([total], [[parts[rank]] for rank in sorted(parts.keys() - {first})])

    return wait


def add_up(totals: Sequence[torch.Tensor], terms: Sequence[Sequence[torch.Tensor]]) -> None:
    """In the order given, so that a run can be repeated; in fp32, so that bf16 is rounded once."""
    for total, *parts in zip(totals, *terms, strict=True):
        running = total.float() if len(parts) > 1 and total.itemsize < 4 else total
        for part in parts:
            (running if len(part) == len(running) else running[: len(part)]).add_(part)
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


def _waiting_for(works: list[Any]) -> Wait:
    return in_turn([work.wait for work in reversed(works)])
