"""The two ways to run a case: plain PyTorch, which is the reference, and zcore."""

import abc
import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

import zcore

_LOW = {"bf16": torch.bfloat16, "fp16": torch.float16}
_Closure = Callable[[], torch.Tensor]
_MakeOptimizer = Callable[[Any], torch.optim.Optimizer]


class Trainer(abc.ABC):
    """What a case's loop calls. `model` and `optimizer` are the case's own."""

    model: Any
    optimizer: Any

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._models: list[Any] = []
        self.dtype = _LOW.get(settings.get("precision", "fp32"), torch.float32)
        """The dtype that the weights compute in."""
        self._observe: Callable[[str, Callable[[], Mapping[str, torch.Tensor]]], None] = lambda kind, read: None

    @abc.abstractmethod
    def add(self, make_model: Callable[[], Any], make_optimizer: _MakeOptimizer) -> tuple[Any, Any]:
        """Build and prepare a further model and its optimizer."""

    @abc.abstractmethod
    def clip(self, max_norm: float) -> torch.Tensor:
        """Clip the model's gradients, and return their norm."""

    def backward(self, loss: torch.Tensor, *, alone: bool = False, **options: Any) -> None:
        """`alone` marks a backward that other ranks may not make. One that all make must follow it."""
        self._observe("loss", lambda: {"loss": loss})
        self._backward(loss, alone, options)

    def step(self, closure: _Closure | None = None, optimizer: Any = None, zero_grad: bool = True) -> Any:
        optimizer = optimizer or self.optimizer
        self._observe("gradient", lambda: {k: p.grad for k, p in self.model.named_parameters() if p.grad is not None})
        result = self._step(optimizer, closure)
        if zero_grad:
            optimizer.zero_grad()
        self._observe("weight", self.weights)
        self._observe("working", self._stale_elements)
        return result

    def weights(self) -> dict[str, torch.Tensor]:
        """Every model's weights and buffers. Trained weights are in fp32."""
        states = [self._state(model) for model in self._models]
        return states[0] | {f"{k} of model {n}": v for n, state in enumerate(states) if n for k, v in state.items()}

    def _stale_elements(self) -> dict[str, torch.Tensor]:
        """Where each low-precision weight is not what its master rounds to."""
        masters, errors = self._state(self.model), {}
        for name, parameter in self.model.named_parameters():
            if parameter.dtype == self.dtype != torch.float32 and name in masters:
                working, master = parameter.detach().cpu().float(), masters[name].detach().cpu().to(self.dtype).float()
                errors[f"weight {name}"] = working != master
        return errors

    def _close(self) -> None:  # noqa: B027
        pass

    def _state(self, model: Any) -> dict[str, torch.Tensor]:
        return dict(model.state_dict())

    @abc.abstractmethod
    def _backward(self, loss: torch.Tensor, alone: bool, options: dict[str, Any]) -> None: ...

    def _step(self, optimizer: Any, closure: _Closure | None) -> Any:
        return optimizer.step() if closure is None else optimizer.step(closure)


class Zcore(Trainer):
    """The run that is under test."""

    def __init__(self, settings: Mapping[str, Any], init: bool) -> None:
        super().__init__(settings)
        self.engine, self._init = zcore.launch(**settings), init

    def add(self, make_model: Callable[[], Any], make_optimizer: _MakeOptimizer) -> tuple[Any, Any]:
        with self.engine.init() if self._init else contextlib.nullcontext():
            self._models.append(make_model())
        return self.engine.prepare(self._models[-1], make_optimizer(self._models[-1]))

    def clip(self, max_norm: float) -> torch.Tensor:
        return self.engine.clip_grad_norm_(self.model, max_norm)

    def _close(self) -> None:
        self.engine.close()

    def _backward(self, loss: torch.Tensor, alone: bool, options: dict[str, Any]) -> None:
        self.engine.backward(loss, **options)


