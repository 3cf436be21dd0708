"""Keeps weights resident for native code, which reads their memory without going through an operator."""

import bisect
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._runtime.graph import tensors_of
from zcore._runtime.runtime import Runtime
from zcore._tensors.paged import PagedTensor
from zcore._tensors.store import Source

_RECENT = 3  # nodes that may be made between looking a weight up and the C++ Function that takes it


class NativeReads:
    """In forward, a weight is paged in when a module looks it up; in backward, before a custom Function runs."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.changed = False  # whether a parameter has been set since the model was last looked over
        self._lookups: list[tuple[int, Source]] | None = None

    def begin(self) -> None:
        runtime = self._runtime
        may_leave = runtime.placer.watcher is not None or not all(unit.always_whole for unit in runtime.units)
        self._lookups = [] if torch.is_grad_enabled() and runtime.settings.stage == 3 and may_leave else None

    @private.uncompiled
    def look_up(self, parameter: PagedTensor) -> None:
        passes, weight = self._runtime.passes, parameter._zcore_weight
        if passes.running():
            source = parameter._zcore_source if weight is None else weight.data
            source = getattr(source, "part", source)
            source.hand_out()
            if self._lookups is not None and passes.leads():
                self._lookups.append((private.next_node_number(), source))

    def end(self, nodes: Callable[[], Sequence[Any]]) -> None:
        lookups, self._lookups = self._lookups, None
        if lookups is None:
            return
        custom = set(filter(private.is_custom, set(map(type, nodes()))))
        for node in [node for node in nodes() if type(node) in custom] if custom else ():
            number = private.node_number(node)
            start, stop = (bisect.bisect(lookups, n, key=_when) for n in (number - _RECENT - 1, number))
            node.register_prehook(functools.partial(_hand_out, [source for _, source in lookups[start:stop]]))


_when = operator.itemgetter(0)


def _hand_out(looked_up: list[Source], grads: object) -> None:
    """Page in what the running Function saved. If C++ or a hook hides that, go by what was looked up for it."""
    node = private.current_node()
    sources = looked_up = [*looked_up, *(copy for source in looked_up for copy in source.copies or ())]
    if isinstance(node, torch.autograd.function.BackwardCFunction):
        saved = private.saved_by(node)
        kept = tensors_of([saved, vars(node)], depth=3, objects=False)
        visible = all(each is None or isinstance(each, torch.Tensor) for each in saved)
        sources = [t._zcore_source for t in kept if isinstance(t, PagedTensor)] + ([] if visible else looked_up)
    for source in sources:
        source.hand_out()


class ParameterTable(dict[str, Any]):
    """A module's table of parameters, which reports lookups and changes."""

    def __init__(self, parameters: Mapping[str, Any], reads: NativeReads) -> None:
        super().__init__(parameters)
        self._reads = reads

    def __getitem__(self, name: str) -> Any:
        parameter = dict.__getitem__(self, name)
        if isinstance(parameter, PagedTensor):
            self._reads.look_up(parameter)
        return parameter

    def __setitem__(self, name: str, parameter: Any) -> None:
        self._reads.changed |= parameter is not self.get(name)
        super().__setitem__(name, parameter)

    def __reduce__(self) -> Any:
        return dict, (), None, None, iter(self.items())
