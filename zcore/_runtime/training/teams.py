"""The `zcore.Team` of each axis: when its collectives may run. See the note on fences."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
import torch.distributed as dist

from zcore._kernel.axes import Axis, Mesh
from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.grid import Grid
from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.subgroups import SubgroupMeetings
from zcore._runtime.divided.divider import Divider
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.messages import CLOSED
from zcore._torch.autograd import in_a_function_transform, in_backward


class EngineTeam(Divider):
    """A topology keeps it until the engine has closed, so it holds the passes weakly."""

    def __init__(
        self, axis: Axis, grid: Grid, peers: Peers, groups: ProcessGroups, passes: Passes, meetings: SubgroupMeetings
    ) -> None:
        self.groups, self.ranks = grid.along([axis.name]), grid.group_of(peers.rank, [axis.name])
        super().__init__(self.ranks.index(peers.rank), len(self.ranks), axis.before_gather)
        self._name, self._shares_batch = axis.name, axis.name in grid.shared
        self._health, self._events = peers.health, peers.observers
        self._process_groups, self._passes, self._meetings = groups, weakref.ref(passes), meetings
        self._counts, self._key = peers.exchanges, str(self.ranks)
        self._counts[self._key] = 0
        self._known_steps: set[tuple[str, str]] = set()
        self._last, self._has_met_in_backward = "", False
        if self._shares_batch:
            self._group()  # a communicator takes memory, which a placement must not count as free

    def mesh(self, dim: int) -> Mesh:
        return Mesh([[group[part] for part in range(self.size) for group in self.groups]], self.size, dim, self._name)

    def may_divide(self) -> bool:
        """Only the thread that leads runs in step with the other ranks. torch.func cannot take a divided tensor."""
        passes = None if in_a_function_transform() else self._passes()
        return self._shares_batch and passes is not None and (passes.leads() or in_backward())

    @property
    def exchanges(self) -> int:
        return self._counts[self._key]

    def begin_forward(self) -> None:
        """The ranks have just met."""
        self._last, self._has_met_in_backward = "", False

    @contextlib.contextmanager
    def exchange(self, subject: str, sent: torch.Tensor) -> Iterator[dist.ProcessGroup]:
        passes = self._passes()
        if passes is None:
            raise ZcoreError(CLOSED)
        self._health.check()
        subject = f'{subject} along the axis "{self._name}"'
        kind = f"{subject}, of {sent.ndim} dimensions in {sent.dtype}"
        current = passes.for_gradients() if passes.running() else None
        is_fenced = current is None or current.reach_fence()
        if not (self._follow_route(kind) and is_fenced and passes.running()):
            with self._events.during("ranks", subject):
                progresses = self._meetings.meet(self.ranks, kind, passes.progress())
            for progress in progresses:
                passes.catch_up(*progress)
        self._counts[self._key] += 1
        self._events.moved("exchange", sent.nbytes * (self.size - 1) // self.size, subject)
        with self._health.joint_work(subject, transient=True), self._events.during("exchange", subject):
            yield self._group()

    def _follow_route(self, kind: str) -> bool:
        """Note a collective. Returns whether the other ranks can be trusted to come to it, with no meeting.

        They can if it has followed the last one before, unless it is the first of a backward. So a rank that strays,
        as in a hook that logs on rank 0 only, gets an error before it has sent anything.
        """
        step, self._last = (self._last, kind), kind
        is_known = step in self._known_steps
        self._known_steps.add(step)
        if in_backward() and not self._has_met_in_backward:
            self._has_met_in_backward = True
            return False
        return is_known

    def _group(self) -> dist.ProcessGroup:
        return self._process_groups.of(self.ranks, purpose=f"-{self._name}")
