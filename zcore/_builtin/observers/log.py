"""Says at the level INFO what `prepare` and the placement have decided."""

import logging
from collections import Counter
from collections.abc import Sequence

import torch

from zcore import Budget, Observer, UnitInfo, UnitPlacement, format_size

_SETTINGS = ("stage", "precision", "sharding", "placement", "offload", "topology")

_log = logging.getLogger("zcore")


class DecisionLog(Observer):
    """Rank 0 logs one summary for each `prepare`, and another when a step has ended under a new placement."""

    def __init__(self) -> None:
        self._latest: list[str] = []
        self._logged: list[str] = []

    def placed(self, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> None:
        self._latest = _describe(units, placements, budget) if self.run.rank == 0 and units else []

    def prepared(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        if self.run.rank == 0 and _log.isEnabledFor(logging.INFO):
            run, sizes = self.run, [(each.numel(), each.requires_grad) for each in model.parameters()]
            trained = sum(size for size, is_trained in sizes if is_trained)
            by = "" if optimizer is None else f" by {type(optimizer).__name__}"
            self._say(
                f"Prepared {type(model).__name__} on {run.size} {run.settings['device']} rank{'s' * (run.size > 1)}: "
                f"{sum(size for size, _ in sizes):,} parameters, of which {trained:,} are trained{by}.",
                ", ".join(f"{name}={run.settings[name]}" for name in _SETTINGS).replace("'", '"'),
            )
        self._logged = self._latest

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if self._latest != self._logged:
            self._say("The placement has changed.")
            self._logged = self._latest

    def _say(self, *lines: str) -> None:
        _log.info("%s", "\n  ".join([*lines, *self._latest]))


def _describe(units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> list[str]:
    tiers: dict[str, Counter[str]] = {}
    for unit, placement in zip(units, placements, strict=True):
        for tier, kind, size in (
            (placement.weights, "weights", unit.weights),
            (placement.gradients, "gradients", unit.gradients),
            (placement.optimizer, "masters", unit.masters),
            (placement.optimizer, "optimizer state", unit.states),
        ):
            tiers.setdefault("host" if tier == "device" and budget.device_is_host else tier, Counter())[kind] += size
    largest = max(units, key=lambda unit: unit.gathered)
    whole = sum(placement.keep_gathered or not budget.stage.shards_weights for placement in placements)
    prefetched = sum(placement.prefetch for placement in placements)
    lines = [
        f"Units: {len(units)}, of which {whole} stay whole and {prefetched} are prefetched. "
        f"The largest is {largest.name}, with {format_size(largest.gathered)}."
    ]
    for tier, kinds in tiers.items():
        if shards := ", ".join(f"{kind} {format_size(size)}" for kind, size in kinds.items() if size):
            lines.append(f'Each rank\'s shards in "{tier}": {shards}.')
    return lines
