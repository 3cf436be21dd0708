"""torch's GradScaler leaves unscaling and skipping to a fused optimizer, and tells it through two attributes.

The engine does both in its place, so that they hold under every offload, whatever code runs the update.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from zcore._torch.optimizers import takes_loss_scaling

_ATTRIBUTES = ("grad_scale", "found_inf")


class ScalerReport(NamedTuple):
    """What a scaler has found for one step."""

    scale: float = 1.0
    """The gradients are still this many times too large."""
    overflowed: bool = False

    def facts(self) -> dict[str, Any]:
        return {} if self == NO_SCALER else {"the GradScaler's scale and overflow": str(tuple(self))}


NO_SCALER = ScalerReport()


@contextlib.contextmanager
def scaler_report(optimizer: torch.optim.Optimizer) -> Iterator[ScalerReport]:
    """Meanwhile the optimizer's own code does not see the attributes."""
    told = {name: vars(optimizer).get(name) for name in _ATTRIBUTES}
    if not takes_loss_scaling(optimizer) or all(each is None for each in told.values()):
        yield NO_SCALER
        return
    scale, found = told.values()
    vars(optimizer).update(dict.fromkeys(_ATTRIBUTES))
    try:
        yield ScalerReport(1.0 if scale is None else float(scale), found is not None and bool(found))
    finally:
        vars(optimizer).update(told)
