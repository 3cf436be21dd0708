"""Shows a placement's watcher the operators that a thread runs."""

import atexit
import os
import weakref
from typing import Any

from zcore import _torch_private as private
from zcore._strategies.placement import Watcher
from zcore._tensors.paged import PagedTensor


class Interceptor(private.EngineMode):
    """A dispatch mode that lies beneath any of the user's, since a loss and its backward run outside the model."""

    def __init__(self, watcher: Watcher | None) -> None:
        super().__init__()
        self._watcher = weakref.ref(watcher) if watcher else lambda: None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(cls, PagedTensor) for cls in types):
            return NotImplemented  # it comes back here once it is paged in
        watcher = self._watcher()
        if watcher is None or not watcher.intercepts:
            return op(*args, **kwargs or {})
        return watcher.run(op, args, kwargs or {})

    @property
    def wanted(self) -> bool:
        watcher = self._watcher()
        return watcher is not None and watcher.intercepts

    def update(self) -> None:
        """Enter or leave this thread, as the watcher wishes. Those of engines that are gone leave too."""
        present = private.engine_modes()
        modes = [mode for mode in dict.fromkeys([*present, self]) if mode.wanted]
        if modes != present:
            private.set_engine_modes(modes)

    def close(self) -> None:
        self._watcher = lambda: None
        self.update()


atexit.register(private.set_engine_modes, [])
os.register_at_fork(after_in_child=lambda: private.set_engine_modes([]))
