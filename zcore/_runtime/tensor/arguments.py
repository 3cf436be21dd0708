"""Finds and replaces the tensors among an operator's arguments."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from zcore._runtime.tensor.backing import Arguments, Keywords
from zcore._runtime.tensor.paged import PagedTensor

_NESTED = (list, tuple)


def substitute(function: Callable[[Any], Any], args: Arguments, kwargs: Keywords, cls: type = PagedTensor) -> Any:
    """Apply a function to the tensors among an operator's arguments."""
    keywords = dict(zip(kwargs, _each(function, kwargs.values(), cls), strict=True)) if kwargs else kwargs
    return _each(function, args, cls), keywords


def _each(function: Callable[[Any], Any], values: Any, cls: type) -> list[Any]:
    # Not a closure: one that calls itself is a cycle, which would keep whole tensors alive until a collection.
    return [
        function(v) if isinstance(v, cls) else _each(function, v, cls) if isinstance(v, _NESTED) else v for v in values
    ]


def subclasses_in(values: Iterable[Any]) -> list[type]:
    """Those of the tensors among an operator's arguments."""
    found = []
    for value in values:
        if (kind := type(value)) is torch.Tensor:
            continue
        if isinstance(value, _NESTED):
            found += subclasses_in(value)
        elif isinstance(value, torch.Tensor):
            found.append(kind)
    return found


def tensors_in(values: Arguments) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    substitute(found.append, values, {}, torch.Tensor)
    return found
