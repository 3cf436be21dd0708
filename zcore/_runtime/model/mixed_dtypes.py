"""Lets a low-precision model run although some of its layers have been kept in fp32."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from zcore._kernel.transform import Transform
from zcore._runtime.model.precision import CONVOLUTIONS, LOW_DTYPES, cast_inputs
from zcore._runtime.model.wrappers import WrappedMethod
from zcore._torch.errors import is_about_dtypes
from zcore._torch.modules import NormWithStatistics
from zcore._torch.tensors import tree_leaves

_RECURRENT = (nn.RNN, nn.GRU, nn.LSTM, nn.RNNCell, nn.GRUCell, nn.LSTMCell)
_NORMS = (nn.LayerNorm, nn.GroupNorm)
_NEED_ONE_DTYPE = (nn.Linear, nn.Bilinear, nn.PReLU, nn.MultiheadAttention, *_NORMS, *CONVOLUTIONS, *_RECURRENT)


def match_input_dtypes(model: nn.Module, transforms: Sequence[Transform] = ()) -> None:
    """If a model mixes fp32 with a low precision, have each of torch's own layers cast its inputs, as `prepare` does.

    A layer in fp32 returns the low precision if it was given that. Only calls that would raise are changed.
    """
    if not _kept_in_fp32(model):
        return
    for module in model.modules():
        is_stock = any(type(module).forward is kind.forward for kind in _NEED_ONE_DTYPE)
        dtypes = {parameter.dtype for parameter in module.parameters()}
        needs_one = is_stock or any(transform.cast_by_autocast(module) for transform in transforms)
        if needs_one and len(dtypes) == 1 and not isinstance(module.forward, _InOwnDtype):
            vars(module)["forward"] = _InOwnDtype(module.forward, functools.partial(_call_in, dtypes.pop()))


def explain_mixed_dtypes(error: RuntimeError, model: nn.Module) -> None:
    """Add a note to an error of torch's that the kept parameters may have caused."""
    if is_about_dtypes(error) and (kept := _kept_in_fp32(model)):
        error.add_note(
            f"zcore has kept {kept[0]} and {len(kept) - 1} more parameters in fp32, because the model mixes dtypes or "
            'keep_fp32 names them. Cast them before prepare, or use precision="bf16-mixed".'
        )


class _InOwnDtype(WrappedMethod):
    """The `forward` of a layer that casts its inputs."""


def _kept_in_fp32(model: nn.Module) -> list[str]:
    """In a model that has low-precision parameters too. Norms with statistics take either dtype, and do not count."""
    dtypes = {
        name: parameter.dtype
        for path, module in model.named_modules()
        if not isinstance(module, NormWithStatistics)
        for name, parameter in module.named_parameters(path, recurse=False)
    }
    is_mixed = any(dtype in LOW_DTYPES for dtype in dtypes.values())
    return [name for name, dtype in dtypes.items() if is_mixed and dtype is torch.float32]


def _call_in(dtype: torch.dtype, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    given = [
        leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
    ]
    if all(tensor.dtype is dtype for tensor in given) or torch.is_autocast_enabled(given[0].device.type):
        return forward(*args, **kwargs)
    args, kwargs = cast_inputs(dtype, args, kwargs)
    output = forward(*args, **kwargs)
    return cast_inputs(given[0].dtype, [output], {})[0][0] if dtype is torch.float32 else output
