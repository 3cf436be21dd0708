"""Gathers and reductions between ranks that share memory. Only a few bytes go over the sockets, to keep their order."""

import functools
import mmap
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.distributed as dist

from zcore import ShardedTensor, Wait, ZcoreError
from zcore_shard_bucket._arena import Arena, map_all
from zcore_shard_bucket._mailbox import Mailbox
from zcore_shard_bucket._transport import add_up, in_turn

_LINE = 64  # bytes
_LENT, _FREE = 1, 0


class Host:
    """Weights lie whole in the first rank's arena, from its end downwards. Each rank's blocks grow up from its start.

    A rank writes another's part of a gradient into a block. The other adds its own part there and keeps the block as
    its shard. When it has done with that, it clears the byte in front of the block.
    """

    def __init__(self, arenas: Sequence[Arena], rank: int) -> None:
        self._arenas, self._rank = arenas, rank
        self._peers = [peer for peer in range(len(arenas)) if peer != rank]
        self._mailbox = Mailbox(self._peers, arenas[0].inode)
        self.written = True  # whether a rank may still be writing its shards, so that the next gather must wait
        self._weights_start, self._blocks_end = len(arenas[0].pages), 0
        self._wholes: dict[int, int] = {}  # the offset of a weight, by the address of this rank's shard
        self._ends: dict[int, int] = {}  # and where it ends
        self._blocks: defaultdict[int, list[int]] = defaultdict(list)  # offsets, by size

    @staticmethod
    def join(group: dist.ProcessGroup) -> "Host | None":
        arenas = map_all(group)
        return None if arenas is None else Host(arenas, group.rank())

    def allocate(self, sizes: Sequence[int], dtype: torch.dtype) -> list[torch.Tensor]:
        arena, shards, self.written = self._arenas[0], [], True
        for size in sizes:
            end = self._weights_start
            self._weights_start -= _rounded(size * dtype.itemsize * len(self._arenas), _LINE)
            self._require_room()
            offset = self._weights_start + self._rank * size * dtype.itemsize
            shards.append(arena.tensor(offset, size, dtype) if size else torch.empty(0, dtype=dtype, device="cpu"))
            if size:
                self._wholes[shards[-1].data_ptr()], self._ends[shards[-1].data_ptr()] = self._weights_start, end
        return shards

    def free(self, shards: Sequence[torch.Tensor]) -> None:
        """Give the pages of these weights back to the system, and their addresses too where no weight lies below."""
        pages, before = self._arenas[0].pages, len(self._wholes)
        for shard in shards:
            self._wholes.pop(shard.data_ptr(), None)
            self._ends.pop(shard.data_ptr(), None)
        if len(self._wholes) == before:
            return
        # Every rank removes the same pages, before any of them can come to allocate them again.
        start = _rounded(self._weights_start, mmap.PAGESIZE)
        for first, end in [*sorted((self._wholes[key], end) for key, end in self._ends.items()), (len(pages), 0)]:
            if (length := (first - start) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
                pages.madvise(mmap.MADV_REMOVE, start, length)
            start = max(start, _rounded(end, mmap.PAGESIZE))
        self._weights_start = min(self._wholes.values(), default=len(pages))
        self._free_idle_blocks()

    def holds(self, tensor: ShardedTensor) -> bool:
        return not (shard := tensor.payload).numel() or shard.data_ptr() in self._wholes

    def start_gather(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup) -> Wait:
        """There is nothing to copy, but every rank must have finished writing its shards."""
        arrived = self._mailbox.swap(dict.fromkeys(self._peers, 0), group)[1] if self.written else in_turn([])
        self.written, world = False, group.size()

        def wait() -> None:
            arrived()
            for tensor in tensors:
                shard = whole = tensor.payload
                if size := shard.numel():
                    whole = self._arenas[0].tensor(self._wholes[shard.data_ptr()], size * world, shard.dtype)
                tensor.set_whole(whole)

        return wait

    def start_reduce(self, tensors: Sequence[ShardedTensor], group: dist.ProcessGroup) -> Wait:
        buckets: dict[torch.dtype, list[ShardedTensor]] = {}
        for tensor in tensors:
            if tensor.payload.numel():
                buckets.setdefault(tensor.payload.dtype, []).append(tensor)
            else:
                tensor.set_shard(tensor.payload.reshape(0))
        return in_turn([self._reduce(bucket, dtype, group) for dtype, bucket in buckets.items()])

    def _reduce(self, bucket: Sequence[ShardedTensor], dtype: torch.dtype, group: dist.ProcessGroup) -> Wait:
        sizes = [tensor.shard_size(group.size()) for tensor in bucket]
        flats, numel = [tensor.payload.reshape(-1) for tensor in bucket], sum(sizes)

        def parts_of(rank: int) -> list[torch.Tensor]:
            return [flat[rank * size : (rank + 1) * size] for flat, size in zip(flats, sizes, strict=True)]

        offsets = {peer: self._lend(numel * dtype.itemsize) for peer in self._peers}
        for peer, offset in offsets.items():
            pieces = []
            for part, size in zip(parts_of(peer), sizes, strict=True):
                pieces += [part] if part.numel() == size else [part, part.new_zeros(size - len(part))]
            torch.cat(pieces, out=self._arenas[self._rank].tensor(offset, numel, dtype))
        received, arrived = self._mailbox.swap(offsets, group)

        def wait() -> None:
            arrived()
            terms = {self._rank: parts_of(self._rank)}
            for peer, offset in received.items():
                arena = self._arenas[peer]
                release = functools.partial(arena.pages.__setitem__, int(offset) - 1, _FREE)
                terms[peer] = list(arena.tensor(int(offset), numel, dtype, release).split_with_sizes(sizes))
            totals = terms.pop(self._peers[0])  # as over the sockets, so that both give the same bits
            add_up(totals, [terms[rank] for rank in sorted(terms)])
            for tensor, total in zip(bucket, totals, strict=True):
                tensor.set_shard(total)

        return wait

    def _lend(self, needed: int) -> int:
        """Sizes come in sixteen steps to a doubling, so that there are few kinds. Untouched pages cost nothing."""
        pages = self._arenas[self._rank].pages
        size = _rounded(needed + _LINE, max(1 << max(needed.bit_length() - 5, 0), mmap.PAGESIZE))
        start = next((start for start in self._blocks[size] if pages[start + _LINE - 1] == _FREE), None)
        if start is None:
            start, self._blocks_end = self._blocks_end, self._blocks_end + size
            self._require_room()
            self._blocks[size].append(start)
        pages[start + _LINE - 1] = _LENT
        return start + _LINE

    def _free_idle_blocks(self) -> None:
        """The next model may need other sizes. A page that is removed reads as zeros, so the block stays free."""
        pages = self._arenas[self._rank].pages
        for size, starts in self._blocks.items():
            for start in starts:
                if pages[start + _LINE - 1] == _FREE:
                    pages.madvise(mmap.MADV_REMOVE, start, size)

    def _require_room(self) -> None:
        if self._blocks_end > self._weights_start:
            raise ZcoreError('The ranks need more shared memory than the machine has. Use placement="auto" and a disk.')


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step
