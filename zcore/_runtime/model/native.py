"""Keeps weights resident for native code, which reads their memory without going through an operator."""

import bisect
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zcore._runtime.exchange.passes import Passes
from zcore._runtime.model.refusals import refuse_recording
from zcore._runtime.storage.sources import Source
from zcore._runtime.tensor.paged import PagedTensor
from zcore._runtime.training.graph import tensors_of
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.teams import EngineTeam
from zcore._runtime.training.world import as_divided
from zcore._torch.autograd import current_node, is_custom, next_node_number, node_number, saved_by
from zcore._torch.dynamo import uncompiled

_RECENT = 3  # nodes that may be made between looking a weight up and the C++ Function that takes it
_when = operator.itemgetter(0)


class NativeReads:
    """In forward, a weight is paged in when a module looks it up; in backward, before a custom Function runs."""

    def __init__(self, passes: Passes, pager: Pager, teams: Mapping[str, EngineTeam]) -> None:
        self._passes, self._pager, self._teams = passes, pager, teams
        self._lookups: list[tuple[int, Source]] | None = None

    def begin(self, units_may_leave: bool) -> None:
        self._lookups = [] if units_may_leave and torch.is_grad_enabled() else None

    @uncompiled
    def look_up(self, parameter: PagedTensor) -> torch.Tensor:
        """This is where a forward pass gathers most of its units, just before their first operator.

        Returns what the module is to compute with: the parameter, or a divided tensor if an axis cuts it.
        """
        if self._passes.running():
            weight = parameter._zcore_weight
            source = parameter._zcore_source if weight is None else weight.data.part
            self._pager.expose(source)
            if self._lookups is not None and self._passes.leads():
                self._lookups.append((next_node_number(), source))
            if weight is not None and weight.axis is not None and (team := self._teams[weight.axis]).may_divide():
                return as_divided(weight, team)
        else:
            refuse_recording()  # a traced method may use a weight without calling any module
        return parameter

    def end(self, nodes: Callable[[], Sequence[Any]]) -> None:
        lookups, self._lookups = self._lookups, None
        if lookups is None:
            return
        custom = set(filter(is_custom, set(map(type, nodes()))))
        for node in [node for node in nodes() if type(node) in custom] if custom else ():
            number = node_number(node)
            start, stop = (bisect.bisect(lookups, n, key=_when) for n in (number - _RECENT - 1, number))
            node.register_prehook(
                functools.partial(_expose_saved, self._pager, [source for _, source in lookups[start:stop]])
            )


def _expose_saved(pager: Pager, looked_up: list[Source], grads: object) -> None:
    """Page in what the running Function saved. If C++ or a hook hides that, go by what was looked up for it."""
    node = current_node()
    sources = looked_up = [*looked_up, *(copy for source in looked_up for copy in source.copies or ())]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        saved = saved_by(node)
        kept = tensors_of([saved, vars(node)], depth=3, objects=False)
        visible = all(each is None or isinstance(each, torch.Tensor) for each in saved)
        sources = [t._zcore_source for t in kept if isinstance(t, PagedTensor)] + ([] if visible else looked_up)
    for source in sources:
        pager.expose(source)


class ParameterTable(dict[str, Any]):
    """A module's table of parameters, which reports lookups and changes."""

    def __init__(self, parameters: Mapping[str, Any], reads: NativeReads, on_change: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._reads, self._on_change = reads, on_change

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        return self._reads.look_up(parameter) if isinstance(parameter, PagedTensor) else parameter

    def __setitem__(self, name: str, parameter: Any) -> None:
        if parameter is not self.get(name):
            self._on_change()
        super().__setitem__(name, parameter)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())
