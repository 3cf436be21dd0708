"""torch.compile."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch._dynamo
from torch._dynamo.types import FrameAction, FrameExecStrategy

_C: Any = torch._C
_F = TypeVar("_F", bound=Callable[..., Any])
COMPILED_MODULE = "_orig_mod"  # the attribute, and so the part of a key, under which torch.compile keeps a module


def uncompiled(function: _F, reason: str | None = None) -> _F:
    """`torch.compiler.disable` with no wrapper, which would cost more than many of the calls that it wraps."""
    _C._dynamo.eval_frame.set_code_exec_strategy(
        function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    )
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=reason)
    return function


def compiled_entry(module: torch.nn.Module) -> str | None:
    """The attribute of a module that holds its compiled code, if it has any."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") is not None:
        return "_compiled_call_impl"
    forward = attributes.get("forward")
    if forward is not None and (isinstance(module, torch._dynamo.OptimizedModule) or _is_compiled(forward)):
        return "forward"
    return None


def _is_compiled(function: object) -> bool:
    """Whether a function, or one that it wraps, came from torch.compile."""
    if hasattr(function, "_torchdynamo_orig_callable"):
        return not getattr(function, "_torchdynamo_disable", False)
    return hasattr(function, "__wrapped__") and _is_compiled(function.__wrapped__)