class Plain(Trainer):
    """A whole model on every rank, with gradients averaged by hand.

    Where ranks share batches, each batch is on equally many. So the mean over ranks is that over distinct batches.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._device = settings["device"]

    def add(self, make_model: Callable[[], Any], make_optimizer: _MakeOptimizer) -> tuple[Any, Any]:
        model = make_model()
        for tensor in [*model.parameters(), *model.buffers()]:
            first = [tensor.detach()]
            dist.broadcast_object_list(first, device=torch.device("cpu"))
            tensor.data.copy_(first[0].clone())
        self._models.append(model.to(self._device))
        return model, make_optimizer(model)

    def clip(self, max_norm: float) -> torch.Tensor:
        return torch.nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def _parameters(self) -> list[torch.nn.Parameter]:
        return [parameter for model in self._models for parameter in model.parameters()]

    def _backward(self, loss: torch.Tensor, alone: bool, options: dict[str, Any]) -> None:
        loss.backward(**options)
        if not alone:
            self._average()

    def _average(self) -> None:
        mine = [None if p.grad is None else p.grad.to_dense().cpu() for p in self._parameters()]
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        for parameter, gradients in zip(self._parameters(), zip(*everyone, strict=True), strict=True):
            if present := [gradient for gradient in gradients if gradient is not None]:
                mean = torch.stack(present).sum(0) / len(everyone)
                parameter.grad = torch.empty_like(parameter, dtype=mean.dtype).copy_(mean)


class PlainAutocast(Plain):
    """fp32 weights, with autocast to bf16 around the outermost call of any module that has some."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._calls = 0

    def add(self, make_model: Callable[[], Any], make_optimizer: _MakeOptimizer) -> tuple[Any, Any]:
        model, optimizer = super().add(make_model, make_optimizer)
        for module in model.modules():
            if next(module.parameters(), None) is not None:
                module.forward = _Autocasting(module.forward, self)
        return model, optimizer


class _Autocasting:
    """A module's `forward` under `PlainAutocast`. A copy of the module is plain."""

    def __init__(self, forward: Callable[..., Any], trainer: PlainAutocast) -> None:
        self.__wrapped__, self._trainer = forward, trainer

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        autocast = torch.autocast(torch.device(trainer._device).type, torch.bfloat16)
        with contextlib.nullcontext() if trainer._calls else autocast:
            trainer._calls += 1
            try:
                return self.__wrapped__(*args, **kwargs)
            finally:
                trainer._calls -= 1

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.__wrapped__, memo)


class PlainMixed(Plain):
    """Low-precision weights with fp32 masters and gradients, and for fp16 the loss scaling of torch's GradScaler."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._masters: dict[torch.Tensor, torch.Tensor] = {}
        self._scale = 2.0**16 if self.dtype == torch.float16 else 1.0
        self._overflowed: set[torch.Tensor] = set()

    def add(self, make_model: Callable[[], Any], make_optimizer: _MakeOptimizer) -> tuple[Any, Any]:
        model, optimizer = super().add(make_model, make_optimizer)
        for module in model.modules():
            for parameter in () if hasattr(module, "running_mean") else module.parameters(recurse=False):
                if parameter.is_floating_point() and parameter not in self._masters:
                    exact = parameter.data if parameter.requires_grad else parameter.data.to(self.dtype)
                    self._masters[parameter] = exact.float()
                    parameter.data = parameter.data.to(self.dtype)
                    parameter.grad_dtype = None
        model.register_forward_pre_hook(self._cast, with_kwargs=True)
        return model, optimizer

    def _cast(self, module: object, args: Any, kwargs: Any) -> Any:
        def cast(value: Any) -> Any:
            return value.to(self.dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value

        return tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}

    def _master(self, parameter: torch.Tensor) -> torch.Tensor:
        """The master, with any edits that have been made to the weight."""
        master = self._masters[parameter]
        return master.copy_(torch.where(master.to(self.dtype) == parameter.data, master, parameter.data))

    def _state(self, model: Any) -> dict[str, torch.Tensor]:
        state = model.state_dict(keep_vars=True)
        return {key: self._master(value) if value in self._masters else value for key, value in state.items()}

    def _backward(self, loss: torch.Tensor, alone: bool, options: dict[str, Any]) -> None:
        before = {parameter: parameter.grad for parameter in self._parameters()}
        for parameter in before:
            parameter.grad = None
        (loss.float() * self._scale).backward(**options)
        for parameter, earlier in before.items():
            if parameter.grad is None:
                parameter.grad = earlier
            else:
                new = parameter.grad.to_dense().to(torch.promote_types(parameter.dtype, torch.float32)) / self._scale
                parameter.grad = new if earlier is None else earlier + new
        if not alone:
            self._average()
            self._overflowed = {p for p in before if p.grad is not None and not p.grad.isfinite().all()}

    def _step(self, optimizer: Any, closure: _Closure | None) -> Any:
        loss = None if closure is None else closure()
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if self.dtype == torch.float16 and self._overflowed.intersection(parameters):
            self._scale /= 2
            return loss
        low = {parameter: parameter.data for parameter in parameters if parameter in self._masters}
        for parameter in low:
            parameter.data = self._master(parameter)
        optimizer.step()
        for parameter, values in low.items():
            parameter.data = values.copy_(parameter.data)
        return loss
