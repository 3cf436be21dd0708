"""Dynamic loss scaling for fp16, with the constants of torch's GradScaler."""

import logging
from typing import Any

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.training.graph import nodes_behind, parameter_at
from zcore._torch.autograd import AccumulateGrad

_START = 2.0**16
_MINIMUM = 1.0
_GROWTH_INTERVAL = 2000

_log = logging.getLogger("zcore")


class LossScale:
    """It changes only at a step, on what all ranks have found, so it is the same everywhere."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled
        self.value = _START if enabled else 1.0
        self.skipped_steps = 0
        self._clean_steps = 0
        self._scaling = False

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        before, self._scaling = self._scaling, True
        # Leaves that the engine does not own, such as inputs, get their true gradients.
        leaves = [n for n in nodes_behind(loss) if isinstance(n, AccumulateGrad)] if self.enabled else []
        hooks = [leaf.register_prehook(self._unscale) for leaf in leaves if parameter_at(leaf) is None]
        try:
            (loss.float() * self.value if self.enabled else loss).backward(**options)
        finally:
            self._scaling = before
            for hook in hooks:
                hook.remove()

    def _unscale(self, gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
        return tuple(None if gradient is None else gradient / self.value for gradient in gradients)

    def require_scaled_backward(self) -> None:
        if self.enabled and not self._scaling:
            raise ZcoreError(
                'precision="fp16" needs loss scaling, or small gradients vanish. '
                "Call engine.backward(loss) instead of loss.backward()."
            )

    def state(self) -> dict[str, Any]:
        return {"value": self.value, "skipped_steps": self.skipped_steps, "clean_steps": self._clean_steps}

    def restore(self, value: float, skipped_steps: int, clean_steps: int) -> None:
        self.value, self.skipped_steps, self._clean_steps = value, skipped_steps, clean_steps

    def grow(self) -> None:
        self._clean_steps += 1
        if self._clean_steps == _GROWTH_INTERVAL:
            self.value, self._clean_steps = self.value * 2, 0

    def skip(self, name: str, announce: bool) -> None:
        if self.value <= _MINIMUM:
            raise ZcoreError(
                f"The gradient of {name} is not finite even at the minimum loss scale of {_MINIMUM:g}, after "
                f'{self.skipped_steps} skipped steps. Check the loss for NaN, or use precision="bf16".'
            )
        self.value, self._clean_steps = self.value / 2, 0
        self.skipped_steps += 1
        if announce:
            _log.warning("zcore skipped a step: the gradient of %s overflowed. Loss scale is now %g.", name, self.value)
