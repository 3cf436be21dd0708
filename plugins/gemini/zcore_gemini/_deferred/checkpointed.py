"""Tiles inside the user's own `torch.utils.checkpoint`.

That runs a function twice, and expects the second run to save the tensors that the first did. A deferred tensor saves
what the real one would, but a result from tiles does not. So the second run does not decide by the room that there is.
It does to each product what the first run did.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from zcore_gemini import _torch_private as private
from zcore_gemini._deferred.bypassed import is_own
from zcore_gemini._deferred.formula import Origin


@attrs.define(eq=False)
class Run:
    """One run of a checkpointed function. It knows a product by how many tensors have been saved up to it."""

    is_a_repeat: bool
    _hook: "weakref.ref[Callable[..., Any]]"
    _deferred: dict[int, Origin]
    """The products that the first run has deferred."""
    identity: object = attrs.Factory(object)

    def note(self, origin: Origin) -> None:
        if not self.is_a_repeat:
            self._deferred[self._saved_so_far()] = origin

    def as_before(self) -> Origin | None:
        """For the product that a second run has come to. None if it is to be made, as the first run's was."""
        first = self._deferred.get(self._saved_so_far())
        if first is None or (first.was_made and not first.was_bypassed_in_its_run):
            return None
        origin = Origin(first.block, first.rows, first.size, private.next_node_number() - 1, True, first.layer)
        origin.run, origin.is_a_repeat = self.identity, True
        origin.was_bypassed_in_its_run = first.was_bypassed_in_its_run
        return origin

    def is_source_of(self, origins: Iterable[Origin]) -> bool:
        return all(origin.run is self.identity for origin in origins)

    def _saved_so_far(self) -> int:
        hook = self._hook()
        assert hook is not None
        return private.saved_so_far(hook)


class Checkpoints:
    """Knows a run by its hook for saved tensors."""

    def __init__(self) -> None:
        self._runs = weakref.WeakKeyDictionary[Callable[..., Any], Run]()
        self._deferred = weakref.WeakKeyDictionary[Any, dict[int, Origin]]()  # by the call of `checkpoint`
        self._around_the_pass: Run | None = None

    def begin_pass(self) -> None:
        """The engine is about to put hooks of its own over any that the whole model is called under."""
        self._around_the_pass = self._run_of(private.packing_hook())

    def running(self) -> Run | None:
        hook = private.packing_hook()
        return self._around_the_pass if is_own(hook) else self._run_of(hook)

    def is_pending(self) -> bool:
        """Whether a function that had a deferred product may yet run again."""
        return any(self._deferred.values())

    def _run_of(self, hook: Callable[..., Any] | None) -> Run | None:
        if hook is None or not private.is_of_checkpointing(hook):
            return None
        if hook not in self._runs:
            call, is_a_repeat = private.checkpoint_of(hook)
            self._runs[hook] = Run(is_a_repeat, weakref.ref(hook), self._deferred.setdefault(call, {}))
        return self._runs[hook]


def is_in_forward(run: Run | None) -> bool:
    """Or in a forward that is run again. Backward's own operators are never deferred."""
    return private.backward_number() < 0 or (run is not None and run.is_a_repeat)
