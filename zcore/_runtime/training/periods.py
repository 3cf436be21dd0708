"""Follows control into and out of the units' modules, for a watcher and for units that are not prefetched."""

import functools
from typing import Any

import attrs
import torch

from zcore._kernel.placement import Period
from zcore._runtime.control.gate import Gate, access
from zcore._runtime.control.health import Health
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.storage.units import Gathering, Inventory, Unit
from zcore._runtime.training.graph import tensors_of
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.placer import Placer
from zcore._torch.autograd import backward_number, in_backward, next_node_number, node_number


@attrs.define(eq=False)
class _Visit:
    """One call of a module that starts to use a unit."""

    module: object
    name: str
    unit: Unit
    first_node: int
    backward: int = -1
    """The last backward that came this way."""


class Periods:
    """Forward is followed through module hooks, and backward through hooks on the nodes of each module's output."""

    def __init__(
        self, gate: Gate, health: Health, inventory: Inventory, residency: Residency, pager: Pager, placer: Placer
    ) -> None:
        self._gate, self._health, self._inventory = gate, health, inventory
        self._residency, self._pager = residency, pager
        self._watcher, self._interceptor = placer.watcher, placer.interceptor
        self.followed = False
        """Whether `enter` and `leave` need be called in this pass."""
        self._open: list[_Visit] = []
        self._latest: tuple[_Visit, int] | None = None

    def begin_forward(self) -> None:
        self.followed = self._watcher is not None or not all(unit.placement.prefetch for unit in self._inventory.units)
        self._open, self._latest = [], None
        self._interceptor.rest()

    def end_forward(self) -> None:
        self._interceptor.wake()

    def units_may_leave(self) -> bool:
        """Whether any unit might be let go between a forward and its backward."""
        kinds = {unit.gathering for unit in self._inventory.units}
        return Gathering.ON_DEMAND in kinds or (Gathering.KEPT in kinds and self._watcher is not None)

    def enter(self, module: object, name: str, unit: Unit) -> None:
        if all(visit.unit is not unit for visit in self._open):
            self._open.append(_Visit(module, name, unit, next_node_number()))
            self._start(self._open[-1])
            for store in () if unit.placement.prefetch or unit.stays_whole else unit.stores[:1]:
                self._pager.read(store)

    def leave(self, module: object, output: object) -> None:
        if self._open and self._open[-1].module is module:
            visit = self._open.pop()
            for node in {tensor.grad_fn for tensor in tensors_of(output, depth=4)} - {None}:
                if node_number(node) >= visit.first_node:
                    self._visits_at(node).insert(0, visit)  # backward enters the outer module first

    def _visits_at(self, node: Any) -> list[_Visit]:
        if self not in node.metadata:
            node.register_prehook(functools.partial(self._come_back, node.metadata.setdefault(self, [])))
        return node.metadata[self]

    @torch.compiler.disable
    def _come_back(self, visits: list[_Visit], gradients: object) -> None:
        for visit in visits:
            if visit.backward != backward_number():
                visit.backward = backward_number()
                self._start(visit)

    @access("a pass")
    def _start(self, visit: _Visit) -> None:
        latest, self._latest = self._latest, (visit, backward_number())
        before = latest[0] if latest and latest[1] == self._latest[1] else visit
        if before.unit is visit.unit and before.module is not visit.module:
            return  # a unit may be a run of modules
        running = {each.unit for each in self._open if each is not visit}
        self._residency.release(lambda unit: not unit.placement.prefetch and unit not in running)
        if self._watcher is not None and not self._health.closed:
            self._watcher.enter(Period(unit=visit.unit.index, module=visit.name, backward=in_backward()))
