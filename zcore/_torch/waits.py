"""Notes which threads are in `work.wait()`, for a collective that was started with `async_op=True`."""

import threading
import time
from collections.abc import Callable
from typing import Any

from zcore._torch.dynamo import uncompiled

_since: dict[int, float] = {}  # by thread


def seconds_in_a_wait(thread: threading.Thread) -> float:
    """0 if it is in none."""
    now = time.monotonic()
    return now - _since.get(thread.ident or 0, now)


def noting_waits(original: Callable[..., Any]) -> Callable[..., Any]:
    """A replacement for a method `wait`."""

    # pybind11 takes this for an override in Python. It knows by the function's name not to call it a second time.
    @uncompiled
    def wait(self: Any, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        try:
            _since[thread] = time.monotonic()
            return original(self, *args, **kwargs)
        finally:
            _since.pop(thread, None)

    return wait
