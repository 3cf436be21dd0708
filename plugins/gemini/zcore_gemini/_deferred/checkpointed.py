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
from zcore_gemini._deferred.formula import Origin
from zcore_gemini._deferred.hooks import is_own


@attrs.define(eq=False)
class Run:
    """One run of a checkpointed function."""

    is_a_repeat: bool
    deferred: dict[int, Origin]
    """The products that the first run has deferred, by their numbers."""
    products: int = 0
    """How many it has had that save a tensor. Others may be in one run alone, as those of a logger are."""
    identity: object = attrs.Factory(object)

    def has_made(self, origins: Iterable[Origin]) -> bool:
        return all(origin.run is self.identity for origin in origins)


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
            self._runs[hook] = Run(is_a_repeat, self._deferred.setdefault(call, {}))
        return self._runs[hook]


def is_in_forward(run: Run | None) -> bool:
    """Or in a forward that is run again. Backward's own operators are never deferred."""
    return private.backward_number() < 0 or (run is not None and run.is_a_repeat)
