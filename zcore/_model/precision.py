"""Which parameters a precision casts, and what happens around a module's `forward` because of that."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from zcore import _torch_private as private
from zcore._settings import AUTOCAST, Settings

_LOW = (torch.bfloat16, torch.float16)
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NEED_ONE_DTYPE = (nn.Linear, nn.LayerNorm, nn.GroupNorm, *_CONVOLUTIONS)


class Dtypes(NamedTuple):
    """Those of one weight."""

    working: torch.dtype
    """It is gathered in this one."""
    exact: torch.dtype
    """Of its master, its gradient and its optimizer state."""
    shows_master: bool = False
    """Whether the parameter has the exact dtype, and only its casts are served from the working values."""


def choose_dtypes(model: nn.Module, parameters: Mapping[str, nn.Parameter], settings: Settings) -> dict[str, Dtypes]:
    chosen = {name: Dtypes(parameter.dtype, parameter.dtype) for name, parameter in parameters.items()}
    floating = {name: parameter for name, parameter in parameters.items() if parameter.is_floating_point()}
    if settings.precision == AUTOCAST:
        cast = _cast_by_autocast(model) - named_by(model, settings.keep_fp32)
        for name, parameter in floating.items():
            if parameter.dtype in (torch.float32, *_LOW):
                working = torch.bfloat16 if parameter in cast else torch.float32
                chosen[name] = Dtypes(working, torch.float32, shows_master=parameter in cast)
    elif (low := settings.low_dtype) is not None:
        kept = _kept(model, floating.values(), low) | named_by(model, settings.keep_fp32)
        chosen |= {name: Dtypes(low, torch.float32) for name, parameter in floating.items() if parameter not in kept}
    return chosen


def named_by(model: nn.Module, patterns: Iterable[str]) -> set[nn.Parameter]:
    """A pattern matches whole parts of a name: "gate" matches "mlp.gate.weight", but not "gate_proj.weight"."""
    return {
        parameter
        for pattern in patterns
        for name, parameter in model.named_parameters(remove_duplicate=False)
        if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
    }


def _kept(model: nn.Module, parameters: Iterable[nn.Parameter], low: torch.dtype) -> set[nn.Parameter]:
    """What the model itself keeps from being cast."""
    parameters = list(parameters)
    mixes_dtypes = any(parameter.dtype in _LOW for parameter in parameters)
    meant = set(parameters) if mixes_dtypes else set()
    for module in model.modules():
        # diffusers has one list for both dtypes. transformers has a strict one for both, and the other is for fp16.
        always: Any = getattr(module, "_keep_in_fp32_modules_strict", False)
        usual = getattr(module, "_keep_in_fp32_modules", None) if low is torch.float16 or always is False else None
        meant |= named_by(module, [*(always or ()), *(usual or ())])
    # Buffers are not cast, and torch's kernels want a norm's weights in the dtype of its statistics.
    norms = [module for module in model.modules() if isinstance(module, private.NormWithStatistics)]
    return {each for each in meant if each.dtype is torch.float32} | {p for norm in norms for p in norm.parameters()}


def _cast_by_autocast(model: nn.Module) -> set[nn.Parameter]:
    """The matrices that only products use. A wrong guess costs time and never the result."""
    products: set[nn.Parameter] = set()
    others: set[nn.Parameter] = set()
    for module in model.modules():
        is_product = isinstance(module, (nn.Linear, nn.MultiheadAttention, *_CONVOLUTIONS))
        is_product |= type(module).__name__ == "Conv1D"  # GPT-2's linear layer
        for name, parameter in module.named_parameters(recurse=False):
            (products if is_product and name.endswith("weight") else others).add(parameter)
    return products - others


def cast_inputs(dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
    if dtype is None:
        return args, kwargs

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def changes(value: Any) -> bool:
        leaves = private.tree_leaves(value)
        return any(isinstance(t, torch.Tensor) and t.is_floating_point() and t.dtype != dtype for t in leaves)

    def convert(value: Any) -> Any:  # a container with nothing to cast, such as a cache, keeps its identity
        return private.tree_map_only(torch.Tensor, cast, value) if changes(value) else value

    return tuple(map(convert, args)), {key: convert(value) for key, value in kwargs.items()}


def is_kept_stock_layer(module: nn.Module) -> bool:
    """Whether it is one of torch's layers in fp32, which would raise if it were given low-precision inputs."""
    is_stock = any(type(module).forward is kind.forward for kind in _NEED_ONE_DTYPE)
    return is_stock and {parameter.dtype for parameter in module.parameters(recurse=False)} == {torch.float32}


def in_fp32(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run such a layer on a widened input, and give its result in the dtype that the input had."""
    if not args or getattr(args[0], "dtype", None) not in _LOW or torch.is_autocast_enabled(args[0].device.type):
        return forward(*args, **kwargs)
    return forward(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)


class WrappedForward:
    """Takes the place of a module's `forward`. A copy or a pickle of the module has the original."""

    def __init__(self, forward: Callable[..., Any], around: Callable[[Callable[..., Any], Any, Any], Any]) -> None:
        self.__wrapped__, self._around = forward, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _identity, (self.__wrapped__,)


def _identity(value: Any) -> Any:
    return value
