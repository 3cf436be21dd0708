"""The class of divided tensors. See the note on them."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch

from zcore._kernel.axes import Cut
from zcore._kernel.errors import ZcoreError
from zcore._runtime.divided.cuts import length_of
from zcore._torch.dynamo import uncompiled
from zcore._torch.tensors import make_wrapper, tree_leaves, tree_map_only

Cuts = Mapping[Any, Cut]
"""By team. No two cut one dimension."""


class DividedTensor(torch.Tensor):
    """It has no memory and no graph of its own: its piece has both."""

    _zcore_local: torch.Tensor
    _zcore_cuts: Cuts
    _zcore_shape: torch.Size
    _zcore_outline: torch.Tensor | None = None  # see views.py
    _zcore_lent: list[Any]  # which it shares with its views. See lending.py.
    _run_operator: Callable[..., Any]  # see install.py

    def __new__(cls, local: torch.Tensor, cuts: Cuts) -> Self:
        shape = list(local.shape)
        for cut in cuts.values():
            shape[cut.dim] = length_of(cut)
        tensor = make_wrapper(cls, shape, None, dtype=local.dtype, device=local.device)
        tensor._zcore_local, tensor._zcore_cuts, tensor._zcore_shape = local, cuts, torch.Size(shape)
        tensor._zcore_lent = []
        return tensor

    def __init__(self, local: torch.Tensor, cuts: Cuts) -> None:
        pass

    @classmethod
    @uncompiled
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return DividedTensor._run_operator(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:  # as autograd copies what it saves
            return DividedTensor(args[0]._zcore_local, args[0]._zcore_cuts)
        raise ZcoreError(
            f"{op} got a tensor that is divided over ranks from native or compiled code, which cannot take one. "
            "Run that part of the model as plain PyTorch, or register the native function as a torch operator."
        )

    # The most frequent questions skip the rules.

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return self._zcore_shape

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self._zcore_shape)

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._zcore_local.dtype

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It sends nothing, so one rank alone may print."""
        return f"<tensor of shape {list(self.shape)} that is divided over ranks, of which this has {self._zcore_local}>"

    def __format__(self, specification: str) -> str:
        return repr(self)


def with_cuts(local: torch.Tensor, cuts: Cuts) -> torch.Tensor:
    return DividedTensor(local, cuts) if cuts else local


def cuts_of(value: object) -> Cuts:
    return value._zcore_cuts if isinstance(value, DividedTensor) else {}


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that this rank holds."""
    return tensor._zcore_local if isinstance(tensor, DividedTensor) else tensor


def locals_of(value: Any) -> Any:
    """Likewise for each tensor in a container."""
    has_any = any(isinstance(leaf, DividedTensor) for leaf in tree_leaves(value))
    return tree_map_only(DividedTensor, local_of, value) if has_any else value
