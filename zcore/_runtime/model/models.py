"""The models that an engine has prepared. It keeps each one's hooks in step with what the user does to it."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.settings import Settings
from zcore._runtime.control.gate import Gate
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.messages import RELEASED, UNFILLED, Warnings
from zcore._runtime.model.calls import ForwardPass, ModuleCalls
from zcore._runtime.model.compiled import wrap_compiled
from zcore._runtime.model.graph_hooks import GraphHooks
from zcore._runtime.model.late_precision import LatePrecision
from zcore._runtime.model.looping import LoopingMethods
from zcore._runtime.model.native import NativeReads, ParameterTable
from zcore._runtime.model.precision import named_by
from zcore._runtime.model.refusals import check_tools
from zcore._runtime.model.state_dict import StateDicts
from zcore._runtime.tensor.paged import weight_of
from zcore._runtime.training.activations import Activations
from zcore._runtime.training.batches import SharedBatches
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.periods import Periods
from zcore._runtime.training.teams import EngineTeam
from zcore._torch.dynamo import compiled_entry
from zcore._torch.modules import parameters_of, replace_parameters, structure_of
from zcore._torch.tensors import version_of


@attrs.define(eq=False)
class PreparedModels:
    """It keeps them alive until they are released."""

    _gate: Gate
    _passes: Passes
    _history: History
    _pager: Pager
    _periods: Periods
    _teams: Mapping[str, EngineTeam]
    _batches: SharedBatches
    _activations: Activations
    _graph_hooks: GraphHooks
    _state_dicts: StateDicts
    _precision: LatePrecision
    _looping: LoopingMethods
    _warnings: Warnings
    by_model: dict[torch.nn.Module, "PreparedModel"]
    _numbers: Iterator[int] = attrs.field(factory=itertools.count, init=False)  # a release frees none of them

    def __contains__(self, model: object) -> bool:
        return model in self.by_model

    def follow(self, model: torch.nn.Module, unfilled: Sequence[torch.Tensor]) -> None:
        """Hook a model that has just been sharded. `unfilled` has its buffers that came from the meta device."""
        if model not in self.by_model:
            native, name = NativeReads(self._passes, self._pager, self._teams), f"model {next(self._numbers)}"
            forward = functools.partial(
                ForwardPass,
                self._gate, self._passes, self._periods, self._activations, self._batches, native, self._graph_hooks,
            )  # fmt: skip
            settings = self._precision.settings
            self.by_model[model] = PreparedModel(
                model, name, unfilled, forward, native, self._state_dicts, self._history, settings, self._warnings
            )
        self.by_model[model].refresh()
        self._looping.wrap(model)
        self._activations.prepared(model)

    def forget(self, model: torch.nn.Module) -> None:
        """It has been released. Modules that it shares with another model go on working."""
        prepared = self.by_model.pop(model)
        prepared.release(staying={module for other in self.by_model for module in other.modules()})

    def is_unfilled(self, buffer: torch.Tensor) -> bool:
        return any(prepared.is_unfilled(buffer) for prepared in self.by_model.values())

    def warn_of_idle_patterns(self) -> None:
        for pattern in self._precision.settings.keep_fp32:
            if not any(named_by(model, [pattern]) for model in self.by_model):
                self._warnings.once(
                    ("keep_fp32", pattern), f'The pattern "{pattern}" in keep_fp32 matches no parameter.'
                )


class PreparedModel:
    """Notices modules and parameters that are compiled, added or replaced after `prepare`."""

    def __init__(
        self,
        model: torch.nn.Module,
        name: str,
        unfilled: Sequence[torch.Tensor],
        make_forward: Callable[[Callable[[torch.nn.Module], None]], ForwardPass],
        native: NativeReads,
        state_dicts: StateDicts,
        history: History,
        settings: Settings,
        warnings: Warnings,
    ) -> None:
        self._model, self.name, self._native, self._state_dicts = model, name, native, state_dicts
        self._history, self._settings, self._warnings = history, settings, warnings
        self._forward = make_forward(self._before_forward)
        self._released = False
        self._unfilled = {buffer: version_of(buffer) for buffer in unfilled}  # until they are written
        self._calls: dict[torch.nn.Module, ModuleCalls] = {}
        self._structure: dict[torch.nn.Module, object] = {}  # as `refresh` found it
        self._parameters_changed = False
        self._unprepared: str | None = None  # a trainable parameter that has been added
        self._checked_at = -1  # the step

    def refresh(self) -> None:
        """Hook the modules as they are now."""
        for calls in self._calls.values():
            calls.forget_units()
        self._unprepared = None
        inside_compiled: set[torch.nn.Module] = set()
        for path, module in self._model.named_modules():
            for name, parameter in module.named_parameters(path, recurse=False):
                is_trained = isinstance(parameter, torch.nn.Parameter) and parameter.requires_grad
                if is_trained and weight_of(parameter) is None:
                    self._unprepared = name
            if next(module.parameters(), None) is None:
                continue
            calls = self._calls.get(module) or self._take_on(module, path)
            if not isinstance(table := parameters_of(module), ParameterTable):
                replace_parameters(module, ParameterTable(table, self._native, self._note_change))
            if path and module not in inside_compiled and (entry := compiled_entry(module)):
                wrap_compiled(module, entry, calls.around, self._warnings)
                inside_compiled.update(module.modules())
            if module in inside_compiled:
                calls.unhook()
            else:
                calls.hook()
        self._structure = {module: structure_of(module) for module in self._model.modules()}
        self._parameters_changed = False

    def is_unfilled(self, buffer: torch.Tensor) -> bool:
        return buffer in self._unfilled and self._unfilled[buffer] == version_of(buffer)

    def release(self, staying: Collection[torch.nn.Module]) -> None:
        """The hooks on its other modules remain, to say that it has been released."""
        self._released = True
        for module, calls in self._calls.items():
            if module in staying:
                calls.unhook()

    def _take_on(self, module: torch.nn.Module, path: str) -> ModuleCalls:
        self._calls[module] = ModuleCalls(self._forward, module, path, self.name, self._settings)
        self._state_dicts.hook(module, is_root=not path)
        return self._calls[module]

    def _note_change(self) -> None:
        self._parameters_changed = True

    def _before_forward(self, module: torch.nn.Module) -> None:
        if self._released:
            raise ZcoreError(RELEASED)
        check_tools(self._warnings)
        # A compiled module is running already, so it is too late to take its hooks away.
        if self._forward.passes.leads() and (module is self._model or not compiled_entry(module)):
            self._require_buffers()
            self._check_structure(always=module is self._model)

    def _require_buffers(self) -> None:
        for name, buffer in self._model.named_buffers() if self._unfilled else ():
            if self.is_unfilled(buffer):
                raise ZcoreError(f"The buffer {name} {UNFILLED}")
        self._unfilled.clear()

    def _check_structure(self, always: bool) -> None:
        """A loop may call blocks one by one, so unless it is asked to, it looks only once in a step."""
        due, self._checked_at = always or self._checked_at != self._history.steps, self._history.steps
        if due:
            self._state_dicts.require_unwritten()
        if self._parameters_changed or (due and any(structure_of(m) != was for m, was in self._structure.items())):
            self.refresh()
        if self._unprepared and torch.is_grad_enabled():
            self._parameters_changed = True
            raise ZcoreError(
                f"{self._unprepared} was added or replaced after prepare, so the ranks would each train their own. "
                "Call engine.prepare(model) again."
            )
