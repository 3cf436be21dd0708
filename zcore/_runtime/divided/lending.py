"""Notices writes that would be lost.

A function that gets a whole copy of a divided tensor may return a view of that, where plain PyTorch gives a view of the
tensor itself. No write keeps the two equal. So the copy is noted as *lent*, and a write on either side is an error.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.tensor import DividedTensor, local_of
from zcore._torch.tensors import storage_id, tree_leaves, version_of, version_tracker


class _Lent(NamedTuple):
    """A whole copy of which the user has been given a view."""

    function: str
    memory: "weakref.ref[torch.UntypedStorage]"
    tracker: torch.Tensor
    version: int


def note_if_lent(function: str, tensor: DividedTensor, copy: torch.Tensor, result: Any) -> None:
    views = [local_of(each) for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
    if any(shares_memory(view, copy) for view in views):
        tensor._zcore_lent.append(
            _Lent(function, weakref.ref(copy.untyped_storage()), version_tracker(copy), version_of(copy))
        )


def require_no_lost_write(tensors: Iterable[torch.Tensor], written: object = None) -> None:
    """`written` is about to be changed in place."""
    for tensor in [each for each in tensors if isinstance(each, DividedTensor)]:
        for lent in list(tensor._zcore_lent):
            is_alive = lent.memory() is not None
            if version_of(lent.tracker) != lent.version or (is_alive and tensor is written):
                raise ZcoreError(
                    f"{lent.function} gave a copy of a tensor that is divided over ranks, where plain PyTorch gives a "
                    "view, and one of the two is changed in place. clone() the view, and assign it back: x[:, 0] = y."
                )
            if not is_alive:
                tensor._zcore_lent[:] = [each for each in tensor._zcore_lent if each is not lent]


def shares_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    are_plain = all(type(each) is torch.Tensor and each.layout is torch.strided for each in (first, second))
    return are_plain and storage_id(first) == storage_id(second)
