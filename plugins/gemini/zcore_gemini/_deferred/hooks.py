"""The hooks on autograd nodes that a loss in tiles leads past."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from zcore_gemini import _torch_private as private

_OWN_PACKAGES = {"zcore", "zcore_gemini"}


class NodeHooks:
    """It sees those that are registered later too, and keeps no node alive."""

    def __init__(self) -> None:
        self._tables: list[Mapping[int, Callable[..., Any]]] = []

    def watch(self, node: Any) -> None:
        self._tables += private.hooks_of(node)

    def has_any(self) -> bool:
        """The engine's own only speed up a node or follow the pass, so they can be left out."""
        return not all(is_own(hook) for table in self._tables for hook in table.values())


def is_own(hook: Callable[..., Any] | None) -> bool:
    """Whether it is the engine's, or this plugin's."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _OWN_PACKAGES
