"""Hooks around a module's forward, which a copy of the module does without."""

import abc
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class AroundForward(abc.ABC):
    """Changes what a module is called with, and what it returns."""

    @abc.abstractmethod
    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None: ...

    @abc.abstractmethod
    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        """It is called after an error too, with None."""

    def hook(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(_Hook(self.before), with_kwargs=True)
        module.register_forward_hook(_Hook(self.after), always_call=True)


class _Hook:
    """In a copy or a pickle of the module, it does nothing."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    @torch.compiler.disable
    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)


def _nothing(*arguments: Any) -> None:
    pass
