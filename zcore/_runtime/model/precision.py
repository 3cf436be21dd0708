"""Which parameters a precision casts, and what happens around a module's `forward` because of that."""

import fnmatch
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from zcore._kernel.settings import Settings
from zcore._kernel.transform import Transform
from zcore._torch.modules import NormWithStatistics
from zcore._torch.tensors import tree_leaves, tree_map_only

LOW_DTYPES = (torch.bfloat16, torch.float16)
CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


class Dtypes(NamedTuple):
    """Those of one weight."""

    working: torch.dtype
    """It is gathered in this one."""
    exact: torch.dtype
    """Of its master, its gradient and its optimizer state."""
    shows_master: bool = False
    """Whether the parameter has the exact dtype, and only its casts are served from the working values."""


def choose_dtypes(
    model: nn.Module, parameters: Mapping[str, nn.Parameter], settings: Settings, transforms: Sequence[Transform]
) -> dict[str, Dtypes]:
    chosen = {name: Dtypes(parameter.dtype, parameter.dtype) for name, parameter in parameters.items()}
    floating = {name: parameter for name, parameter in parameters.items() if parameter.is_floating_point()}
    if (autocast := settings.autocast_dtype) is not None:
        cast = _cast_by_autocast(model, transforms) - named_by(model, settings.keep_fp32)
        # A layer that is widened for training gives fp32 outputs, which a frozen norm that is not would refuse.
        widens = any(parameter.requires_grad and parameter.dtype in LOW_DTYPES for parameter in floating.values())
        may_stay = cast if widens else set(floating.values()) - named_by(model, settings.keep_fp32)
        for name, parameter in floating.items():
            if parameter in may_stay and parameter.dtype is autocast and not parameter.requires_grad:
                chosen[name] = Dtypes(autocast, torch.float32)  # a master would triple a frozen model, to no effect
            elif parameter.dtype in (torch.float32, *LOW_DTYPES):
                working = autocast if parameter in cast else torch.float32
                chosen[name] = Dtypes(working, torch.float32, shows_master=parameter in cast)
    elif (low := settings.low_dtype) is not None:
        kept = _kept(model, list(floating.values()), low, transforms) | named_by(model, settings.keep_fp32)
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


def _kept(
    model: nn.Module, parameters: Sequence[nn.Parameter], low: torch.dtype, transforms: Sequence[Transform]
) -> set[nn.Parameter]:
    """What the model itself keeps from being cast."""
    mixes_dtypes = any(parameter.dtype in LOW_DTYPES for parameter in parameters)
    meant = set(parameters) if mixes_dtypes else set()
    for module, transform in itertools.product(model.modules(), transforms):
        meant |= named_by(module, transform.kept_in_fp32(module, low))
    # Buffers are not cast, and torch's kernels want a norm's weights in the dtype of its statistics.
    norms = [module for module in model.modules() if isinstance(module, NormWithStatistics)]
    return {each for each in meant if each.dtype is torch.float32} | {p for norm in norms for p in norm.parameters()}


def _cast_by_autocast(model: nn.Module, transforms: Sequence[Transform]) -> set[nn.Parameter]:
    """The matrices that only products use. A wrong guess costs time and never the result."""
    products: set[nn.Parameter] = set()
    others: set[nn.Parameter] = set()
    for module in model.modules():
        is_product = isinstance(module, (nn.Linear, nn.MultiheadAttention, *CONVOLUTIONS))
        is_product |= any(transform.cast_by_autocast(module) for transform in transforms)
        for name, parameter in module.named_parameters(recurse=False):
            (products if is_product and name.endswith("weight") else others).add(parameter)
    return products - others


def cast_inputs(dtype: torch.dtype | None, args: Any, kwargs: Any) -> Any:
    if dtype is None:
        return args, kwargs

    def cast(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    def changes(value: Any) -> bool:
        leaves = tree_leaves(value)
        return any(isinstance(t, torch.Tensor) and t.is_floating_point() and t.dtype != dtype for t in leaves)

    def convert(value: Any) -> Any:  # a container with nothing to cast, such as a cache, keeps its identity
        return tree_map_only(torch.Tensor, cast, value) if changes(value) else value

    return tuple(map(convert, args)), {key: convert(value) for key, value in kwargs.items()}
