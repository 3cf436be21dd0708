"""Which rank keeps each parameter's state, for an optimizer that works tensor by tensor, and how others get it."""

import collections
import functools
from collections.abc import Iterable
from typing import Any

import torch

from zcore._kernel.checkpoints import StateCodec
from zcore._kernel.tiers import HOST
from zcore._runtime.exchange.served import ServedPath
from zcore._runtime.storage.meshes import LocalMesh
from zcore._runtime.storage.sources import Parked
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import PagedTensor, over


class Owners:
    """An owner is a place in the row of a weight's mesh."""

    def __init__(self, name: str, served: ServedPath, codec: StateCodec) -> None:
        self._name, self._served, self._codec = name, served, codec
        self.of: dict[Weight, int] = {}
        self._loads: collections.Counter[tuple[LocalMesh, int]] = collections.Counter()

    def assign(self, weights: Iterable[Weight]) -> None:
        """Give new weights to the least loaded ranks, the largest first.

        One that had an owner under another optimizer keeps it, since the user may carry its state over.
        """
        new = (each for each in weights if each not in self.of)
        for weight in sorted(new, key=lambda each: (each.owner is None, -each.data.numel)):
            mesh = weight.unit.mesh
            if weight.owner is None:
                # Each unit starts at another rank, or optimizers of one layer each would all choose the first.
                places = [(weight.unit.index + offset) % len(mesh.row) for offset in range(len(mesh.row))]
                weight.owner = min(places, key=lambda place: self._loads[mesh, place])
            self.of[weight] = weight.owner
            self._loads[mesh, weight.owner] += weight.data.numel

    def is_mine(self, weight: Weight) -> bool:
        return self.of[weight] == weight.unit.mesh.index

    def first_rank(self, weight: Weight) -> int:
        """Its owner in the first row of its mesh."""
        return weight.unit.mesh.rows[0][self.of[weight]]

    def offer(self, weight: Weight, state: dict[str, Any] | None) -> None:
        """Let other ranks fetch state that this one owns."""
        self._served.offered[self._key(weight)] = functools.partial(_pack, state, self._codec)

    def fetch(self, weight: Weight) -> dict[str, Any] | None:
        """None if there is none, or if it is this rank's."""
        if weight not in self.of or self.is_mine(weight):
            return None
        packed = self._served.fetch_offered(weight.unit.mesh.row[self.of[weight]], self._key(weight))
        return None if packed is None else self._codec.decode(*packed)

    def forget(self, weight: Weight) -> None:
        if weight in self.of:
            self._loads[weight.unit.mesh, self.of.pop(weight)] -= weight.data.numel
            self._served.offered.pop(self._key(weight), None)

    def _key(self, weight: Weight) -> str:
        return f"{self._name}: {weight.index}"


def _pack(state: dict[str, Any] | None, codec: StateCodec) -> tuple[str, list[torch.Tensor]]:
    """A serving thread calls it, so the device only copies."""
    text, tensors = codec.encode(state, "the optimizer's state")
    return text, list(map(_copied_to_host, tensors))


def _copied_to_host(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, PagedTensor) and isinstance(source := tensor._zcore_source, Parked):
        return over(tensor, source.slot.look() if source.whole is None else source.whole.cpu()).clone()
    if tensor.is_cpu:
        return tensor
    # Its whole storage, since packing a tensor with gaps would take a kernel.
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype, device=HOST).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
