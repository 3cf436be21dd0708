"""Follows a prepared model's calls. The outermost call of any of its modules is a forward pass."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from zcore import _torch_private as private
from zcore._errors import RELEASED, UNFILLED, UNRECORDABLE, ZcoreError
from zcore._model import compiled, state_dict
from zcore._model.native import NativeReads, ParameterTable
from zcore._model.precision import WrappedForward, cast_inputs, in_fp32, is_kept_stock_layer
from zcore._runtime.embeddings import is_large_table, take_rows
from zcore._runtime.gate import access, change
from zcore._runtime.graph import nodes_behind, take_gradients_early
from zcore._runtime.products import is_large_matrix, reuse_memory
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Unit
from zcore._settings import AUTOCAST
from zcore._tensors.paged import PagedTensor

# What Dynamo says when it meets a hook in code that must be one graph.
_UNSEEN = f"zcore compiles blocks that it has seen. Call engine.prepare(model) again. torch.export {UNRECORDABLE}"


class _Nameless(ZcoreError, AttributeError):
    """Only TorchScript insists on a hook's name. To other code, it just has none."""


def _nothing(*arguments: object) -> None:
    return None


class _Hook:
    """In a copy or a pickle of the model, which is a plain model, it does nothing until `_Unhook` removes it."""

    def __init__(self, run: Callable[..., Any]) -> None:
        self._run = run

    @functools.partial(private.uncompiled, reason=_UNSEEN)
    def __call__(self, *arguments: Any) -> Any:
        return self._run(*arguments)

    def __reduce__(self) -> Any:
        return functools.partial, (_nothing,)

    @property
    def __name__(self) -> str:
        raise _Nameless(f"torch.jit.script {UNRECORDABLE}")


