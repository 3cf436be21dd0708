"""One parameter's optimizer state on its way to another rank, in the form that a checkpoint has it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from zcore._checkpoint import tree
from zcore._checkpoint.classes import Classes
from zcore._strategies.tiers import HOST
from zcore._tensors.paged import PagedTensor, over
from zcore._tensors.store import Parked


class _Arrived(NamedTuple):
    """A tensor, as a decoder wants it."""

    tensor: torch.Tensor
    about: Mapping[str, Any] = {}

    def whole(self) -> torch.Tensor:
        return self.tensor


def pack(state: dict[str, Any] | None, classes: Classes) -> tuple[str, list[torch.Tensor]]:
    """A serving thread calls it, so the device only copies."""
    tensors: list[torch.Tensor] = []

    def set_aside(tensor: torch.Tensor, where: str) -> int:
        tensors.append(_copied_to_host(tensor))
        return len(tensors) - 1

    return json.dumps(tree.Encoder(set_aside, classes).encode(state, "the optimizer's state")), tensors


def unpack(text: str, tensors: list[torch.Tensor], classes: Classes) -> dict[str, Any] | None:
    return tree.Decoder(lambda index: _Arrived(tensors[index]), classes, HOST).decode(json.loads(text), now=True)


def _copied_to_host(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, PagedTensor) and isinstance(source := tensor._zcore_source, Parked):
        return over(tensor, source.cell.look() if source.whole is None else source.whole.cpu()).clone()
    if tensor.is_cpu:
        return tensor
    # Its whole storage, since packing a tensor with gaps would take a kernel.
    storage = tensor.untyped_storage().cpu()
    return torch.empty(0, dtype=tensor.dtype, device=HOST).set_(
        storage, tensor.storage_offset(), tensor.shape, tensor.stride()
    )
