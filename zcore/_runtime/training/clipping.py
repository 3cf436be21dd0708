"""Takes the norms of gradients and scales them, with nothing gathered: for the engine's clipping, and for torch's."""

import math
import zlib
from collections.abc import Sequence

import attrs
import torch

from zcore._runtime.control.gate import Gate, Phase, mutation
from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.norms import Norms
from zcore._runtime.exchange.sync import SAME_WRITES, Sync
from zcore._runtime.storage.stores import GradientStore
from zcore._runtime.storage.units import Weight
from zcore._runtime.training.gradients import SAME_GRADIENTS, Gradients, gradient_facts, require_unspoiled
from zcore._runtime.training.pager import ReadChecks


@attrs.define(eq=False)
class Clipper:
    """Scaling changes only each shard's pending factor."""

    _gate: Gate
    _sync: Sync
    _gradients: Gradients
    _checks: ReadChecks
    _editor: ShardEditor
    _norms: Norms
    _device: torch.device

    @mutation("clip_grad_norm_")
    def clip(self, weights: Sequence[Weight], max_norm: float, norm_type: float) -> torch.Tensor:
        self._gradients.settle()
        require_unspoiled(weights)
        facts = {"max_norm": max_norm, "norm_type": norm_type}
        with self._sync.change("clip_grad_norm_", lambda: facts | gradient_facts(weights), SAME_GRADIENTS):
            stores = [weight.grad for weight in weights if weight.grad is not None]
            if not stores:
                return torch.zeros((), dtype=torch.float32, device=self._device)
            norm = torch.linalg.vector_norm(self._norms.of(stores, norm_type), norm_type)
            self._editor.scale(stores, (max_norm / (norm + 1e-6)).clamp(max=1.0))
        return norm

    def norms(self, stores: Sequence[GradientStore], order: float) -> torch.Tensor | None:
        """For an operator of the user's. None if they must be taken of whole gradients instead."""
        if self._gate.phase is not Phase.FREE:
            return None
        return self._gate.run("a read of a gradient", Phase.BUSY, Phase.BUSY, self._offer, stores, order)

    @mutation("a write to a sharded tensor")
    def scale(self, stores: Sequence[GradientStore], factor: float, checks: bool) -> torch.Tensor | None:
        """If it `checks`, it returns whether they were all finite."""
        for store in stores:
            self._checks.before_read(store)
            self._editor.before_change(store)
        keys = zlib.crc32(str([store.key for store in stores]).encode())
        facts = {"the operation": f"mul_ of {len(stores)} gradients, set {keys:x}, by {factor}"}
        with self._sync.change(f"a write to {stores[0].name}", facts, SAME_WRITES):
            finite = self._norms.of(stores, math.inf).isfinite().all() if checks else None
            self._editor.scale(stores, factor)
        return finite

    def _offer(self, stores: Sequence[GradientStore], order: float) -> torch.Tensor | None:
        for store in stores:
            self._checks.before_read(store)
        return self._norms.offer(stores, order)
