"""What a rank's training thread is doing, as seen from another of its threads."""

import dis
import os
import sys
import threading
import time
from collections.abc import Sequence
from traceback import walk_stack
from types import FrameType

import attrs
import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._ranks.collectives import Counts, UserCollectives, exceeds

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, private.__file__, os.__file__))
_POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}
_RUNTIME = tuple(os.path.join(os.path.dirname(private.__file__), part, "") for part in ("_runtime", "_optim"))
_STILL = 0.1  # seconds


@attrs.frozen
class Whereabouts:
    """One rank's answer to where it is."""

    text: str
    """Completes "rank 1 ..."."""
    dead: bool = False
    activity: int = 0
    """Grows for as long as the rank uses its models."""
    blocked_on: Sequence[int] = ()
    """If it waits in blocking collectives of the user's: for each group, the number of the last that it may need."""
    queued: Sequence[int] = ()
    """The user's collectives that it has queued on its device. See the note on queued collectives."""
    needs_everyone: bool = False
    """Whether it is at a meeting that it cannot leave until all ranks have come."""
    failure: str | None = None
    progress: Sequence[int] | None = None
    """Which pass it is in, and how much of that it has issued."""

    def waits_for(self, blocking: Sequence[int], queued: Sequence[int]) -> bool:
        """Whether it waits for a collective that a rank with these counts has yet to start."""
        return exceeds(self.blocked_on, blocking) or exceeds(self.queued, queued)


class Lookout:
    """Describes one thread, at once: a rank that asks is kept from its meeting until it has the answer."""

    def __init__(self, collectives: UserCollectives) -> None:
        self.thread = threading.current_thread()
        """The one that trains. Once it has ended, the main thread is described."""
        self._collectives = collectives
        self._last_seen: tuple[object, float] = None, 0.0  # in which `wait()`, and since when

    def look(self, activity: int) -> Whereabouts:
        blocking, queued = self._collectives.blocking(), self._collectives.queued()
        frame = sys._current_frames().get(
            (self.thread if self.thread.is_alive() else threading.main_thread()).ident or 0
        )
        if frame is None:
            return Whereabouts("has ended", activity=activity, queued=queued)
        call, blocked_on = "", list[int]()
        if frame.f_code.co_filename == dist.distributed_c10d.__file__:
            call, groups = f" in torch.distributed.{frame.f_code.co_name}", self._collectives.groups
            names = frame.f_locals
            if frame.f_code.co_name not in _POINT_TO_POINT and names.get("async_op") is False:
                group = names.get("group") or groups[0]
                blocked_on = [count if each is group else 0 for each, count in zip(groups, blocking, strict=True)]
        elif any(blocking) and self._stays_in_a_wait(frame, blocking, activity):
            blocked_on = list(blocking)
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        text = f"is{call} at {frame.f_code.co_filename}:{frame.f_lineno}"
        if exceeds(queued, self._collectives.joined):
            text += ", and has queued a torch.distributed collective"
        return Whereabouts(text, activity=activity, blocked_on=blocked_on, queued=queued)

    def _stays_in_a_wait(self, frame: FrameType, blocking: Counts, activity: int) -> bool:
        """Whether an earlier look found it in the same `work.wait()`. A brief one may be for an older collective."""
        if not _calls_wait(frame):
            return False
        place, now = (id(frame), frame.f_lasti, blocking, activity), time.monotonic()
        if self._last_seen[0] != place:
            self._last_seen = place, now
        return now - self._last_seen[1] >= _STILL


def _calls_wait(frame: FrameType) -> bool:
    """Whether a frame is calling a native method named `wait`, outside the engine and its strategies."""
    before = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    called = next((each.argval for each in reversed(before) if each.opname.startswith("LOAD_")), None)
    return called == "wait" and not any(each.f_code.co_filename.startswith(_RUNTIME) for each, _ in walk_stack(frame))
