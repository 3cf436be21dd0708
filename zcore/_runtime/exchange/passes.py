"""Opens and closes passes. At most one is open at a time. See the note on threads."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.placement import Stage
from zcore._runtime.control.gate import Gate, access
from zcore._runtime.control.meetings import Kind, Request, Verdict
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.threads import engine_thread
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.schedule import Entry, Pass, Transport, entries_from, units_in
from zcore._runtime.exchange.threads import Bystanders
from zcore._runtime.storage.units import Inventory, Unit
from zcore._torch.autograd import after_backward, in_backward
from zcore._torch.modes import unobserved

# A rank waits for the others about as long as going alone would cost it.
_LEAST_PATIENCE = 2.0
_SERVED_BYTES_PER_SECOND = 5e8
_ROOM_TO_END = 6  # units: two gathers in flight, each with its shards and a bucket
_SECONDS_TO_UNWIND = 0.3


class _Open(NamedTuple):
    """The pass that is under way."""

    current: Pass
    number: int
    """Of the meeting that started it."""
    learned_as: str | None
    is_backward: bool


class Passes:
    """A pass starts with a meeting, at which the ranks adopt a schedule. It ends once all of that has been issued."""

    def __init__(
        self,
        gate: Gate,
        peers: Peers,
        inventory: Inventory,
        residency: Residency,
        history: History,
        transport: Transport,
        stage: Stage,
    ) -> None:
        self._gate, self._peers, self._inventory, self._residency = gate, peers, inventory, residency
        self._history, self._transport, self._stage, self._training = history, transport, stage, peers.training
        self.leads = peers.training.is_current
        self.device = peers.device
        self.bystanders = Bystanders(peers.timeout)
        self._own_call = self.bystanders.here
        self.in_forward = False
        self.caller: FrameType | None = None
        """The frame that is calling the model, while it is `in_forward`."""
        self._open: _Open | None = None
        self._number = 0  # of the last pass's meeting
        self._cut_short = False  # whether the open pass is over, but for collectives that the other ranks need
        self._collectives_before = 0  # the user's, as the last backward began
        self._had_collectives = False  # whether the user has started any in a backward

    def running(self) -> bool:
        """Whether this thread is in a forward or a backward."""
        return (self.in_forward and self.leads()) or in_backward() or self._own_call.outermost is not None

    def take_the_lead(self, wanted: bool) -> bool:
        """Returns whether this thread leads now. It takes over if that is `wanted` between forwards, or none leads."""
        if not self._training.thread.is_alive() or (wanted and not self.in_forward):
            self._training.take_over()
        return self.leads()

    @access("a pass")
    def current(self) -> Pass | None:
        """The open pass. Nothing announces a backward, so its first need opens it."""
        if not (self.leads() or in_backward()):
            return None
        if self._cut_short:
            self.end()
        if self._open is None and in_backward():
            self._begin_backward()
        return self._open.current if self._open else None

    def for_gradients(self) -> Pass | None:
        """`current`, if gradients are reduced during backward. Otherwise a backward has no pass."""
        return self.current() if self._stage.reduces_in_backward else None

    def repeats(self, units: Sequence[Unit]) -> bool:
        """Whether the backward to come would hold these units' gradients whole from one forward to another."""
        return self._stage.reduces_in_backward and self._history.repeats(units)

    def begin_forward(self, name: str, units: Sequence[Unit], training: bool, caller: FrameType) -> None:
        grad = torch.is_grad_enabled()
        subject = f"the forward pass of {name}{'' if training else ' in eval mode'}{'' if grad else ' without grad'}"
        self._peers.activity += 1
        # The last step's gradients are freed at a meeting, so a step starts with one even if it gathers nothing.
        self._begin_gathering(subject, units, always=grad and not self._history.step_has_begun)
        if grad:
            self._history.note_forward(subject, units)
        self.caller, self.in_forward = caller, True

    def end_forward(self, failed: bool) -> None:
        self.caller, self.in_forward = None, False
        if not failed or self._may_end_now():
            self.end()
        if not torch.is_grad_enabled():  # otherwise backward starts with what forward used last
            self._residency.clear()

    def reading(self, units: Sequence[Unit], read: Callable[[], None]) -> None:
        """Run code that reads these units, in a pass of its own unless one is running."""
        own = not self.running() and self.take_the_lead(wanted=False)
        if own:
            self._begin_gathering(f"the gathering of units {[unit.index for unit in units[:1]]}+{len(units)}", units)
        try:
            read()
        finally:
            if own:
                self.end()

    def end(self) -> None:
        """Issue the rest of the open pass, if there is one. Outside this class, only `Sync` need call it."""
        self._cut_short = False
        if self._open is not None:
            current, _, learned_as, is_backward = self._open
            if is_backward and not in_backward():  # so it has failed
                self._wait_for_room()
            current.require_idle("a call that ends a pass")
            try:
                self._peers.health.check()
                trace = current.finish()
                if learned_as is not None:
                    self._history.learned[learned_as] = trace
            finally:
                self._open = None

    @access("an eviction")
    def stop_overlapping(self) -> bool:
        """For the rest of this thread's pass. Returns whether that freed anything."""
        opened = self._open if self.leads() or in_backward() else None
        if opened is None or (opened.is_backward and self._backward_has_collectives()):
            return False
        return opened.current.stop_overlapping()

    def recover(self) -> None:
        """After an interrupt: give up the open pass without finishing it, which only a lone rank can."""
        self._open, self._cut_short, self.caller, self.in_forward = None, False, None, False

    def help_with(self, schedule: Iterable[Sequence[int]]) -> None:
        """Take part in a pass that only other ranks are running."""
        Pass(entries_from(schedule), self._inventory.units, self._transport).finish()

    # Other threads call the next three. A rank's *progress* is its pass's number, and how much of that it has issued.

    def progress(self) -> list[int]:
        opened = self._open
        return [opened.number, opened.current.issued] if opened else [self._number, 0]

    def overdue(self) -> list[int] | None:
        """Its progress, if it has been waiting for a collective for a while."""
        opened = self._open
        issued = opened.current.overdue() if opened else None
        return [opened.number, issued] if opened and issued else None

    def catch_up(self, number: int, issued: int) -> None:
        """Issue as much as a rank with this progress has."""
        opened = self._open
        if opened and opened.number == number and issued > opened.current.issued:
            opened.current.catch_up(issued)

    def _begin_gathering(self, subject: str, units: Sequence[Unit], always: bool = False) -> None:
        self.end()
        self._residency.clear()
        proposal = self._history.propose_forward(subject, units)
        if proposal is not None or always:
            self._begin(Kind.FORWARD, subject, proposal or [], learn=proposal is not None)

    def _begin(self, kind: Kind, subject: str, proposal: list[Entry], learn: bool = True) -> Pass:
        peers, units = self._peers, self._inventory.units
        traffic = sum(unit.info.gathered for unit in units_in(proposal, units)) * (peers.size - 1)
        patience = min(_LEAST_PATIENCE + traffic / _SERVED_BYTES_PER_SECOND, peers.timeout / 2)
        answer = peers.meet(Request(kind=kind, subject=subject, value=proposal, patience=patience))
        current = Pass(entries_from(answer.value) if answer.verdict == Verdict.GO else [], units, self._transport)
        self._number = answer.number
        self._open = _Open(current, answer.number, subject if learn else None, kind == Kind.BACKWARD)
        current.start()
        return current

    def _begin_backward(self) -> None:
        self.caller, self.in_forward = None, False
        current = weakref.ref(self._begin(Kind.BACKWARD, *self._history.propose_backward()))
        self._history.note_backward()
        self._collectives_before = self._peers.collectives.started()

        def finish() -> None:
            self._end_backward(current)

        def abandon() -> None:
            with contextlib.suppress(ZcoreError):  # the engine has stopped, and says so at its next use
                self._end_backward(current, failed=True)

        def abandon_without_waiting() -> None:
            """Autograd's thread still has the failed node's tensors, whose room the one in the engine may need."""
            if current() is not None and not self._gate.run_if_free(abandon):
                engine_thread(self.device, abandon).start()

        # A backward that raises drops its callbacks uncalled. The other ranks still need this one's collectives.
        weakref.finalize(finish, abandon_without_waiting).atexit = False
        after_backward(finish)

    @access("a backward pass")
    def _end_backward(self, backward: Callable[[], Pass | None], failed: bool = False) -> None:
        if self._open is not None and self._open.current is backward() and (not failed or self._may_end_now()):
            self._had_collectives = self._backward_has_collectives()
            self.end()
            self._residency.clear()

    def _backward_has_collectives(self) -> bool:
        """Of the user's, this one or an earlier. See the note on no room to overlap."""
        peers = self._peers
        return peers.size > 1 and (self._had_collectives or peers.collectives.started() != self._collectives_before)

    def _may_end_now(self) -> bool:
        """After running out of memory, the rest of a pass waits for the next call, when the activations are gone."""
        self._cut_short |= not self._has_room_to_end()
        return not self._cut_short

    def _wait_for_room(self) -> None:
        """Autograd's thread lets go of a failed node's tensors only after its error has reached this one."""
        deadline = time.monotonic() + _SECONDS_TO_UNWIND
        while not self._has_room_to_end() and time.monotonic() < deadline:
            time.sleep(_SECONDS_TO_UNWIND / 30)

    def _has_room_to_end(self) -> bool:
        device, units = self.device, self._inventory.units
        if device.type == "cpu":
            return True
        self._residency.clear()
        most = max(unit.info.gathered for unit in units) if self._open and units else 0
        try:
            with unobserved():
                torch.empty(_ROOM_TO_END * most, dtype=torch.uint8, device=device)
        except torch.OutOfMemoryError:
            return False
        return True