class _Unhook:
    """An attribute of a module that is copied after its tables of hooks, and then takes the engine's out of them."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._tables = private.forward_hooks_of(module)

    def __reduce__(self) -> Any:
        return _remove_idle_hooks, self._tables


def _remove_idle_hooks(*tables: dict[int, Any]) -> None:
    for table in tables:
        for key in [key for key, hook in table.items() if getattr(hook, "func", None) is _nothing]:
            del table[key]


class PreparedModel:
    def __init__(self, runtime: Runtime, model: torch.nn.Module, unfilled: Sequence[torch.Tensor]) -> None:
        self.runtime, self.model = runtime, model
        self._unfilled = {buffer: private.version(buffer) for buffer in unfilled}  # until they are written
        self.name = f"model {next(runtime.model_numbers)}"
        self.dtype, self.released = runtime.settings.low_dtype, False
        self.native = NativeReads(runtime)
        self.has_large_table = self.has_large_matrix = False
        self.outermost: ModuleCalls | None = None
        self._calls: dict[torch.nn.Module, ModuleCalls] = {}
        self._modules: list[torch.nn.Module] = []
        self._structure: list[object] = []
        self._unprepared: str | None = None
        self._checked_at = -1

    def refresh(self) -> None:
        """Hook the modules as they are now."""
        for calls in self._calls.values():
            calls.forget_units()
        self._unprepared = None
        named = dict(self.model.named_modules())
        self._modules = list(named.values())
        inside_compiled: set[torch.nn.Module] = set()
        for name, module in named.items():
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter.requires_grad and not _is_weight(parameter) and isinstance(parameter, torch.nn.Parameter):
                    self._unprepared = key
            if next(module.parameters(), None) is None:
                continue
            if module not in self._calls:
                self._calls[module] = ModuleCalls(self, module, name)
                state_dict.hook(module, is_root=module is self.model)
                if self.dtype is not None and is_kept_stock_layer(module):
                    vars(module)["forward"] = WrappedForward(module.forward, in_fp32)
            table = private.parameters_of(module)
            if not isinstance(table, ParameterTable):
                private.replace_parameters(module, ParameterTable(table, self.native))
            if module is not self.model and module not in inside_compiled and (entry := private.compiled_entry(module)):
                compiled.wrap(module, entry, self._calls[module].around)
                inside_compiled.update(module.modules())
            if module in inside_compiled:
                self._calls[module].unhook()
            else:
                self._calls[module].hook()
        self.has_large_table = any(map(is_large_table, self.model.parameters()))
        self.has_large_matrix = any(map(is_large_matrix, self.model.parameters()))
        self._structure = self._read_structure()
        self.native.changed = False

    def check_structure(self, always: bool) -> None:
        """Notice modules and parameters that were compiled, added or replaced. Otherwise, look once in a step."""
        self._require_buffers()
        due, self._checked_at = always or self._checked_at != self.runtime.passes.steps, self.runtime.passes.steps
        if due:
            self.runtime.handed_out.check_all()
        if self.native.changed or (due and self._read_structure() != self._structure):
            self.refresh()
        if self._unprepared and torch.is_grad_enabled():
            name, self.native.changed = self._unprepared, True
            raise ZcoreError(
                f"{name} was added or replaced after prepare, so the ranks would each train their own. "
                "Call engine.prepare(model) again."
            )

    def check_caller(self) -> None:
        """Refuse, or warn of, the tools that a sharded model does not suit."""
        if self.released:
            raise ZcoreError(RELEASED)
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            tool = "torch.jit.trace" if torch.jit.is_tracing() else "torch.export"
            raise ZcoreError(f"{tool} {UNRECORDABLE}")
        if private.inside_ddp():
            self.runtime.warnings.once(
                "DDP",
                "A prepared model is wrapped in DistributedDataParallel, which keeps every gradient whole and reduces "
                "it a second time, so the saving of memory and most of the speed are lost. The engine averages "
                "gradients itself: remove the wrapper. If a Trainer has added it, use zcore_transformers.Trainer.",
            )

    def is_unfilled(self, buffer: torch.Tensor) -> bool:
        return buffer in self._unfilled and self._unfilled[buffer] == private.version(buffer)

    def _require_buffers(self) -> None:
        for name, buffer in self.model.named_buffers() if self._unfilled else ():
            if self.is_unfilled(buffer):
                raise ZcoreError(f"The buffer {name} {UNFILLED}")
        self._unfilled.clear()

    def _read_structure(self) -> list[object]:
        return [private.structure_of(module) for module in self._modules]


class ModuleCalls:
    def __init__(self, model: PreparedModel, module: torch.nn.Module, path: str) -> None:
        self._model, self._module, self._path = model, module, path
        self._name = f"{path} of {model.name}" if path else model.name
        self.gate = model.runtime.gate
        self._handles: list[Any] = []
        self._wrapper: WrappedForward | None = None
        self._units: Sequence[Unit] | None = None
        self._first_node = 0
        self._casts = False  # recomputation must do as the forward pass did

    def hook(self) -> None:
        if not self._handles:
            self._handles = [
                self._module.register_forward_pre_hook(_Hook(self._enter), prepend=True, with_kwargs=True),
                self._module.register_forward_hook(_Hook(self._leave), always_call=True),
            ]
            vars(self._module)["_zcore_unhook"] = _Unhook(self._module)
            if self._model.runtime.settings.precision == AUTOCAST:
                self._wrapper = vars(self._module)["forward"] = WrappedForward(self._module.forward, self._autocasting)

    def unhook(self) -> None:
        attributes = vars(self._module)
        if self._wrapper is not None and attributes.get("forward") is self._wrapper:
            attributes["forward"] = attributes["forward"].__wrapped__
        while self._handles:
            self._handles.pop().remove()

    def forget_units(self) -> None:
        self._units = None

    def around(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What the hooks do, for a module that must have none."""
        args, kwargs = self._enter(self._module, args, kwargs) or (args, kwargs)
        output = None
        try:
            autocasts = self._model.runtime.settings.precision == AUTOCAST
            return (output := self._autocasting(call, args, kwargs) if autocasts else call(*args, **kwargs))
        finally:
            self._leave(self._module, args, output)

    def _autocasting(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Not for an inner call, which may be in a region where the model has turned autocast off."""
        if not self._starts_autocast():
            return forward(*args, **kwargs)
        with torch.autocast(self._model.runtime.device.type, torch.bfloat16):
            return forward(*args, **kwargs)

    @private.uncompiled
    def _starts_autocast(self) -> bool:
        passes = self._model.runtime.passes
        if passes.bystander.outermost is not None:
            return self._is_outer_for_a_bystander()
        return self._casts or not passes.running()

    def _is_outer_for_a_bystander(self) -> bool:
        return self._model.runtime.passes.bystander.outermost is self or self._module is self._model.model

    def _enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        model = self._model
        passes = model.runtime.passes
        if private.in_backward():
            if model.runtime.settings.stage > 1:
                passes.current()  # before reentrant checkpointing starts a backward of its own
        elif passes.in_forward and passes.leads() and model.outermost is not self:
            self._casts = module is model.model
        elif passes.bystander.outermost is not None or not self._begin():
            passes.bystander.outermost = passes.bystander.outermost or self
            return cast_inputs(model.dtype, args, kwargs) if self._is_outer_for_a_bystander() else None
        if model.runtime.periods.followed and (unit := self._own_unit()) is not None:
            model.runtime.periods.enter(self, self._path, unit)
        return cast_inputs(model.dtype, args, kwargs) if self._casts else None

    @change("a forward pass")
    def _begin(self) -> bool:
        """Open a pass, unless this thread is a bystander. A second call means that the last one was interrupted."""
        model, module = self._model, self._module
        passes = model.runtime.passes
        model.check_caller()
        if not passes.take_the_lead(wanted=torch.is_grad_enabled()):
            return False
        # A compiled module is running already, so it is too late to take its hooks away.
        if module is model.model or not private.compiled_entry(module):
            model.check_structure(always=module is model.model)
        self._casts = True
        passes.begin_forward(self._name, self._declared_units(), module.training)
        model.outermost = self
        model.native.begin()
        self._first_node = private.next_node_number()
        return True

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        model = self._model
        passes = model.runtime.passes
        if passes.bystander.outermost is not None:
            passes.bystander.outermost = None if passes.bystander.outermost is self else passes.bystander.outermost
            return
        if self.gate.is_busy_here():
            return  # this call was refused, and the pass that is open belongs to another
        if model.runtime.periods.followed:
            model.runtime.periods.leave(self, output)
        if model.outermost is self and passes.leads():
            self._end(output)

    @access("a forward pass")
    def _end(self, output: Any) -> None:
        model = self._model
        model.outermost = None
        runtime, passes = model.runtime, model.runtime.passes
        passes.end_forward(failed=output is None and isinstance(sys.exception(), torch.OutOfMemoryError))
        nodes = functools.cache(functools.partial(nodes_behind, output, self._first_node))
        model.native.end(nodes)
        if runtime.settings.stage > 1 and torch.is_grad_enabled() and passes.repeats(self._declared_units()):
            take_gradients_early(nodes())
        elif model.has_large_table and torch.is_grad_enabled():
            take_rows(nodes())
        if model.has_large_matrix and not runtime.counts_memory and torch.is_grad_enabled():
            reuse_memory(nodes())

    def _own_unit(self) -> Unit | None:
        """The unit that entering this module starts to use: that of its own weights, or its only one."""
        own = (getattr(p, "_zcore_weight", None) for p in private.parameters_of(self._module).values())
        if (weight := next(filter(None, own), None)) is not None:
            return weight.unit
        units = self._declared_units()
        return units[0] if len(units) == 1 or (units and not self._handles) else None  # compiled code runs as one

    def _declared_units(self) -> Sequence[Unit]:
        if self._units is None:
            self._units = units_of(self._module)
        return self._units


def units_of(module: torch.nn.Module) -> list[Unit]:
    """A module's units in the order of their definition. One that holds a tied weight appears each time."""
    weights = (getattr(p, "_zcore_weight", None) for _, p in module.named_parameters(remove_duplicate=False))
    return [unit for unit, _ in itertools.groupby(weight.unit for weight in weights if weight is not None)]


def _is_weight(parameter: torch.Tensor) -> bool:
    return isinstance(parameter, PagedTensor) and parameter._zcore_weight is not None
