"""The norms of sharded tensors. Each rank takes those of its shards, and one all-reduce joins them."""

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.distributed as dist

from zcore._runtime.control.meetings import Kind
from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.sweeps import Sweeps
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.pinned import sent
from zcore._runtime.storage.slots import MemorySlot, ShardSlot, factor_key
from zcore._runtime.storage.stores import Store
from zcore._torch.tensors import norms_of

_MODEST = 2.0**32  # a 2-norm overflows at 2 ** 64, so this leaves room for true norms of 4e9


@attrs.define(eq=False)
class Norms:
    """The number of its operators does not grow with the tensors, unless they are on a disk or may overflow."""

    _peers: Peers
    _catalog: Catalog
    _meshes: Meshes
    _sweeps: Sweeps

    def of(self, stores: Sequence[Store], order: float) -> torch.Tensor:
        """One for each, in fp32 at least. Collective."""
        return self._joined([store.shard for store in stores], [len(store.mesh.rows) for store in stores], order)

    def offer(self, stores: Sequence[Store], order: float) -> torch.Tensor | None:
        """Likewise for code that one rank alone may run. As with a sweep, it is None if the others do not come."""
        value: list[Any] = [[store.key for store in stores], [len(store.mesh.rows) for store in stores], str(order)]
        subject = f"the norms of {len(stores)} gradients, set {zlib.crc32(str(value).encode()):x}"
        return self.help_with(*value) if self._sweeps.meet(Kind.NORMS, subject, value) else None

    def help_with(self, keys: Sequence[str], copies: Sequence[int], order: str) -> torch.Tensor:
        with self._peers.health.joint_work("the norms of gradients", transient=True):
            return self._joined([self._catalog.shards[key] for key in keys], copies, float(order))

    def _joined(self, shards: Sequence[ShardSlot], copies: Sequence[int], order: float) -> torch.Tensor:
        """`copies` has the number of ranks that hold each shard."""
        terms, everyone = self._terms(shards, copies, order), self._meshes.everyone
        if order != math.inf:
            dist.all_reduce(terms, group=everyone)
            return terms ** (1 / order)
        both = torch.stack([terms, terms.isnan().to(terms.dtype)])  # MAX may drop a NaN
        dist.all_reduce(both, dist.ReduceOp.MAX, group=everyone)
        return torch.where(both[1] > 0, math.nan, both[0])

    def _terms(self, shards: Sequence[ShardSlot], copies: Sequence[int], order: float) -> torch.Tensor:
        """This rank's term of each sum, or its candidate for each maximum."""
        device = self._peers.device
        alike: defaultdict[object, list[int]] = defaultdict(list)
        for index, shard in enumerate(shards):
            if isinstance(slot := shard.slot, MemorySlot) and _may_scale_afterwards(shard.factor, order):
                alike[slot.tensor.dtype, slot.tensor.device, factor_key(shard.factor), copies[index]].append(index)
            else:  # one at a time, since copies of all may not fit
                alike[index].append(index)
        terms = [torch.zeros((), dtype=torch.float32, device=device)] * len(shards)
        for indices in alike.values():
            factor, read = shards[indices[0]].factor, ShardSlot.read
            if not _may_scale_afterwards(factor, order):
                factor, read = 1.0, ShardSlot.values
            filled = {index: values for index in indices if (values := read(shards[index])).numel()}
            if filled:
                norms = sent(torch.stack(norms_of(list(filled.values()), order)), device)
                norms = (norms * factor).abs()
                norms = norms if order == math.inf else norms**order / copies[indices[0]]
                for index, norm in zip(filled, norms.unbind(), strict=True):
                    terms[index] = norm
        return torch.stack(terms)


def _may_scale_afterwards(factor: float | torch.Tensor, order: float) -> bool:
    """Whether a pending factor may go on the norm. Without it, the powers of the elements may overflow or vanish."""
    if order == math.inf:
        return True
    if isinstance(factor, torch.Tensor):  # the host would have to wait for its value
        return False
    return factor == 1 or (order <= 2 and 1 / _MODEST <= abs(factor) <= _MODEST)
