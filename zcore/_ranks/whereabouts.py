"""What a rank's main thread is doing, as seen from another of its threads."""

import os
import sys
from collections.abc import Sequence

import attrs
import torch
import torch.distributed as dist

from zcore import _torch_private as private

_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, private.__file__, os.__file__))
_POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}


@attrs.frozen
class Whereabouts:
    text: str
    """Completes "rank 1 ..."."""
    dead: bool = False
    activity: int = 0
    """Grows for as long as the rank uses its models."""
    blocked_on: Sequence[int] | None = None
    """If it is in a collective of the user's: the index of the group, and the number of the collective."""

    def waits_for(self, collectives: Sequence[int]) -> bool:
        """Whether it is in a collective that a rank with these counts has yet to start."""
        return self.blocked_on is not None and self.blocked_on[1] > collectives[self.blocked_on[0]]


def whereabouts(thread: int, groups: Sequence[dist.ProcessGroup], counts: Sequence[int], activity: int) -> Whereabouts:
    """Describe a thread. `groups` are the user's groups that hold all of the engine's ranks, the default first."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return Whereabouts("has ended", activity=activity)
    call, blocked_on = "", None
    if frame.f_code.co_filename == dist.distributed_c10d.__file__:
        call = f" in torch.distributed.{frame.f_code.co_name}"
        names = frame.f_locals
        group = names.get("group") or groups[0]
        if group in groups and frame.f_code.co_name not in _POINT_TO_POINT and names.get("async_op") is False:
            blocked_on = [groups.index(group), counts[groups.index(group)]]
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Whereabouts(
        f"is{call} at {frame.f_code.co_filename}:{frame.f_lineno}", activity=activity, blocked_on=blocked_on
    )
