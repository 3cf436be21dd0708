"""What a team does with tensors: divide them, take their pieces, and make them whole."""

import abc
import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import torch
import torch.distributed as dist

from zcore._kernel.axes import Cut
from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.collectives import exchanged, summed
from zcore._runtime.divided.cuts import even_cut, length_of, lengths_of
from zcore._runtime.divided.lending import require_no_lost_write
from zcore._runtime.divided.tensor import DividedTensor, cuts_of, local_of, with_cuts


class Divider(abc.ABC):
    """To it, a tensor that only other teams divide is whole."""

    _all: ClassVar[list["weakref.ref[Divider]"]] = []

    def __init__(self, index: int, size: int, before_gather: Callable[[str, torch.Tensor], None] | None) -> None:
        self.index, self.size, self._before_gather = index, size, before_gather
        self.sharing: Sequence[Divider] = [self]
        """The teams of all axes that share this one's batch."""
        Divider._all[:] = [*map(weakref.ref, Divider.alive()), weakref.ref(self)]

    @staticmethod
    def alive() -> list["Divider"]:
        """In the order in which they were made, which is the same on all ranks."""
        return [team for reference in Divider._all if (team := reference()) is not None]

    @abc.abstractmethod
    def exchange(self, subject: str, sent: torch.Tensor) -> AbstractContextManager[dist.ProcessGroup]:
        """See `Link`."""

    @property
    @abc.abstractmethod
    def exchanges(self) -> int:
        """How many collectives it has started."""

    @abc.abstractmethod
    def may_divide(self) -> bool:
        """Whether the other ranks are running the same code."""

    def cut_of(self, tensor: object) -> Cut | None:
        return cuts_of(tensor).get(self)

    def divide(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        if tensor.shape[dim] < self.size or not self.may_divide():
            return tensor
        cut = even_cut(dim % tensor.ndim, tensor.shape[dim], self.size)
        return self.join(self.piece(tensor, cut).contiguous(), cut)

    def join(self, piece: torch.Tensor, cut: Cut) -> torch.Tensor:
        piece = _uncut(piece, cut.dim)
        if piece.shape[cut.dim] != (own := lengths_of(cut)[self.index] * cut.repeats):
            raise ZcoreError(f"A piece of shape {list(piece.shape)} should have a length of {own} for {cut}.")
        return DividedTensor(local_of(piece), {**cuts_of(piece), self: cut})

    def piece(self, tensor: torch.Tensor, cut: Cut) -> torch.Tensor:
        return self._own(tensor) if self.cut_of(tensor) == cut else self.pieces([tensor], [cut])[0]

    def pieces(self, tensors: Sequence[torch.Tensor], cuts: Sequence[Cut]) -> list[torch.Tensor]:
        """Those that are cut along another dimension travel together, in one all-to-all for each dtype."""
        found: dict[int, torch.Tensor] = {}
        travelling: dict[torch.dtype, list[int]] = {}
        tensors = [_uncut(tensor, cut.dim, but=self) for tensor, cut in zip(tensors, cuts, strict=True)]
        for place, (tensor, cut) in enumerate(zip(tensors, cuts, strict=True)):
            now = self.cut_of(tensor)
            if now == cut:
                found[place] = self._own(tensor)
            elif now is not None and now.dim != cut.dim and now.repeats == cut.repeats == 1:
                travelling.setdefault(tensor.dtype, []).append(place)
            else:
                found[place] = self._slice(self.whole(tensor, "a change of its cut"), cut)
        for places in travelling.values():
            found.update(zip(places, self._recut([(tensors[each], cuts[each]) for each in places]), strict=True))
        return [found[place] for place in range(len(tensors))]

    def whole(self, tensor: torch.Tensor, reason: str | None = None) -> torch.Tensor:
        """A contiguous copy. The axis is told of the `reason`, if there is one."""
        if (cut := self.cut_of(tensor)) is None:
            return tensor
        require_no_lost_write([tensor])
        if reason is not None and self._before_gather is not None:
            self._before_gather(reason, tensor)
        lengths = lengths_of(cut)
        rows = local_of(tensor).movedim(cut.dim, 0).unflatten(0, (cut.repeats, lengths[self.index])).transpose(0, 1)
        row = math.prod(rows.shape[1:])
        sent, received = [rows.numel()] * self.size, [length * row for length in lengths]
        subject = f"a whole tensor{f' for {reason}' if reason else ''}"
        flat = exchanged(rows.expand(self.size, *rows.shape).reshape(-1), self, sent, received, subject)
        whole = flat.view(cut.bounds[-1], *rows.shape[1:]).transpose(0, 1).flatten(0, 1).movedim(0, cut.dim)
        return self._beside(tensor, whole.contiguous())

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        local = local_of(tensor)
        wide = local if local.is_floating_point() or local.is_complex() else local.long()  # which every backend has
        return with_cuts(summed(wide, self, "a sum").to(local.dtype), cuts_of(tensor))

    def _own(self, tensor: torch.Tensor) -> torch.Tensor:
        require_no_lost_write([tensor])
        own = self._beside(tensor, local_of(tensor))
        if isinstance(own, DividedTensor) and isinstance(tensor, DividedTensor):
            own._zcore_lent = tensor._zcore_lent
        return own

    def _beside(self, tensor: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
        """With the cuts that the other teams make in a tensor."""
        return with_cuts(local, {team: cut for team, cut in cuts_of(tensor).items() if team is not self})

    def _slice(self, whole: torch.Tensor, cut: Cut) -> torch.Tensor:
        if whole.shape[cut.dim] != length_of(cut):
            raise ZcoreError(f"A tensor of shape {list(whole.shape)} does not have the length of {cut}.")
        start, length, local = cut.bounds[self.index], lengths_of(cut)[self.index], local_of(whole)
        if cut.repeats == 1:
            return self._beside(whole, local.narrow(cut.dim, start, length))
        runs = local.unflatten(cut.dim, (cut.repeats, cut.bounds[-1])).narrow(cut.dim + 1, start, length)
        return self._beside(whole, runs.flatten(cut.dim, cut.dim + 1))

    def _recut(self, wanted: Sequence[tuple[torch.Tensor, Cut]]) -> list[torch.Tensor]:
        require_no_lost_write(tensor for tensor, _ in wanted)
        outgoing = [local_of(tensor).split(lengths_of(cut), cut.dim) for tensor, cut in wanted]
        shapes = []  # of what comes in, by the tensor and then by the rank
        for (tensor, _), blocks in zip(wanted, outgoing, strict=True):
            now, own = cuts_of(tensor)[self], blocks[self.index].shape
            shapes.append([(*own[: now.dim], length, *own[now.dim + 1 :]) for length in lengths_of(now)])
        by_receiver, by_sender = list(zip(*outgoing, strict=True)), list(zip(*shapes, strict=True))
        flat = exchanged(
            torch.cat([block.reshape(-1) for blocks in by_receiver for block in blocks]),
            self,
            [sum(block.numel() for block in blocks) for blocks in by_receiver],
            [sum(map(math.prod, each)) for each in by_sender],
            "an exchange of pieces",
        )
        in_order = [shape for each in by_sender for shape in each]
        incoming = [b.view(s) for b, s in zip(flat.split(list(map(math.prod, in_order))), in_order, strict=True)]
        return [
            self._beside(tensor, torch.cat(incoming[place :: len(wanted)], cuts_of(tensor)[self].dim))
            for place, (tensor, _) in enumerate(wanted)
        ]


def all_whole(tensor: torch.Tensor, reason: str | None = None) -> torch.Tensor:
    """A plain tensor, whichever teams divide it."""
    for team in cuts_of(tensor):
        tensor = team.whole(tensor, reason)
    return tensor


def first_team(tensor: torch.Tensor) -> Divider:
    """The one that rules take off first. For attention that puts the heads before the sequence."""
    cuts = cuts_of(tensor)
    return min(cuts, key=cuts.__getitem__)


def _uncut(tensor: torch.Tensor, dim: int, but: Divider | None = None) -> torch.Tensor:
    for team, cut in cuts_of(tensor).items():
        if cut.dim == dim and team is not but:
            return team.whole(tensor, "a second cut of one dimension")
    return tensor
