"""What autograd would have done at the nodes that a result from tiles leads past."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private

_OWN_PACKAGES = {"zcore", "zcore_gemini"}


class SavedVersion(NamedTuple):
    """That of a tensor as it was saved for backward."""

    node: int
    """The number of the node that saved it."""
    tracker: torch.Tensor
    version: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "SavedVersion":
        tracker = private.version_tracker(tensor)
        return SavedVersion(private.next_node_number() - 1, tracker, private.version_of(tracker))

    def has_changed(self) -> bool:
        return private.version_of(self.tracker) != self.version


class LastStep:
    """The function that ends a formula. Its first tile with a graph shows which tensors torch would have saved."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self.versions: list[SavedVersion | None] = []
        """Those of its whole operands, and then of any whole results. None where torch would have saved a copy."""
        self._is_saved: list[bool] | None = None

    def __call__(self, *tiles: torch.Tensor) -> Any:
        first_node, result = private.next_node_number(), self._function(*tiles)
        if self._is_saved is None and torch.is_grad_enabled():
            results = private.tensors_in(result)
            nodes = private.nodes_behind(results, first_node, {tile.grad_fn for tile in tiles})
            saved = {each.untyped_storage() for node in nodes for each in private.saved_by(node)}
            self._is_saved = [each.untyped_storage() in saved for each in (*tiles, *results)]
        return result

    def saved(self) -> Iterator[SavedVersion]:
        return filter(None, itertools.compress(self.versions, self._is_saved or ()))


@attrs.define(eq=False)
class Bypassed:
    """It keeps no node alive."""

    hooks: list[Mapping[int, Callable[..., Any]]] = attrs.Factory(list)
    """The nodes' own tables, so those that are registered later are here too."""
    saved: list[SavedVersion] = attrs.Factory(list)
    last_step: LastStep | None = None
    complaint: str | None = None
    """torch's, if a saved tensor had been changed or freed before the result was computed."""

    def add(self, node: Any) -> None:
        """What the engine's hook has packed for it is in its `Origin.saved` instead."""
        self.hooks += private.hooks_of(node)
        try:
            self.saved += map(SavedVersion.of, private.unhooked_saved_by(node))
        except RuntimeError as error:
            self.complaint = str(error)

    def has_hooks(self) -> bool:
        """The engine's own only speed up a node or follow the pass, so they can be left out."""
        return not all(is_own(hook) for table in self.hooks for hook in table.values())

    def check_in_backward(self) -> None:
        if self.has_hooks():
            raise zcore.ZcoreError(
                "A hook on the grad_fn of logits would not run: they did not fit, so what follows from them was "
                'computed in tiles. Register it before that is computed, or use activations="keep".'
            )
        if self.complaint is not None:
            raise RuntimeError(self.complaint)
        saved = [*self.saved, *(self.last_step.saved() if self.last_step else ())]
        if any(each.has_changed() for each in saved):
            raise RuntimeError(f"{private.CHANGED_IN_PLACE}: a tensor of what has been computed in tiles.")


def checks_versions() -> bool:
    """Whether a change in place to a tensor that is saved now would be an error. Under the user's hooks it is not."""
    return (hook := private.packing_hook()) is None or is_own(hook)


def is_own(hook: Callable[..., Any] | None) -> bool:
    """Whether it is the engine's, or this plugin's."""
    function = hook.func if isinstance(hook, functools.partial) else hook
    return (getattr(function, "__module__", None) or "").partition(".")[0] in _OWN_PACKAGES
