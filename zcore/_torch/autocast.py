"""Autocast that an interrupt cannot leave on, and that reaches into other libraries' operators."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_TORCHS_OWN = {"aten", "prim", "c10d", "_c10d_functional", "profiler"}


def call_under_autocast(
    device_type: str, dtype: torch.dtype, caches: bool, function: Callable[..., Any], args: Any, kwargs: Any
) -> Any:
    """torch's context manager takes several lines to enter and to leave, and Ctrl-C may come at any of them.

    If its count of open blocks stayed above 0, it would never again clear its cache of cast weights.
    """
    if torch.compiler.is_compiling():
        with torch.autocast(device_type, dtype, cache_enabled=caches):
            return function(*args, **kwargs)
    before = _State.now(device_type)
    try:
        with torch.autocast(device_type, dtype, cache_enabled=caches and before.caches):
            return function(*args, **kwargs)
    except BaseException:
        before.restore(device_type)
        raise


def call_as_if_undispatched(op: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For `__torch_dispatch__`, inside which torch turns autocast off.

    Another library's operator may be made of torch's. Unless it has a rule of its own, autocast applies to those.
    """
    if getattr(op, "_namespace", "aten") in _TORCHS_OWN:  # a higher-order operator has none
        return call(*args, **kwargs)
    with torch.overrides.enable_reentrant_dispatch():  # it shows the caller's state
        kinds = [kind for kind in _kinds_without_a_rule(op) if torch.is_autocast_enabled(kind)]
    try:
        for kind in kinds:
            torch.set_autocast_enabled(kind, True)
        return call(*args, **kwargs)
    finally:
        for kind in kinds:
            torch.set_autocast_enabled(kind, False)


@functools.cache
def _kinds_without_a_rule(op: Any) -> list[str]:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return [kind for kind in ("cpu", "cuda", "xpu") if not has_kernel(op.name(), f"Autocast{kind.upper()}")]


class _State(NamedTuple):
    """This thread's."""

    enabled: bool
    dtype: torch.dtype
    caches: bool
    depth: int

    @staticmethod
    def now(device_type: str) -> "_State":
        enabled, dtype = torch.is_autocast_enabled(device_type), torch.get_autocast_dtype(device_type)
        return _State(enabled, dtype, torch.is_autocast_cache_enabled(), _depth())

    def restore(self, device_type: str) -> None:
        torch.set_autocast_enabled(device_type, self.enabled)
        torch.set_autocast_dtype(device_type, self.dtype)
        torch.set_autocast_cache_enabled(self.caches)
        for _ in range(_depth() - self.depth):
            torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()


def _depth() -> int:
    """The count can only be read by changing it. `map` makes both calls with no bytecode between them."""
    _, depth = map(operator.call, (torch.autocast_increment_nesting, torch.autocast_decrement_nesting))
    return depth
