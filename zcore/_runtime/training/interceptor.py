"""Shows a placement's watcher the operators that a thread runs."""

import weakref
from typing import Any

from zcore._kernel.placement import Watcher
from zcore._torch.modes import EngineMode
from zcore._torch.tensors import has_own_dispatch


class Interceptor(EngineMode):
    """A dispatch mode that lies beneath any of the user's, since a loss and its backward run outside the model."""

    def __init__(self, watcher: Watcher | None) -> None:
        super().__init__()
        self._watcher = weakref.ref(watcher) if watcher else lambda: None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_own_dispatch, types)):
            return NotImplemented  # it comes back here with plain tensors, as when a weight has been paged in
        watcher = self._watcher()
        if watcher is None or not watcher.intercepts:
            return op(*args, **kwargs or {})
        return watcher.run(op, args, kwargs or {})

    @property
    def wanted(self) -> bool:
        watcher = self._watcher()
        return watcher is not None and watcher.intercepts

    def close(self) -> None:
        self._watcher = lambda: None
        self.update()
