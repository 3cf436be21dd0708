"""Shards as a checkpoint format sees them."""

import torch

from zcore._kernel.checkpoints import LocalShard, StoredTensor
from zcore._kernel.encoding import Encoding
from zcore._runtime.storage.slots import MemorySlot
from zcore._runtime.storage.stores import Store


def local_shard(store: Store) -> LocalShard:
    """For a weight with a master, that of the master."""
    exact, span = store.exact, store.span
    count = span.stop - span.start
    form = None if exact.shard.is_scaled() else exact.shard.resolve().compact_form
    extent = form.size(count) if isinstance(form, Encoding) else count
    return LocalShard(
        identity=store,
        dtype=exact.dtype,
        shape=exact.layout.shape,
        strides=exact.layout.strides,
        mesh=exact.mesh.mesh,
        span=span,
        is_master=exact is not store,
        read=lambda: exact.shard.values()[:count],
        compact_form=form,
        read_compact=None if form is None else lambda: exact.shard.resolve().read_compact()[:extent],
    )


def read_shard(stored: StoredTensor, like: Store, in_place: bool = False) -> torch.Tensor:
    """This rank's shard of a stored tensor that is cut as a store is. `in_place` lets it use that store's memory."""
    span, slot = like.span, like.shard.slot
    if in_place and isinstance(slot, MemorySlot) and slot.tensor.is_cpu and like.dtype == stored.dtype:
        shard = like.shard.read()
    else:
        shard = torch.empty(like.shard_numel, dtype=stored.dtype, device="cpu")
    stored.read_shard(local_shard(like), shard[: span.stop - span.start])
    shard[span.stop - span.start :].zero_()
    return shard
