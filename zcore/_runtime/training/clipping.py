"""Clips gradients by their global norm, with nothing gathered."""

import math
from collections.abc import Sequence

import attrs
import torch
import torch.distributed as dist

from zcore._runtime.control.gate import Gate, mutation
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Weight
from zcore._runtime.training.gradients import SAME_GRADIENTS, Gradients, gradient_facts, require_unspoiled


@attrs.define(eq=False)
class Clipper:
    """Each rank takes the norm of its shards, and one all-reduce joins them."""

    _gate: Gate
    _sync: Sync
    _gradients: Gradients
    _editor: ShardEditor
    _meshes: Meshes
    _device: torch.device

    @mutation("clip_grad_norm_")
    def clip(self, weights: Sequence[Weight], max_norm: float, norm_type: float) -> torch.Tensor:
        self._gradients.settle()
        require_unspoiled(weights)
        facts = {"max_norm": max_norm, "norm_type": norm_type}
        with self._sync.change("clip_grad_norm_", lambda: facts | gradient_facts(weights), SAME_GRADIENTS):
            stores = [weight.grad for weight in weights if weight.grad is not None]
            norm = self._norm(stores, norm_type)
            self._editor.scale(stores, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def _norm(self, stores: Sequence[Store], order: float) -> torch.Tensor:
        terms = [torch.zeros((), dtype=torch.float32, device=self._device)]
        for store in stores:
            shard = store.shard.read()
            if len(shard):
                dtype = torch.promote_types(shard.dtype, torch.float32)
                norm = torch.linalg.vector_norm(shard, order, dtype=dtype).to(self._device) * store.shard.factor
                terms.append(norm if order == math.inf else norm**order / len(store.mesh.rows))
        everyone = self._meshes.everyone
        if order != math.inf:
            total = torch.stack(terms).sum()
            dist.all_reduce(total, group=everyone)
            return total ** (1 / order)
        largest = torch.stack(terms).max()
        both = torch.stack([largest, largest.isnan().to(largest.dtype)])  # MAX may drop a NaN
        dist.all_reduce(both, dist.ReduceOp.MAX, group=everyone)
        return torch.where(both[1] > 0, math.nan, both[0])
