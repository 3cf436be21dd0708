"""Lets a model with experts run without its weights: its routers spread the tokens evenly."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from zcore_gemini import _torch_private as private
from zcore_gemini._plan.shapes import Shape

aten = torch.ops.aten
_MOST_EXPERTS = 4096  # a choice among more is no router's
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default}


class Routing:
    """A router's choices are real, and so is all that follows from them alone, because shapes follow from that."""

    def __init__(self) -> None:
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def concerns(self, tensors: Sequence[torch.Tensor]) -> bool:
        return bool(self._storages) and any(each.untyped_storage() in self._storages for each in tensors)

    def follow(self, results: Sequence[torch.Tensor]) -> None:
        self._storages |= {each.untyped_storage() for each in results if not isinstance(each, Shape)}

    def with_real_choices(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Any:
        if op not in (aten.topk.default, aten.argmax.default, aten.max.dim):
            return result
        place = 2 if op is aten.topk.default else 1
        dim = args[place] if len(args) > place else kwargs.get("dim", -1)
        if dim is None or not args[0].dim() or (experts := args[0].shape[dim]) > _MOST_EXPERTS:
            return result
        *values, like = private.tensors_in(result)
        choices = (torch.arange(like.numel()) % experts).view(like.shape)
        self.follow([choices])
        return (*values, choices) if values else choices


def with_masks_as_indices(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Fake tensors cannot count what a mask selects."""
    if op not in _INDEXING:
        return args
    indices: list[Any] = []
    for each in args[1]:
        is_a_real_mask = type(each) is torch.Tensor and each.dtype == torch.bool
        indices += each.nonzero().unbind(1) if is_a_real_mask else [each]
    return [args[0], indices, *args[2:]]
