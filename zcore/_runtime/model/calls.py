"""Follows a prepared model's calls. The outermost call of any of its modules is a forward pass."""

import functools
import itertools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch

from zcore._kernel.settings import Settings
from zcore._runtime.control.gate import Gate, access, mutation
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.model.graph_hooks import GraphHooks
from zcore._runtime.model.mixed_dtypes import explain_mixed_dtypes
from zcore._runtime.model.native import NativeReads
from zcore._runtime.model.precision import cast_inputs
from zcore._runtime.model.wrappers import Hook, Unhook, WrappedMethod
from zcore._runtime.storage.units import Unit
from zcore._runtime.tensor.formats import weights_behind
from zcore._runtime.tensor.paged import weight_of
from zcore._runtime.training.activations import Activations
from zcore._runtime.training.batches import SharedBatches
from zcore._runtime.training.graph import nodes_behind
from zcore._runtime.training.periods import Periods
from zcore._torch.autocast import call_under_autocast
from zcore._torch.autograd import in_backward, next_node_number
from zcore._torch.dynamo import uncompiled
from zcore._torch.frames import frame_above, is_running
from zcore._torch.modules import parameters_of


class ForwardPass:
    """Begins and ends one model's forward passes."""

    def __init__(
        self,
        gate: Gate,
        passes: Passes,
        periods: Periods,
        activations: Activations,
        batches: SharedBatches,
        native: NativeReads,
        graph_hooks: GraphHooks,
        check: Callable[[torch.nn.Module], None],
    ) -> None:
        """`check` is given the module that is being called, and raises if the model is not fit to run."""
        self._gate, self.passes, self.periods, self.activations = gate, passes, periods, activations
        self._native, self._graph_hooks, self._check = native, graph_hooks, check
        self.batches = batches
        self.outermost: object = None
        """The call that the open pass is."""
        self._first_node = 0

    def contains(self, call: "ModuleCalls") -> bool:
        """Whether a call is nested in this thread's open pass.

        Ctrl-C skips torch's hook at the end of a call, so a pass that seems open may be over.
        """
        passes = self.passes
        return passes.in_forward and passes.leads() and self.outermost is not call and is_running(passes.caller)

    @mutation("a forward pass")
    def begin(self, call: "ModuleCalls", inputs: tuple[Any, Any], caller: FrameType) -> bool:
        """Returns False if this thread is a bystander."""
        leads = self.passes.take_the_lead(wanted=torch.is_grad_enabled())
        self._check(call.module)
        if leads:
            if self.batches.teams:
                self.batches.begin_forward(call.name, call.module.training, *inputs)
            self.activations.begin_forward(call.module, inputs)
            self.periods.begin_forward()
            self.passes.begin_forward(call.name, call.units(), call.module.training, caller)
            self.outermost = call
            self._native.begin(self.periods.units_may_leave())
            self._first_node = next_node_number()
        return leads

    def end(self, call: "ModuleCalls", output: Any) -> Any:
        """Returns what the caller gets."""
        try:
            return self.batches.for_the_caller(output) if self.batches.teams else output
        finally:
            self._end(call, output)

    @access("a forward pass")
    def _end(self, call: "ModuleCalls", output: Any) -> None:
        self.outermost = None
        self.activations.end_forward()
        self.periods.end_forward()
        error = sys.exception() if output is None else None
        self.passes.end_forward(failed=isinstance(error, torch.OutOfMemoryError))
        if isinstance(error, RuntimeError):
            explain_mixed_dtypes(error, call.module)
        nodes = functools.cache(functools.partial(nodes_behind, output, self._first_node))
        self._native.end(nodes)
        if torch.is_grad_enabled():
            self._graph_hooks.attach(nodes, call.units())

    def was_refused(self) -> bool:
        """Whether this thread's call came in the middle of the engine's own work. Any open pass is then another's."""
        return self._gate.is_busy_here()


