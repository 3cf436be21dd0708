"""Notes when torch reads gradients only to clear or move them, as `zero_grad()` and `model.to()` do."""

import enum
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch


class Purpose(enum.Enum):
    """Why `.grad` is being read."""

    USE = enum.auto()
    TIDY = enum.auto()  # to zero or to move it, if there is one
    DROP = enum.auto()  # to set it to None, if there is one


class _Reading(threading.local):
    """Each thread has its own."""

    purpose = Purpose.USE


reading_gradients = _Reading()


def noting_zero_grad(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def zero_grad(self: Any, set_to_none: bool = True) -> Any:
        return _call_for(Purpose.DROP if set_to_none else Purpose.TIDY, original, self, set_to_none)

    return zero_grad


def noting_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def apply(*args: Any, **kwargs: Any) -> Any:
        return _call_for(Purpose.TIDY, original, *args, **kwargs)

    return apply


def _call_for(purpose: Purpose, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # other models of the process must compile as they did
        return function(*args, **kwargs)
    before = reading_gradients.purpose
    try:  # with no `finally`, whose own line an interrupt could skip
        reading_gradients.purpose = purpose
        result = function(*args, **kwargs)
        reading_gradients.purpose = before
        return result
    except BaseException:
        reading_gradients.purpose = before
        raise
