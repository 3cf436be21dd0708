"""Hands an Accelerator's models and optimizers to the engine, in whatever order they come."""

import weakref
from collections.abc import Sequence

import torch

from zcore import Engine
from zcore_transformers import _ambient

_engine_of: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Engine]]" = weakref.WeakKeyDictionary()


class Sharding:
    """A model is prepared together with its optimizer wherever that is known, so that a budget counts its state."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._waiting: list[torch.optim.Optimizer] = []
        self.loose = torch.nn.ParameterList()
        """Parameters that an optimizer has and no model does, such as a learned temperature."""

    def expect(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._waiting:
            self._waiting.append(optimizer)

    def has(self, model: torch.nn.Module) -> bool:
        return model in self._models()

    def add(self, model: torch.nn.Module) -> None:
        is_new = not self.has(model)
        if is_new and _ambient.session is not None:
            _ambient.session.preparing()
        optimizers = [optimizer for optimizer in self._waiting if _trains(optimizer, model)]
        if is_new and not optimizers:
            self._engine.prepare(model)
        for optimizer in optimizers:
            self._engine.prepare(model, optimizer)
        _engine_of[model] = weakref.ref(self._engine)
        if is_new and _ambient.session is not None:
            _ambient.session.prepared()

    def complete(self) -> None:
        """No more models are to come for the optimizers so far. Every rank calls it."""
        while self._waiting:
            optimizer, models = self._waiting[0], [*self._models(), self.loose]
            known = {parameter for model in models for parameter in model.parameters()}
            loose = [each for each in _parameters(optimizer) if each.requires_grad and each not in known]
            self.loose.extend([each for each in loose if isinstance(each, torch.nn.Parameter)])
            if trained := [model for model in models if _trains(optimizer, model)]:
                self._engine.prepare(trained[-1], optimizer)
            del self._waiting[0]

    def release(self, model: torch.nn.Module) -> None:
        self._engine.release(model)
        _engine_of.pop(model, None)

    def _models(self) -> list[torch.nn.Module]:
        """Those of any Accelerator on this engine, in the order of their preparation."""
        return [model for model, engine in _engine_of.items() if engine() is self._engine]


def _parameters(optimizer: torch.optim.Optimizer) -> Sequence[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _trains(optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> bool:
    return not set(_parameters(optimizer)).isdisjoint(model.parameters())
