"""Measures what a model needs besides its weights, with no engine."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private
from zcore_gemini._absent import AbsentTensor, Weight
from zcore_gemini._meters import LiveBytes, meter_for


@attrs.define(eq=False)
class _Visit:
    """One call of a module that has weights of its own."""

    unit: int
    name: str
    weights: list[Weight]
    first_node: int = attrs.Factory(private.next_node_number)
    came_back: bool = False


class _Counting(private.TorchDispatchMode):
    """Shows a meter the result of every operator."""

    def __init__(self, meter: LiveBytes) -> None:
        super().__init__()
        self._meter, self.paused = meter, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if not self.paused and not isinstance(result, AbsentTensor):
            self._meter.note_result(op, result)
        return result


class RuntimeMemTracer:
    """Call it as the model, then `backward(loss)`. Only the running module's weights are on the device.

    It computes as `model.to(device, dtype)` would. The gradients are added to the model's own parameters, and
    nothing else about the model changes.
    """

    def __init__(
        self, model: torch.nn.Module, dtype: torch.dtype | None = None, device: torch.device | str | None = None
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise zcore.ZcoreError(f"RuntimeMemTracer takes a torch.nn.Module, not a {type(model).__name__}.")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise zcore.ZcoreError(f"dtype={dtype!r} is not valid. Use a floating-point dtype such as torch.half.")
        self.periods: list[zcore.Period] = []
        """Those of the latest call and its backward. Each module that has weights of its own is a unit."""
        self._model, self._dtype, self._device = model, dtype, _choose(device)
        self._needs: list[int] = []
        self._stand_ins: dict[torch.Tensor, torch.Tensor] = {}
        self._weights: dict[torch.Tensor, Weight] = {}
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each of the model's, and what replaces it
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._open: list[_Visit] = []
        self._loaded: list[Weight] = []
        self._held = self._others = self._last_node = 0
        self._awaits_backward = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        with self._tracing():
            args, kwargs = private.tree_map_only(torch.Tensor, self._input, (args, kwargs))
            output = self._model(*args, **kwargs)
        self._last_node, self._awaits_backward = private.next_node_number(), True
        return output

    def backward(self, loss: torch.Tensor) -> None:
        if not self._awaits_backward:
            raise zcore.ZcoreError("There is no forward pass to go back through. Call the tracer as the model first.")
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise zcore.ZcoreError("backward takes one number that needs a gradient, such as output.mean().")
        self._awaits_backward = False
        self._count_the_loss(loss)
        try:
            with self._tracing():
                loss.backward()
        finally:
            self._stand_ins, self._weights, self._tables = {}, {}, []
            while self._attributes:  # modules keep weights and results there, as an LSTM does
                table, before = self._attributes.pop()
                table.update({key: value for key, value in before.items() if private.tensors_in(table.get(key))})

    def non_model_data_list(self) -> list[int]:
        """Each period's peak in bytes, less the weights and buffers that were on the device at its start."""
        return list(self._needs)

    def _begin(self) -> None:
        self.periods, self._needs, self._awaits_backward = [], [], False
        self._stand_ins, self._weights, self._tables = {}, {}, []
        self._attributes = [(vars(module), dict(vars(module))) for module in self._model.modules()]
        self._meter = meter_for(self._device)
        self._counting = _Counting(self._meter) if isinstance(self._meter, LiveBytes) else None
        for name, parameter in self._model.named_parameters():
            if parameter.is_meta or type(parameter.data) is not torch.Tensor or torch.nn.parameter.is_lazy(parameter):
                raise zcore.ZcoreError(
                    f"The tracer computes on real weights, and {name} has none of its own. Give it a plain model, "
                    "not one that is prepared, lazy or on the meta device."
                )
            weight = self._weights[parameter] = Weight(parameter, self._dtype_of(parameter), self._device, self._note)
            stand_in = private.standing_for(parameter, AbsentTensor.of(weight, weight.layout))
            if parameter.requires_grad:
                stand_in.register_post_accumulate_grad_hook(functools.partial(_hand_over, parameter, self._counting))
            self._stand_ins[parameter] = stand_in
        for buffer in self._model.buffers():
            self._stand_ins[buffer] = buffer.to(self._device, self._dtype_of(buffer), copy=True)
        for module in self._model.modules():
            for table in private.tables_of(module):
                self._tables.append((table, {key: self._stand_ins.get(value) for key, value in table.items()}))
        self._others = self._held = self._meter.used()
        self._meter.reset_peak()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """The model is changed only in here. Backward needs it too, since checkpointing runs modules again."""
        with contextlib.ExitStack() as stack:
            for table, replacement in self._tables:
                _exchange(table, replacement)
                stack.callback(_exchange, table, replacement)
            owners = [(name, m) for name, m in self._model.named_modules() if self._own_weights(m)]
            for unit, (name, module) in enumerate(owners):
                enter = functools.partial(self._enter, unit, name)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            stack.callback(self._finish)
            stack.enter_context(self._counting or contextlib.nullcontext())
            yield

    def _own_weights(self, module: torch.nn.Module) -> list[Weight]:
        return [each._weight for each in private.tables_of(module)[0].values() if isinstance(each, AbsentTensor)]

    def _enter(self, unit: int, name: str, module: torch.nn.Module, args: Any) -> None:
        visit = _Visit(unit, name, self._own_weights(module))
        self._start(visit)
        self._open.append(visit)
        with self._uncounted():
            for weight in visit.weights:
                weight.load()

    def _leave(self, module: torch.nn.Module, args: Any, output: Any) -> None:
        visit = self._open.pop()
        self._keep_only()
        for node in {tensor.grad_fn for tensor in private.tensors_in(output)}:
            if node is not None and private.node_number(node) >= visit.first_node:
                metadata: Any = node.metadata
                if self not in metadata:
                    node.register_prehook(functools.partial(self._come_back, metadata.setdefault(self, [])))
                metadata[self].insert(0, visit)  # backward enters the outer module first

    def _come_back(self, visits: list[_Visit], gradients: Any) -> None:
        for visit in visits:
            if not visit.came_back:
                visit.came_back = True
                self._start(visit)

    def _start(self, visit: _Visit) -> None:
        self._fold()
        self._keep_only()
        self._held = self._others + sum(w.layout.nbytes for w in self._loaded if w.resident is not None)
        self._meter.reset_peak()
        self.periods.append(zcore.Period(unit=visit.unit, module=visit.name, backward=private.backward_number() >= 0))
        self._needs.append(0)
        self._keep_only(visit)

    def _keep_only(self, *entered: _Visit) -> None:
        """Let go of all weights but those of these modules and of the ones that are still running."""
        self._loaded = list(dict.fromkeys(weight for visit in (*self._open, *entered) for weight in visit.weights))
        wanted = set(self._loaded)
        for weight in self._weights.values():
            weight.wanted = weight in wanted
            weight.resident = weight.resident if weight.wanted else None

    def _fold(self) -> None:
        if self._needs:
            self._needs[-1] = max(self._needs[-1], self._meter.peak() - self._held)

    def _finish(self) -> None:
        self._fold()
        self._open = []
        self._keep_only()

    def _count_the_loss(self, loss: torch.Tensor) -> None:
        """It was computed out of the tracer's sight, but what it keeps for backward is in its graph."""
        self._note(loss)
        nodes: list[Any] = [loss.grad_fn]
        seen = {None}
        while nodes and self._counting:
            node = nodes.pop()
            if node not in seen and private.node_number(node) >= self._last_node:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
                for tensor in private.saved_by(node):
                    if tensor not in self._weights:
                        self._note(tensor)

    def _uncounted(self) -> contextlib.AbstractContextManager[None]:
        return _paused(self._counting)

    def _input(self, tensor: torch.Tensor) -> torch.Tensor:
        moved = tensor.to(self._device, self._dtype_of(tensor))
        self._note(moved)
        return moved

    def _note(self, tensor: torch.Tensor) -> None:
        if isinstance(self._meter, LiveBytes) and not isinstance(tensor, AbsentTensor):
            self._meter.note(tensor)

    def _dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return self._dtype if self._dtype is not None and tensor.is_floating_point() else tensor.dtype


def _hand_over(parameter: torch.Tensor, counting: _Counting | None, stand_in: torch.Tensor) -> None:
    gradient, stand_in.grad = stand_in.grad, None
    if gradient is not None:
        with _paused(counting):  # on the CPU, the copy stands for one that has left the device
            parameter.backward(gradient.to(parameter.device, copy=True).to(parameter.dtype))


@contextlib.contextmanager
def _paused(counting: _Counting | None) -> Iterator[None]:
    if counting is not None:
        counting.paused = True
    try:
        yield
    finally:
        if counting is not None:
            counting.paused = False


def _exchange(table: dict[str, Any], other: dict[str, Any]) -> None:
    before = dict(table)
    for target, values in ((table, other), (other, before)):
        target.clear()
        target.update(values)


def _choose(device: torch.device | str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        return torch.empty(0, device=device or accelerator or "cpu").device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        choices = '"cpu"' if accelerator is None else f'"cpu" or "{accelerator.type}"'
        raise zcore.ZcoreError(f'device="{device}" is not available on this machine. Use {choices}.') from error
