"""The engine's own place in a thread's stack of saved-tensor hooks."""

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C


class EngineHooks:
    """A pair of hooks that can leave the stack from any place in it."""

    pack: Callable[..., Any]
    unpack: Callable[..., Any]

    def push(self) -> None:
        _C._autograd._push_saved_tensors_default_hooks(self.pack, self.unpack)


def can_hook_saved_tensors() -> bool:
    """torch.func allows no hooks, and its tensors have no memory of their own."""
    return _C._autograd._saved_tensors_hooks_is_enabled() and not _C._are_functorch_transforms_active()


def remove_engine_hooks() -> None:
    others = []
    while (hooks := _C._autograd._top_saved_tensors_default_hooks(True)) is not None:
        _C._autograd._pop_saved_tensors_default_hooks()
        if not isinstance(getattr(hooks[0], "__self__", None), EngineHooks):
            others.append(hooks)
    for hooks in reversed(others):
        _C._autograd._push_saved_tensors_default_hooks(*hooks)


def after_removing_engine_hooks(disable: Callable[..., None]) -> Callable[..., None]:
    """torch.func refuses to start under hooks. A model that calls it does without the engine's for that pass."""

    @functools.wraps(disable)
    def yielding(message: str, fail_if_non_empty: bool = True) -> None:
        if fail_if_non_empty:
            remove_engine_hooks()
        disable(message, fail_if_non_empty)

    return yielding
