"""Changes of the loss scale that no step makes."""

from collections.abc import Mapping
from typing import Any

import attrs

from zcore._runtime.exchange.sync import Sync
from zcore._runtime.training.gradients import Gradients
from zcore._runtime.training.loss_scale import LossScale


@attrs.define(eq=False)
class Rescaler:
    """A gradient is divided by the scale as it reaches its shard, so all must be there before that changes."""

    _sync: Sync
    _gradients: Gradients
    scale: LossScale

    def set(self, value: float) -> None:
        self._settle(value)
        self.scale.resume_at(value)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._settle(state["value"])
        self.scale.restore(**state)

    def turn_on(self) -> None:
        """For an engine that has models already."""
        if not self.scale.enabled:
            self._settle("the initial one")
            self.scale.enable(True)

    def _settle(self, new: float | str) -> None:
        """A rank with nothing of its own to settle does its part while it waits for the others."""
        self._gradients.settle()
        self._sync.agree("a change of the loss scale", {"its value": new}, "Set the same on every rank.")
