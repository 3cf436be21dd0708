"""Gives cuDNN's RNNs their weights in one buffer, as it needs them.

Plain PyTorch makes the weights views of such a buffer, once. Sharded weights cannot be, so torch would warn, pack them
anew at each call, and keep every such copy until backward: one for each token of a decoder's loop. Here one copy serves
all calls for as long as the weights are resident and unchanged. Autograd saves it paged, so it leaves when they do.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch

from zcore._runtime.storage.sources import Copy
from zcore._runtime.tensor.paged import PagedTensor, paged, whole_store
from zcore._torch.layout import Layout
from zcore._torch.modes import unobserved
from zcore._torch.operators import flatten_rnn_weights


def buffer_for_call(args: Sequence[Any]) -> PagedTensor | None:
    """For the arguments of `_cudnn_rnn`, unless they have a buffer already."""
    inputs, weights, per_layer, buffer, _, _, mode, hidden, projected, layers, batch_first, _, _, both_ways = args[:14]
    if buffer is not None:
        return None
    return packed(weights, (per_layer, inputs.size(-1), mode, hidden, projected, layers, batch_first, both_ways))


def packed(weights: Sequence[torch.Tensor], shape: Sequence[Any]) -> PagedTensor | None:
    """`shape` is the rest of the arguments of `_cudnn_rnn_flatten_weight`. None if a weight is computed or a view."""
    stores = [store for store in map(whole_store, weights) if store is not None]
    if len(stores) < len(weights):
        return None
    origins, backing = list(dict.fromkeys(stores)), cast(PagedTensor, weights[0])._zcore_backing
    copy = origins[-1].packed
    if copy is None or copy.origins != origins:

        def make() -> torch.Tensor:
            views = [store.layout.view(backing.read(store)) for store in stores]
            with unobserved():  # it points these views at the buffer, which leaves the weights as they are
                return flatten_rnn_weights(views, *shape).view(-1)

        flat = make()
        copy = Copy(origins, make, Layout.of(flat), flat.dtype)
        copy.show(flat)
        origins[-1].packed = copy
    return paged(copy, backing)
