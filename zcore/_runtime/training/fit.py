"""Refuses a placement that cannot fit, by comparing a lower bound with each tier's capacity."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from zcore._kernel.errors import ZcoreError
from zcore._kernel.placement import Budget, Stage, UnitInfo, UnitPlacement
from zcore._kernel.sizes import format_size
from zcore._runtime.storage.capacities import Capacities
from zcore._runtime.storage.units import Gathering

_TENSORS = 6  # for a parameter: weight, master, gradient and states


def require_fit(
    units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget, capacities: Capacities
) -> None:
    """It also has each tier set its room aside."""
    for tier, parts in _needs(units, placements, budget).items():
        capacities.tiers[tier].reserve(parts.total(), _TENSORS * sum(len(unit.parameters) for unit in units))
        if parts.total() > budget.capacities[tier]:
            listing = "; ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
            raise ZcoreError(
                f"{capacities.setting(tier)} is too small: each rank needs at least "
                f"{format_size(parts.total())} ({listing}). Raise it to that or more, add ranks, or use a higher "
                "stage, another placement or an offload."
            )


def spare_room(units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> int:
    """What such a placement leaves of the device."""
    return budget.capacities["device"] - _needs(units, placements, budget)["device"].total()


def _needs(units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> dict[str, Counter[str]]:
    """Bytes by tier and purpose. They include activations only once a watcher has seen some."""
    stage, needs = budget.stage, defaultdict[str, Counter[str]](Counter)
    if budget.device_is_host:
        needs["host"] = needs["device"]
    for unit, placement in zip(units, placements, strict=True):
        stays_whole = Gathering.of(stage, placement) is not Gathering.ON_DEMAND
        needs["device"]["weights"] += unit.gathered * stays_whole
        shard_is_a_view = stays_whole and needs[placement.weights] is needs["device"]
        needs[placement.weights]["weights"] += 0 if shard_is_a_view else unit.weights
        needs[placement.gradients]["gradients"] += unit.gradients
        if placement.keep_gradients and stage.reduces_in_backward:
            needs["device"]["whole gradients"] += unit.whole_gradients
        needs[placement.optimizer]["optimizer state"] += unit.masters + unit.states
    for tier, size in budget.reserved.items():
        needs[tier]["activations and all else that the process holds"] = size
    if units and not budget.reserved.get("device"):
        largest = max(units, key=lambda unit: _at_work(unit, stage))
        label = f"{largest.name} while it is whole{', with its gradient' * bool(largest.gradients)}"
        needs["device"][label] = _at_work(largest, stage)
        if not stage.reduces_in_backward:
            needs["device"]["whole gradients"] = sum(u.gathered for u in units if u.gradients and u is not largest)
    return needs


def _at_work(unit: UnitInfo, stage: Stage) -> int:
    """What a unit takes while it computes, beyond what it always does."""
    return unit.gathered * (stage.shards_weights + bool(unit.gradients))
