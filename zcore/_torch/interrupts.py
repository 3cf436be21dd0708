"""Python prints and drops any exception from a finalizer, even Ctrl-C. The engine runs many, so it raises it again."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

# Has a thread raise an exception at its next bytecode. The last argument takes what a weak reference passes.
_raise_in_thread = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.py_object, ctypes.py_object)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


class _Trigger:
    """Dies once the hook has returned, which is the first moment at which an exception is not lost again."""


class UnraisableHook:
    """Stands in front of `sys.unraisablehook`, and passes on to it all but interrupts."""

    def __init__(self, earlier: Callable[[Any], Any]) -> None:
        self._earlier = earlier
        self._armed: weakref.ref[_Trigger] | None = None

    def __call__(self, unraisable: Any) -> Any:
        error, thread = unraisable.exc_value, threading.get_ident()
        if not isinstance(error, KeyboardInterrupt | SystemExit) or thread != threading.main_thread().ident:
            return self._earlier(unraisable)
        # Only a class can be raised in that way, so here is one whose every instance is this error.
        same_error = type(type(error).__name__, (type(error),), {"__new__": lambda cls, *args: error})
        trigger = _Trigger()
        self._armed = weakref.ref(trigger, functools.partial(_raise_in_thread, thread, same_error))
        return trigger
