"""Dynamic loss scaling for fp16."""

import logging
import math
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.tables import number
from zcore._runtime.training.graph import nodes_behind, parameter_at
from zcore._torch.autograd import AccumulateGrad

_log = logging.getLogger("zcore")


@attrs.frozen(kw_only=True)
class Scaling:
    """The setting `loss_scale`. Its defaults are those of torch's GradScaler."""

    initial: float = number(2.0**16, least=1)
    minimum: float = number(1.0, least=1)
    window: int = number(2000, least=0, whole=True)
    """The clean steps after which the scale doubles. With 0 it never changes."""
    hysteresis: int = number(1, least=1, whole=True)
    """The overflows, since it last doubled, from which on it halves."""


class LossScale:
    """It is the same on all ranks: a step changes it on what all have found, and else only `Rescaler` does."""

    def __init__(self, enabled: bool, scaling: Scaling) -> None:
        self.enabled, self.value, self._rule = False, 1.0, scaling
        self.skipped_steps = 0
        self._clean_steps = self._overflows = 0
        self._before_growing: tuple[float, int] | None = None
        self._scaling = False
        self.enable(enabled)

    def enable(self, enabled: bool) -> None:
        if enabled != self.enabled:
            self.enabled, self.value = enabled, self._rule.initial if enabled else 1.0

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
        state = {"value": self.value, "skipped_steps": self.skipped_steps, "clean_steps": self._clean_steps}
        return state | ({"overflows": self._overflows} if self._rule.hysteresis > 1 else {})

    def restore(self, value: float, skipped_steps: int, clean_steps: int, overflows: int = 0) -> None:
        self.skipped_steps, self._clean_steps, self._overflows = skipped_steps, clean_steps, overflows
        self.value, self._before_growing = value if self._rule.window else self.value, None

    def resume_at(self, value: float) -> None:
        if not 0 < value < math.inf:
            raise ZcoreError(f"loss_scale={value} must be positive and finite.")
        if self.enabled:
            self.restore(max(value, self._rule.minimum), self.skipped_steps, clean_steps=0)

    def grow(self) -> None:
        self._before_growing = self.value, self._overflows
        self._clean_steps += 1
        if 0 < self._rule.window <= self._clean_steps:
            self.value, self._clean_steps, self._overflows = self.value * 2, 0, 0

    def undo_growing(self) -> None:
        """The step that counted as clean was not, as another optimizer has found since."""
        if self._before_growing is not None:
            self.value, self._overflows = self._before_growing

    def back_off(self, name: str) -> None:
        rule = self._rule
        self._overflows += 1
        if rule.window and self._overflows >= rule.hysteresis:
            if self.value <= rule.minimum:
                raise ZcoreError(
                    f"The gradient of {name} is not finite even at the minimum loss scale of {rule.minimum:g}, after "
                    f'{self.skipped_steps} skipped steps. Check the loss for NaN, or use precision="bf16".'
                )
            self.value = max(self.value / 2, rule.minimum)
        self._clean_steps = 0

    def skip(self, name: str, announce: bool) -> None:
        self.skipped_steps += 1
        if announce:
            _log.warning("zcore skipped a step: the gradient of %s overflowed. Loss scale is now %g.", name, self.value)
