"""A recording's tensors claim to be on the CPU, so this chooses the kernels that hold what the device's would."""

import contextlib
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from zcore_gemini import _torch_private as private
from zcore_gemini._plan.job import Kernels

# Those of the functions that a GPU's autocast runs in fp32, and the CPU's does not, which models apply to activations
_IN_FP32 = {"pow", "__pow__", "exp", "expm1", "log", "log1p", "reciprocal", "rsqrt", "softplus", "logsumexp", "cumsum"}
_IN_FP32 |= {"layer_norm", "rms_norm", "group_norm", "softmax", "log_softmax"}


@contextlib.contextmanager
def computing_as(kernels: Kernels) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not kernels.fused_attention:
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if kernels.boolean_dropout:
            stack.enter_context(_BooleanDropout(kernels))
        if kernels.autocasts_to_fp32:
            stack.enter_context(_AutocastToFp32())
        yield


class _AutocastToFp32(torch.overrides.TorchFunctionMode):
    """One such result, as in GPT-2's activation function, makes all that follows from it twice as large."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_cast = getattr(function, "__name__", "") in _IN_FP32 and torch.is_autocast_enabled("cpu")
        if is_cast and kwargs.get("dtype") is None:
            args = [each.float() if getattr(each, "dtype", None) is torch.bfloat16 else each for each in args]
        return function(*args, **kwargs)


class _BooleanDropout(torch.overrides.TorchFunctionMode):
    """Dropout keeps a byte for each element, where the CPU's keeps a value. In fused attention it keeps nothing."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if function is F.multi_head_attention_forward:  # no mode sees the functions that it calls
            names = function.__globals__ | {"scaled_dot_product_attention": self._attention}
            return FunctionType(function.__code__, names, argdefs=function.__defaults__)(*args, **kwargs)
        if function is F.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)

    def _attention(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> torch.Tensor:
        if self._kernels.attention_fuses_dropout or not dropout_p:
            return F.scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)
        if torch.is_autocast_enabled("cpu"):
            query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
        attn_mask = None if attn_mask is None else attn_mask.to(query.dtype)
        kept = (query[..., :1] > 0).expand(*query.shape[:-1], key.shape[-2])  # any that could be recomputed will do
        with private.no_autocast(), warnings.catch_warnings(action="ignore"):  # torch warns that a mask is for tests
            return private.unfused_attention(query, key, value, attn_mask, dropout_p, is_causal, kept, **options)[0]
