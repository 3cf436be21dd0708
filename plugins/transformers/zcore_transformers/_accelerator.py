"""The Trainer leaves wrapping, backward and clipping to its Accelerator. This one leaves them to the engine."""

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator
from transformers.optimization import Adafactor

from zcore import Engine


class EngineAccelerator(Accelerator):  # type: ignore[misc]
    """Takes the place of a Trainer's own Accelerator."""

    _engine: Engine
    _skipped_before = 0

    @classmethod
    def take_over(cls, accelerator: Any, engine: Engine) -> None:
        """In place, because the Trainer has bound its methods already."""
        accelerator.__class__, accelerator._engine = cls, engine

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        models = [each for each in args if isinstance(each, torch.nn.Module)]
        optimizers = [each for each in args if isinstance(each, torch.optim.Optimizer)]
        if models and optimizers:
            if type(optimizers[0]) is Adafactor:
                vars(optimizers[0]).setdefault("zcore_update", "per_tensor")
            self._engine.prepare(models[0], optimizers[0])  # together, so that a budget counts the optimizer's state
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not getattr(model, "_is_accelerate_prepared", False):
            self._engine.prepare(model)
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)  # autocast, and no DDP

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return optimizer

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self._skipped_before = self._engine.skipped_steps
        self._engine.backward(loss / self.gradient_accumulation_steps, **options)

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        return self._engine.clip_grad_norm_(parameters, max_norm, norm_type)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self._engine.skipped_steps > self._skipped_before
