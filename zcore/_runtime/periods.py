"""Follows control into and out of the units' modules, for a watcher and for units that are not prefetched."""

import functools
from typing import TYPE_CHECKING, Any

import attrs
import torch

from zcore import _torch_private as private
from zcore._runtime.gate import access
from zcore._runtime.graph import tensors_of
from zcore._runtime.units import Unit
from zcore._strategies.placement import Period

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime


@attrs.define(eq=False)
class _Visit:
    module: object
    name: str
    unit: Unit
    first_node: int
    backward: int = -1
    """The last backward that came this way."""


class Periods:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.gate, self.followed = runtime.gate, False
        self._open: list[_Visit] = []
        self._latest: tuple[_Visit, int] | None = None

    def begin_forward(self) -> None:
        runtime = self._runtime
        self.followed = runtime.placer.watcher is not None or not all(u.placement.prefetch for u in runtime.units)
        self._open, self._latest = [], None
        runtime.placer.interceptor.update()

    def enter(self, module: object, name: str, unit: Unit) -> None:
        if all(visit.unit is not unit for visit in self._open):
            self._open.append(_Visit(module, name, unit, private.next_node_number()))
            self._start(self._open[-1])
            for store in () if unit.placement.prefetch or unit.always_whole else unit.stores[:1]:
                store.read()

    def leave(self, module: object, output: object) -> None:
        if self._open and self._open[-1].module is module:
            visit = self._open.pop()
            for node in {tensor.grad_fn for tensor in tensors_of(output, depth=4)} - {None}:
                if private.node_number(node) >= visit.first_node:
                    self._visits_at(node).insert(0, visit)  # backward enters the outer module first

    def _visits_at(self, node: Any) -> list[_Visit]:
        if self not in node.metadata:
            node.register_prehook(functools.partial(self._come_back, node.metadata.setdefault(self, [])))
        return node.metadata[self]

    @torch.compiler.disable
    def _come_back(self, visits: list[_Visit], gradients: object) -> None:
        for visit in visits:
            if visit.backward != private.backward_number():
                visit.backward = private.backward_number()
                self._start(visit)

    @access("a pass")
    def _start(self, visit: _Visit) -> None:
        runtime, latest, self._latest = self._runtime, self._latest, (visit, private.backward_number())
        before = latest[0] if latest and latest[1] == self._latest[1] else visit
        if before.unit is visit.unit and before.module is not visit.module:
            return  # a unit may be a run of modules
        running = {each.unit for each in self._open if each is not visit}
        runtime.pager.release(lambda unit: not unit.placement.prefetch and unit not in running)
        if (watcher := runtime.placer.watcher) is not None and not runtime.party.closed:
            watcher.enter(Period(unit=visit.unit.index, module=visit.name, backward=private.in_backward()))
