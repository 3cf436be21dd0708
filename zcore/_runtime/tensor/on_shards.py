"""The operators of torch's own clipping and GradScaler, which need no whole gradient.

Each function here returns NotImplemented if it cannot take a call. The operator then runs as any other does.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore._runtime.storage.stores import GradientStore
from zcore._runtime.tensor.paged import whole_store
from zcore._torch import operators
from zcore._torch.operators import Operator


def _norm_of_each(tensors: Sequence[Any], ord: float = 2, dtype: torch.dtype | None = None) -> Any:
    if (stores := _gradients_behind(tensors)) is None or dtype is not None or not ord > 0:
        return NotImplemented
    norms = tensors[0]._zcore_backing.norms_of_gradients(stores, float(ord))
    return NotImplemented if norms is None else list(norms.to(stores[0].dtype).unbind())


def _vector_norm(tensor: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Any:
    norms = NotImplemented if dim is not None or keepdim else _norm_of_each([tensor], ord, dtype)
    return norms if norms is NotImplemented else norms[0]


def _multiply_each(tensors: Sequence[Any], factor: Any) -> Any:
    if (stores := _gradients_behind(tensors)) is None or not _is_a_real_number(factor):
        return NotImplemented
    tensors[0]._zcore_backing.scale_gradients(stores, float(factor), checks=False)
    return None


def _unscale(tensors: Sequence[Any], found_inf: torch.Tensor, inv_scale: torch.Tensor) -> Any:
    if (stores := _gradients_behind(tensors)) is None:
        return NotImplemented
    finite = tensors[0]._zcore_backing.scale_gradients(stores, float(inv_scale), checks=True)
    found_inf.masked_fill_(~finite, 1.0)
    return None


def _gradients_behind(tensors: Sequence[Any]) -> list[GradientStore] | None:
    """None unless each is all of a gradient, and all are of one engine and one real dtype."""
    stores = [store for store in map(whole_store, tensors) if isinstance(store, GradientStore) and store.numel]
    if not stores or len(stores) < len(tensors) or not stores[0].dtype.is_floating_point:
        return None
    return stores if len({(tensor._zcore_backing, tensor.dtype) for tensor in tensors}) == 1 else None


def _is_a_real_number(value: object) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and not (value.dim() or value.is_complex()))


ON_SHARDS: dict[Operator, Callable[..., Any]] = {
    operators.NORM_OF_EACH: _norm_of_each,
    torch.ops.aten.linalg_vector_norm.default: _vector_norm,
    **dict.fromkeys(operators.MULTIPLY_EACH, _multiply_each),
    operators.UNSCALE_EACH: _unscale,
}
