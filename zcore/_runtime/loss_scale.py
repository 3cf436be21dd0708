"""Dynamic loss scaling for fp16, with the constants of torch's GradScaler."""

import logging
from typing import Any

import torch

from zcore._errors import ZcoreError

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
        try:
            (loss.float() * self.value if self.enabled else loss).backward(**options)
        finally:
            self._scaling = before

    def require_scaled_backward(self) -> None:
        if self.enabled and not self._scaling:
            raise ZcoreError(
                'precision="fp16" needs loss scaling, or small gradients vanish. '
                "Call engine.backward(loss) instead of loss.backward()."
            )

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
