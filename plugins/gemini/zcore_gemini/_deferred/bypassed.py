"""What autograd would have done at the nodes that a result from tiles leads past."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private

_OWN_PACKAGES = {"zcore", "zcore_gemini"}


class SavedVersion(NamedTuple):
    """That of a deferred tensor or a small one, as it was saved for backward."""

    node: int
    """The number of the node that saved it."""
    tracker: torch.Tensor
    version: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "SavedVersion":
        with private.no_subclass_functions():
            tracker = tensor.detach()
            vars(tracker).pop("matrix", None)  # whose formula would keep its inputs from eviction
            return SavedVersion(private.next_node_number() - 1, tracker, private.version_of(tracker))

    def has_changed(self) -> bool:
        with private.no_subclass_functions():
            return private.version_of(self.tracker) != self.version


@attrs.define(eq=False)
class Bypassed:
    """It keeps no node alive."""

    hooks: list[Mapping[int, Callable[..., Any]]] = attrs.Factory(list)
    """The nodes' own tables, so those that are registered later are here too."""
    saved: list[SavedVersion] = attrs.Factory(list)

    def has_hooks(self) -> bool:
        """The engine's own only speed up a node or follow the pass, so they can be left out."""
        return not all(is_own(hook) for table in self.hooks for hook in table.values())

    def check_in_backward(self) -> None:
        if self.has_hooks():
            raise zcore.ZcoreError(
                "A hook on the grad_fn of logits would not run: they did not fit, so what follows from them was "
                'computed in tiles. Register it before that is computed, or use activations="keep".'
            )
        if any(each.has_changed() for each in self.saved):
            raise RuntimeError(f"{private.CHANGED_IN_PLACE}: a tensor of what has been computed in tiles.")


def is_own(hook: Callable[..., Any] | None) -> bool:
    """Whether it is the engine's, or this plugin's."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _OWN_PACKAGES
