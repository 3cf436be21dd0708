"""What a rank's main thread is doing, as seen from another of its threads."""

import dis
import os
import sys
import time
from collections.abc import Sequence
from traceback import walk_stack
from types import FrameType

import attrs
import torch
import torch.distributed as dist

from zcore import _torch_private as private

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, private.__file__, os.__file__))
_POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}
_RUNTIME = tuple(os.path.join(os.path.dirname(private.__file__), part, "") for part in ("_runtime", "_optim"))
_WAIT_FOR_THE_DEVICE = ("item", "tolist", "cpu", "float", "int")  # where NCCL's collectives block the host
_STILL = 0.1  # seconds


@attrs.frozen
class Whereabouts:
    text: str
    """Completes "rank 1 ..."."""
    dead: bool = False
    activity: int = 0
    """Grows for as long as the rank uses its models."""
    blocked_on: Sequence[int] = ()
    """If it waits for collectives of the user's: for each group, the number of the last one that it may need."""
    needs_everyone: bool = False
    """Whether it is at a meeting that it cannot leave until all ranks have come."""
    failure: str | None = None
    progress: Sequence[int] | None = None
    """Which pass it is in, and how much of that it has issued."""

    def waits_for(self, collectives: Sequence[int]) -> bool:
        """Whether it waits for a collective that a rank with these counts has yet to start."""
        return any(needed > started for needed, started in zip(self.blocked_on, collectives, strict=False))


def whereabouts(thread: int, groups: Sequence[dist.ProcessGroup], counts: Sequence[int], activity: int) -> Whereabouts:
    """Describe a thread. `groups` are the user's groups that hold all of the engine's ranks, the default first."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return Whereabouts("has ended", activity=activity)
    call, blocked_on = "", list[int]()
    if frame.f_code.co_filename == dist.distributed_c10d.__file__:
        call = f" in torch.distributed.{frame.f_code.co_name}"
        names = frame.f_locals
        group = names.get("group") or groups[0]
        if frame.f_code.co_name not in _POINT_TO_POINT and names.get("async_op") is False:
            blocked_on = [count if each is group else 0 for each, count in zip(groups, counts, strict=True)]
    elif any(counts) and _is_waiting(thread, frame):
        blocked_on = list(counts)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Whereabouts(
        f"is{call} at {frame.f_code.co_filename}:{frame.f_lineno}", activity=activity, blocked_on=blocked_on
    )


def _is_waiting(thread: int, frame: FrameType) -> bool:
    """Whether a thread stands still in a native call that waits for earlier work, outside the engine and strategies."""
    place = frame.f_lasti
    before = [each for each in dis.get_instructions(frame.f_code) if each.offset <= place]
    called = next((each.argval for each in reversed(before) if each.opname.startswith("LOAD_")), None)
    waits = _WAIT_FOR_THE_DEVICE if torch.accelerator.current_accelerator() else ()
    if called not in ("wait", *waits) or any(f.f_code.co_filename.startswith(_RUNTIME) for f, _ in walk_stack(frame)):
        return False
    time.sleep(_STILL)
    return sys._current_frames().get(thread) is frame and frame.f_lasti == place
