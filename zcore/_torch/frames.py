"""Reads Python's frames. This is the only code in zcore that does, for two things that nothing else can tell.

One is which of the user's lines a thread is at, and on which group it blocks. The other is whether a call is over, when
Ctrl-C has skipped the hook that would have said so. Neither makes a result depend on who is calling.

tests/test_internals.py fails if a new Python or torch changes what is found here.

Note: another thread's frames
Python 3.11 makes the object for a frame when it is first asked for, and may collect garbage just then. A collection can
let the other thread run, and leave the very frame that is being read. The process then crashes, or deadlocks on the
interpreter's list of threads. So no collection may start while another thread's frames are read. A thread reads its own
with no such pause, because Ctrl-C or a signal's handler could come while it held the pause's lock.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from zcore._torch import waits

_LIBRARIES = tuple(
    f"{Path(file).parents[up]}{os.sep}" for file, up in ((torch.__file__, 0), (os.__file__, 0), (__file__, 1))
)
_POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}

_pausing = threading.Lock()
# A forked child must not start with its collector paused.
os.register_at_fork(before=_pausing.acquire, after_in_parent=_pausing.release, after_in_child=_pausing.release)


class Place(NamedTuple):
    """Where a thread is."""

    line: str
    """The innermost that is not torch's, Python's or zcore's, as "file:number"."""
    call: str | None
    """The function of torch.distributed that it is in."""
    blocks_on: dist.ProcessGroup | None
    """The group, if that function is a collective that returns only once all ranks have called it."""


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """By the threshold, since `gc.enable` would undo a `gc.disable` that the user has called meanwhile."""
    with _pausing:
        thresholds = gc.get_threshold()
        gc.set_threshold(0)
        try:
            yield
        finally:
            gc.set_threshold(*thresholds)


def place_of(thread: threading.Thread) -> Place | None:
    """None if it has ended."""
    if thread.ident == threading.get_ident():
        return _place_in(sys._getframe(1))
    with _without_collections():
        frame = sys._current_frames().get(thread.ident or 0)
        return None if frame is None else _place_in(frame)


def _place_in(frame: FrameType) -> Place:
    """Its thread may run on meanwhile, so each frame's caller is asked for only once."""
    if frame.f_code.co_filename == waits.__file__:
        frame = frame.f_back or frame
    call = group = None
    if frame.f_code.co_filename == dist.distributed_c10d.__file__:
        call = frame.f_code.co_name
        names = frame.f_locals if "async_op" in frame.f_code.co_varnames else {}
        if call not in _POINT_TO_POINT and names.get("async_op") is False:
            group = names.get("group") or dist.group.WORLD
    while frame.f_code.co_filename.startswith(_LIBRARIES) and (caller := frame.f_back) is not None:
        frame = caller
    return Place(f"{frame.f_code.co_filename}:{frame.f_lineno}", call, group)


def frame_above(calls: int) -> FrameType:
    """1 gives the caller of the function that asks."""
    return sys._getframe(calls + 1)


def is_running(frame: FrameType | None) -> bool:
    """Whether a thread is still inside a frame. Python refuses to clear one that is, and has no other way to ask."""
    try:
        if frame is not None:
            frame.clear()
    except RuntimeError:
        return True
    return False
