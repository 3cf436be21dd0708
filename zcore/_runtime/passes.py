"""Opens and closes passes, and learns their schedules from one step to the next.

Note: threads
One thread leads: the last to have prepared a model, run a forward pass with gradients, or stepped. Only its calls, and
autograd's, open and follow passes, so that every rank issues the same collectives in the same order. Any other thread
is a bystander, such as one that evaluates meanwhile. It reads weights by the served path, which needs no other rank's
consent.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._ranks.meetings import Kind, Request, Verdict
from zcore._runtime.gate import access
from zcore._runtime.schedule import Entry, Pass
from zcore._runtime.units import Unit

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

# A rank waits for the others about as long as going alone would cost it.
_LEAST_PATIENCE = 2.0
_SERVED_BYTES_PER_SECOND = 5e8
_ROOM_TO_END = 6  # units: two gathers in flight, each with its shards and a bucket
_REMEMBERED = 256  # forward passes since the last backward


class _Bystander(threading.local):
    """What each thread has of its own."""

    outermost: object = None
    """The module whose call it is in, if it is running a forward pass without leading."""


class Passes:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.gate, self._lookout, self.bystander = runtime.gate, runtime.party.lookout, _Bystander()
        self._open: tuple[Pass, str | None] | None = None  # with the name that it is learned under
        self._learned: dict[str, list[Entry]] = {}
        self._number = 0  # of the open pass's meeting
        self._cut_short = False  # whether it is over, but for collectives that the other ranks need
        self.in_forward = False
        self.steps = 0
        # A backward is known by what led up to it: the optimizer that stepped last, the forwards since the
        # backward before, and how many backwards have followed those.
        self._optimizer = 0
        self._forwards: list[tuple[str, Sequence[Unit]]] = []
        self._backwards = 0

    def running(self) -> bool:
        """Whether this thread is in a forward or a backward."""
        return (self.in_forward and self.leads()) or private.in_backward() or self.bystander.outermost is not None

    def leads(self) -> bool:
        return threading.get_ident() == self._lookout.thread.ident

    def take_the_lead(self, wanted: bool) -> bool:
        """Returns whether this thread leads now. It takes over if that is `wanted` between forwards, or none leads."""
        if not self._lookout.thread.is_alive() or (wanted and not self.in_forward):
            self._lookout.thread = threading.current_thread()
        return self.leads()

    @access("a pass")
    def current(self) -> Pass | None:
        """The open pass. Nothing announces a backward, so its first need opens it."""
        if not (self.leads() or private.in_backward()):
            return None
        if self._cut_short:
            self.end()
        if self._open is None and private.in_backward():
            self._begin_backward()
        return self._open[0] if self._open else None

    def begin_forward(self, name: str, units: Sequence[Unit], training: bool) -> None:
        grad = torch.is_grad_enabled()
        subject = f"the forward pass of {name}{'' if training else ' in eval mode'}{'' if grad else ' without grad'}"
        self.end()
        self._runtime.party.activity += 1
        self._runtime.periods.begin_forward()
        # The last step's gradients are freed at a meeting, so a step starts with one even if it gathers nothing.
        self._begin_gathering(subject, units, always=grad and not self._forwards)
        if grad:
            if self._backwards:
                self._forwards, self._backwards = [], 0
            self._forwards = [*self._forwards[1 - _REMEMBERED :], (subject, units)]
        self.in_forward = True

    def end_forward(self, failed: bool) -> None:
        self.in_forward = False
        if not failed or self._has_room_to_end():
            self.end()
        if not torch.is_grad_enabled():  # otherwise backward starts with what forward used last
            self._runtime.pager.clear()

    @access("engine.gathered")
    def gather(self, units: Sequence[Unit]) -> None:
        """Page in units, in a pass of their own unless one is running."""
        own = not self.running() and self.take_the_lead(wanted=False)
        if own:
            self.end()
            self._begin_gathering(f"the gathering of units {[unit.index for unit in units[:1]]}+{len(units)}", units)
        try:
            for unit in units:
                for store in unit.stores:
                    store.read()
        finally:
            if own:
                self.end()

    def _begin_gathering(self, subject: str, units: Sequence[Unit], always: bool = False) -> None:
        self._runtime.pager.clear()
        missing = [[unit.index] for unit in units if not _is_resident(unit)]
        if missing or always:
            self._begin(Kind.FORWARD, subject, missing and self._learned.get(subject, missing), learn=bool(missing))

    def stepped(self, optimizer: int) -> None:
        self._optimizer, self.steps = optimizer, self.steps + 1
        self._runtime.gradients.stepped()
        if not private.in_backward():
            self._forwards, self._backwards = [], 0

    def learned(self) -> dict[str, Any]:
        return {"schedules": self._learned, "optimizer": self._optimizer}

    def relearn(self, schedules: dict[str, list[Entry]], optimizer: int) -> None:
        self._learned, self._optimizer = schedules, optimizer

    def forget_schedules(self) -> None:
        self._learned.clear()
        self._forwards = [(name, units) for name, units in self._forwards if set(units) <= set(self._runtime.units)]

    def drop(self) -> None:
        """Give up the open pass without finishing it, which only a lone rank can."""
        self._open, self._cut_short, self.in_forward = None, False, False

    def help_with(self, schedule: Sequence[Entry]) -> None:
        """Take part in a pass that only other ranks are running."""
        Pass(self._runtime, schedule).finish()

    def overdue(self) -> list[int] | None:
        opened, number = self._open, self._number
        issued = opened[0].overdue() if opened else None
        return [number, issued] if issued else None

    def progress(self) -> list[int]:
        """Which pass is open, and how much of its schedule this rank has issued."""
        number, opened = self._number, self._open  # this may be another thread
        return [number, opened[0].issued if opened and number == self._number else 0]

    def catch_up(self, number: int, issued: int) -> None:
        opened = self._open
        if opened and self._number == number and issued > opened[0].issued:
            opened[0].catch_up(issued)

    def repeats(self, units: Sequence[Unit]) -> bool:
        """Whether the forward that has just run shares units with another that awaits the same backward."""
        return any(not set(units).isdisjoint(earlier) for _, earlier in self._forwards[:-1])

    def end(self) -> None:
        self._cut_short = False
        if self._open is not None:
            current, subject = self._open
            current.require_idle("a call that ends a pass")
            try:
                self._runtime.party.check()
                trace = current.finish()
                if subject is not None:
                    self._learned[subject] = trace
            finally:
                self._open = None

    def _has_room_to_end(self) -> bool:
        """After running out of memory, the rest of a pass waits for the next call, when the activations are gone."""
        runtime = self._runtime
        if runtime.device.type == "cpu":
            return True
        runtime.pager.clear()
        most = max(unit.info.gathered for unit in runtime.units) if self._open and runtime.units else 0
        try:
            with private.unobserved():
                torch.empty(_ROOM_TO_END * most, dtype=torch.uint8, device=runtime.device)
        except torch.OutOfMemoryError:
            self._cut_short = True
        return not self._cut_short

    def _begin(self, kind: Kind, subject: str, proposal: list[Entry], learn: bool = True) -> Pass:
        runtime, party = self._runtime, self._runtime.party
        traffic = sum(runtime.units[entry[0]].info.gathered for entry in proposal) * (party.size - 1)
        patience = min(_LEAST_PATIENCE + traffic / _SERVED_BYTES_PER_SECOND, party.timeout / 2)
        answer = party.meet(Request(kind=kind, subject=subject, value=proposal, patience=patience))
        current = Pass(runtime, answer.value if answer.verdict == Verdict.GO else [])
        self._number = answer.number
        self._open = (current, subject if learn else None)
        current.start()
        return current

    def _begin_backward(self) -> None:
        self.in_forward = False
        forwards = ", ".join(subject for subject, _ in self._forwards)
        subject = f"backward pass {self._backwards} after optimizer {self._optimizer} and {forwards}"
        current = weakref.ref(self._begin(Kind.BACKWARD, subject, self._learned.get(subject) or self._guess_backward()))
        self._backwards += 1

        def finish() -> None:
            self._end_backward(current)

        def abandon() -> None:
            with contextlib.suppress(ZcoreError):  # the engine has stopped, and says so at its next use
                self._end_backward(current, failed=True)

        # A backward that raises drops its callbacks uncalled. The other ranks still need this one's collectives.
        weakref.finalize(finish, abandon).atexit = False
        private.after_backward(finish)

    @access("a backward pass")
    def _end_backward(self, backward: Callable[[], Pass | None], failed: bool = False) -> None:
        if self._open is not None and self._open[0] is backward() and (not failed or self._has_room_to_end()):
            self.end()
            self._runtime.pager.clear()

    def _guess_backward(self) -> list[Entry]:
        if self._backwards > 1:
            return []
        units = self._runtime.units
        schedule: list[Entry] = []
        for subject, declared in reversed(self._forwards or [("", units)]):
            traced = [units[entry[0]] for entry in self._learned.get(subject, ())]
            seen = set(traced)
            used = [unit for unit in declared if unit not in seen] + traced
            first_use = {unit: place for place, unit in reversed(list(enumerate(used)))}
            for place, unit in reversed(list(enumerate(used))):
                lingers = len(schedule) < 2 and unit.placement.prefetch
                still_here = _is_resident(unit) and (lingers or unit.always_whole or unit.pins)
                if not still_here:
                    schedule.append([unit.index])
                bits = [weight.bit for weight in unit.weights if weight.parameter.requires_grad]
                if bits and first_use[unit] == place and self._runtime.settings.stage > 1:
                    schedule.append([unit.index, len(bits), sum(bits)])
        return schedule


def _is_resident(unit: Unit) -> bool:
    return unit.always_whole or all(store.whole is not None for store in unit.stores)