class ModuleCalls:
    """The hooks on one module that has weights, of its own or in its children."""

    def __init__(
        self, forward: ForwardPass, module: torch.nn.Module, path: str, model_name: str, settings: Settings
    ) -> None:
        """`path` is its name in the model, and empty for the model itself."""
        self._forward, self._passes, self._periods = forward, forward.passes, forward.periods
        self._bystanders, self._activations = forward.passes.bystanders, forward.activations
        self.module, self._path = module, path
        self.name = f"{path} of {model_name}" if path else model_name
        self._dtype, self._autocast = settings.low_dtype, settings.autocast_dtype
        self._handles: list[Any] = []
        self._wrapper: WrappedMethod | None = None
        self._units: Sequence[Unit] | None = None
        self._casts = False  # whether its last call was an outer one. Recomputation must do as that did.

    def hook(self) -> None:
        if not self._handles:
            self._handles = [
                self.module.register_forward_pre_hook(Hook(self._enter), prepend=True, with_kwargs=True),
                self.module.register_forward_hook(Hook(self._leave), always_call=True),
            ]
            vars(self.module)["_zcore_unhook"] = Unhook(self.module)
            if self._autocast is not None:
                self._wrapper = vars(self.module)["forward"] = WrappedMethod(self.module.forward, self._in_forward)

    def unhook(self) -> None:
        attributes = vars(self.module)
        if self._wrapper is not None and attributes.get("forward") is self._wrapper:
            attributes["forward"] = attributes["forward"].__wrapped__
        while self._handles:
            self._handles.pop().remove()

    def units(self) -> Sequence[Unit]:
        if self._units is None:
            self._units = units_of(self.module)
        return self._units

    def forget_units(self) -> None:
        self._units = None

    def around(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """What the hooks do, for a module that must have none."""
        args, kwargs = Hook(self._enter)(self.module, args, kwargs) or (args, kwargs)
        output = None
        try:
            return (output := self._autocasting(call, args, kwargs))
        finally:
            self._leave(self.module, args, output)

    def _enter(self, module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        passes = self._passes
        if in_backward():
            passes.for_gradients()  # before reentrant checkpointing starts a backward of its own
        elif self._forward.contains(self):
            self._casts = not self._path
        elif self._bystanders.here.outermost is None and self._forward.begin(self, (args, kwargs), frame_above(2)):
            self._casts = True
            if self._forward.batches.teams:
                args, kwargs = self._forward.batches.with_whole_gradients(args, kwargs)
        else:
            if self._bystanders.here.outermost is None:
                self._bystanders.enter(self)
            return cast_inputs(self._dtype, args, kwargs) if self._is_outer_for_a_bystander() else None
        if self._activations.followed and not in_backward():
            self._activations.enter(module)
        if self._periods.followed and (unit := self._own_unit()) is not None:
            self._periods.enter(self, self._path, unit)
        return cast_inputs(self._dtype, args, kwargs) if self._casts else None

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> Any:
        if self._bystanders.here.outermost is not None:
            if self._bystanders.here.outermost is self:
                self._bystanders.leave()
        elif not self._forward.was_refused():
            if self._activations.followed and not in_backward():
                self._activations.leave(module, output)
            if self._periods.followed:
                self._periods.leave(self, output)
            if self._forward.outermost is self and self._passes.leads():
                return self._forward.end(self, output)
        return None

    def _in_forward(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The user may compile the wrapped `forward`. The module is then unhooked, and `around` does this work."""
        return self._autocasting(forward, args, kwargs) if self._handles else forward(*args, **kwargs)

    def _autocasting(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Not for an inner call, which may be in a region where the model has turned autocast off."""
        if self._autocast is None or not self._starts_autocast():
            return forward(*args, **kwargs)
        # All threads share autocast's cache, so a bystander's casts from before a step would be trained on.
        caches = self._bystanders.here.outermost is None
        return call_under_autocast(self._passes.device.type, self._autocast, caches, forward, args, kwargs)

    @uncompiled
    def _starts_autocast(self) -> bool:
        if self._bystanders.here.outermost is not None:
            return self._is_outer_for_a_bystander()
        return self._casts or not self._passes.running()

    def _is_outer_for_a_bystander(self) -> bool:
        return self._bystanders.here.outermost is self or not self._path

    def _own_unit(self) -> Unit | None:
        """The unit that entering this module starts to use: that of its own weights, or its only one."""
        if (weight := next(filter(None, map(weight_of, parameters_of(self.module).values())), None)) is not None:
            return weight.unit
        units = self.units()
        return units[0] if len(units) == 1 or (units and not self._handles) else None  # compiled code runs as one


def units_of(module: torch.nn.Module) -> list[Unit]:
    """A module's units in the order of their definition. One that holds a tied weight appears each time."""
    weights = weights_behind(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return [unit for unit, _ in itertools.groupby(weight.unit for weight in weights)]
