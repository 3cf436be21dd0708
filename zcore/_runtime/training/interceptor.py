"""Shows a placement's watcher the operators that a thread runs."""

import weakref
from typing import Any

from zcore._kernel.placement import Watcher
from zcore._runtime.tensor.paged import PagedTensor
from zcore._torch.modes import EngineMode, engine_modes, set_engine_modes


class Interceptor(EngineMode):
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
        present = engine_modes()
        modes = [mode for mode in dict.fromkeys([*present, self]) if mode.wanted]
        if modes != present:
            set_engine_modes(modes)

    def close(self) -> None:
        self._watcher = lambda: None
        self.update()
