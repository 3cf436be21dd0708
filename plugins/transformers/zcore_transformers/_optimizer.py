"""The optimizer that `Accelerator.prepare` returns."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer

from zcore import Engine
from zcore_transformers._sharding import Sharding


class EngineOptimizer(AcceleratedOptimizer):  # type: ignore[misc]
    """As Accelerate's own, it steps only once gradients are accumulated. The engine does the loss scaling."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine, sharding: Sharding) -> None:
        super().__init__(optimizer, device_placement=False)
        self._engine, self._sharding, self._was_skipped = engine, sharding, False
        self._max_norm = engine.take_recipe().gradient_clipping

    def step(self, closure: Callable[[], Any] | None = None) -> None:
        def clipped() -> Any:
            loss = closure() if closure else None
            if self._max_norm:
                parameters = [parameter for group in self.param_groups for parameter in group["params"]]
                self._engine.clip_grad_norm_(parameters, self._max_norm)
            return loss

        if self.gradient_state.sync_gradients:
            self._sharding.complete()
            skipped = self._engine.skipped_steps
            super().step(clipped if closure else clipped())
            self._was_skipped = self._engine.skipped_steps > skipped

    @property
    def step_was_skipped(self) -> bool:
        return self._was_skipped

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._sharding.complete()
        super().load_state_dict(state_dict)
