"""Reads Python's frames. This is the only code in zcore that does, for two things that nothing else can tell.

One is which of the user's lines a thread is at, and on which group it blocks. The other is whether a call is over, when
Ctrl-C has skipped the hook that would have said so. Neither makes a result depend on who is calling.

tests/test_internals.py fails if a new Python or torch changes what is found here.
"""

import os
import sys
import threading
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


class Place(NamedTuple):
    """Where a thread is."""

    line: str
    """The innermost that is not torch's, Python's or zcore's, as "file:number"."""
    call: str | None
    """The function of torch.distributed that it is in."""
    blocks_on: dist.ProcessGroup | None
    """The group, if that function is a collective that returns only once all ranks have called it."""


def place_of(thread: threading.Thread) -> Place | None:
    """None if it has ended."""
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None:
        return None
    if frame.f_code.co_filename == waits.__file__ and frame.f_back is not None:
        frame = frame.f_back
    call = group = None
    if frame.f_code.co_filename == dist.distributed_c10d.__file__:
        call, names = frame.f_code.co_name, frame.f_locals
        if call not in _POINT_TO_POINT and names.get("async_op") is False:
            group = names.get("group") or dist.group.WORLD
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Place(f"{frame.f_code.co_filename}:{frame.f_lineno}", call, group)


def frame_above(calls: int) -> FrameType:
    """1 gives the caller of the function that asks."""
    return sys._getframe(calls + 1)


def is_running(frame: FrameType | None) -> bool:
    """Whether this thread is still inside a frame."""
    current: FrameType | None = sys._getframe(1)
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None
