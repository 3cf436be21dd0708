"""Shows a placement's watcher the operators that a thread runs."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from zcore._kernel.placement import Watcher
from zcore._torch.autocast import call_as_if_undispatched
from zcore._torch.dynamo import uncompiled
from zcore._torch.modes import EngineMode, makes_fake_tensors
from zcore._torch.operators import COMMON_VIEWS
from zcore._torch.patches import let_modes_rest_in_backward, show_compiled_allocations
from zcore._torch.tensors import has_own_dispatch


class Interceptor(EngineMode):
    """A dispatch mode that lies beneath any of the user's, since a loss and its backward run outside the model."""

    def __init__(self, watcher: Watcher | None) -> None:
        super().__init__()
        self._watcher = weakref.ref(watcher) if watcher else lambda: None
        self._is_resting = False
        # A watcher that was written for 0.1, and does not inherit from `Watcher`, has neither of these.
        self.skipped = {} if getattr(watcher, "sees_views", True) else COMMON_VIEWS
        self._may_rest = hasattr(watcher, "rests")
        if watcher is not None:
            let_modes_rest_in_backward()
            show_compiled_allocations()

    @uncompiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (view := self.skipped.get(id(op))) is not None and type(args[0]) is torch.Tensor:
            return view(*args, **kwargs or {})
        if makes_fake_tensors():
            return op(*args, **kwargs or {})
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # it comes back here with plain tensors, as when a weight has been paged in
        watcher = self._watcher()
        if watcher is None or not watcher.intercepts:
            return call_as_if_undispatched(op, op, *args, **kwargs or {})
        return call_as_if_undispatched(op, watcher.run, op, args, kwargs or {})

    @property
    def wanted(self) -> bool:
        watcher = self._watcher()
        return watcher is not None and watcher.intercepts and not self._is_resting

    def rest(self) -> None:
        """Leave this thread until `wake`, if the watcher has no use for the work that is about to start."""
        watcher = self._watcher()
        self._is_resting = watcher is not None and watcher.intercepts and self._may_rest and watcher.rests()
        self.update(briefly=self._is_resting)

    def wake(self) -> None:
        if self._is_resting:
            self._is_resting = False
            self.update()

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        if self._is_resting or self._watcher() is None:
            yield
            return
        self.rest()
        try:
            yield
        finally:
            self.wake()

    def close(self) -> None:
        self._watcher = lambda: None
        self.update()
