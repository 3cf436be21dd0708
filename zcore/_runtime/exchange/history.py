"""Proposes each pass's schedule, from the last pass of the same kind or else from the order of the modules.

Note: micro-batches
Nothing says which backward is the last of its step, so each step is taken to have as many as it had the time before.
The earlier ones propose no reduction for a unit that keeps its gradients, which then add up whole. After a wrong guess
they are reduced once more, or when they are settled.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from zcore._kernel.limits import LIMITS
from zcore._kernel.placement import Stage
from zcore._runtime.exchange.schedule import Entry, Gather, Reduce, entries_from, units_in
from zcore._runtime.storage.units import Inventory, Unit
from zcore._torch.autograd import in_backward

_REMEMBERED = 256  # forward passes since the last backward


class _Forward(NamedTuple):
    """A forward pass that awaits its backward."""

    subject: str
    units: Sequence[Unit]


class History:
    """Passes are of one kind if they have the same subject, which is also what the ranks meet for."""

    def __init__(self, inventory: Inventory, stage: Stage) -> None:
        self._inventory, self._stage = inventory, stage
        self.learned: dict[str, list[Entry]] = {}
        self.steps = 0
        # A backward is known by what led up to it: the optimizer that stepped last, the forwards since the
        # backward before, and how many backwards have followed those.
        self._optimizer = 0
        self._forwards: list[_Forward] = []
        self._backwards = 0
        self._in_this_step = 0  # backwards
        self.in_a_step: dict[int, int] = {}
        """How many backwards a step last had, by the optimizer that stepped before them."""

    @property
    def micro_batches(self) -> int:
        return max(1, self._in_this_step, *self.in_a_step.values())

    @property
    def step_has_begun(self) -> bool:
        return bool(self._forwards)

    def note_forward(self, subject: str, units: Sequence[Unit]) -> None:
        if self._backwards:
            self._forwards, self._backwards = [], 0
        self._forwards = [*self._forwards[1 - _REMEMBERED :], _Forward(subject, units)]

    def note_backward(self) -> None:
        self._backwards += 1
        self._in_this_step += 1

    def note_step(self, optimizer: int) -> None:
        self.in_a_step[self._optimizer], self._in_this_step = self._in_this_step, 0
        self._optimizer, self.steps = optimizer, self.steps + 1
        if not in_backward():
            self._forwards, self._backwards = [], 0

    def repeats(self, units: Sequence[Unit]) -> bool:
        """Whether the last forward shares these units with another that awaits the same backward."""
        return any(not set(units).isdisjoint(earlier.units) for earlier in self._forwards[:-1])

    def order_of_use(self) -> dict[Unit, int]:
        """Each unit's place in the next step's forward passes, if they are like this step's."""
        units, used = self._inventory.units, list[Unit]()
        for subject, declared in self._forwards:
            used += [*units_in(self.learned.get(subject, ()), units), *declared]
        return {unit: place for place, unit in enumerate(dict.fromkeys([*used, *units]))}

    def propose_forward(self, subject: str, units: Sequence[Unit]) -> list[Entry] | None:
        """None if all of them are here already."""
        missing: list[Entry] = [Gather(unit.index) for unit in units if not _is_resident(unit)]
        return self.learned.get(subject, missing) if missing else None

    def propose_backward(self) -> tuple[str, list[Entry]]:
        """Its subject and its schedule."""
        forwards = ", ".join(forward.subject for forward in self._forwards)
        subject = f"backward pass {self._backwards} after optimizer {self._optimizer} and {forwards}"
        schedule, units = self.learned.get(subject) or self._guess_backward(), self._inventory.units
        if self._in_this_step + 1 < self.in_a_step.get(self._optimizer, 0):
            schedule = [e for e in schedule if not (isinstance(e, Reduce) and units[e.unit].keeps_gradients)]
        return subject, schedule

    def forget(self) -> None:
        """The units or their placements have changed."""
        self.learned.clear()
        self._forwards = [forward for forward in self._forwards if set(forward.units) <= set(self._inventory.units)]

    def state(self) -> dict[str, Any]:
        schedules = {subject: list(map(list, entries)) for subject, entries in self.learned.items()}
        return {"schedules": schedules, "optimizer": self._optimizer}

    def restore(self, schedules: Mapping[str, list[list[int]]], optimizer: int) -> None:
        self.learned = {subject: entries_from(lists) for subject, lists in schedules.items()}
        self._optimizer = optimizer

    def _guess_backward(self) -> list[Entry]:
        """The forwards in reverse. Each unit is reduced where they first used it."""
        if self._backwards > 1:
            return []
        units = self._inventory.units
        schedule: list[Entry] = []
        paged = 0  # the uses so far of units that come and go
        for subject, declared in reversed(self._forwards or [_Forward("", units)]):
            used = _with_the_ungathered(units_in(self.learned.get(subject, ()), units), declared)
            first_use = {unit: place for place, unit in reversed(list(enumerate(used)))}
            for place, unit in reversed(list(enumerate(used))):
                lingers = paged < LIMITS.resident_units and unit.placement.prefetch
                paged += not (unit.stays_whole or unit.pins)
                still_here = _is_resident(unit) and (lingers or unit.stays_whole or unit.pins)
                if not still_here:
                    schedule.append(Gather(unit.index))
                bits = [weight.bit for weight in unit.weights if weight.parameter.requires_grad]
                if bits and first_use[unit] == place and self._stage.reduces_in_backward:
                    schedule.append(Reduce(unit.index, len(bits), sum(bits)))
        return schedule


def _with_the_ungathered(gathered: Sequence[Unit], declared: Sequence[Unit]) -> list[Unit]:
    """A forward pass's units in their order, given those that it gathered.

    One that stays whole is taken to be used where it is declared. Any other was not used, and goes first, so that its
    reduction comes last and holds up no other.
    """
    seen, unused, run = set(gathered), list[Unit](), list[Unit]()
    preceding: dict[Unit, list[Unit]] = {}
    for unit in declared:
        if unit not in seen:
            (run if unit.stays_whole or unit.pins or not gathered else unused).append(unit)
        elif unit not in preceding:
            preceding[unit], run = run, []
    return [*unused, *(each for unit in gathered for each in (*preceding.pop(unit, ()), unit)), *run]


def _is_resident(unit: Unit) -> bool:
    return unit.stays_whole or all(store.whole is not None for store in unit.stores)
