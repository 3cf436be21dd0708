"""What the engine leaves on a module. A copy or a pickle of the module is a plain one, so each of these drops out."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._model import _identity, _nothing, _remove_idle_hooks
from zcore._runtime.messages import UNRECORDABLE
from zcore._torch.dynamo import uncompiled
from zcore._torch.modules import hook_tables_of

# What Dynamo says when it meets a hook in code that must be one graph.
_UNSEEN = f"zcore compiles blocks that it has seen. Call engine.prepare(model) again. torch.export {UNRECORDABLE}"


class _Nameless(ZcoreError, AttributeError):
    """Only TorchScript insists on a hook's name. To other code, it just has none."""


class Hook:
    """In a copy or a pickle of the model, which is a plain model, it does nothing until `Unhook` removes it."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    @functools.partial(uncompiled, reason=_UNSEEN)
    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)

    @property
    def __name__(self) -> str:
        raise _Nameless(f"torch.jit.script {UNRECORDABLE}")


class Unhook:
    """An attribute of a module that is copied after its tables of hooks, and then takes the engine's out of them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._tables = hook_tables_of(module)

    def __reduce__(self) -> Any:
        return _remove_idle_hooks, self._tables


class WrappedMethod:
    """Takes the place of one of a module's methods. A copy or a pickle of the module has the original."""

    def __init__(self, forward: Callable[..., Any], around: Callable[[Callable[..., Any], Any, Any], Any]) -> None:
        self.__wrapped__, self._around = forward, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, args, kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _identity, (self.__wrapped__,)
