"""A script may name its precision after the launch, as a Trainer's arguments do."""

from collections.abc import Collection, MutableMapping

import attrs
import torch

from zcore._kernel.settings import Settings
from zcore._runtime.training.rescaling import Rescaler


@attrs.define(eq=False)
class LatePrecision:
    """Holds the settings that the next model is prepared under. A model keeps those of its own prepare."""

    settings: Settings
    _is_stated: bool
    _rescaler: Rescaler
    _models: Collection[torch.nn.Module]
    _as_text: MutableMapping[str, str]
    """The settings as observers see them."""

    def prefer(self, precision: str) -> None:
        preferred = attrs.evolve(self.settings, precision=precision)
        if not self._is_stated:
            self.settings, self._as_text["precision"] = preferred, repr(preferred.precision)
            if not self._models:
                self._rescaler.scale.enable(preferred.scales_loss)
            elif preferred.scales_loss:  # it is never turned off under a model that may need it
                self._rescaler.turn_on()
