"""Asks the placement strategy where things go, and refuses a model that cannot fit."""

import collections
from collections.abc import Sequence

import attrs

from zcore._errors import ZcoreError
from zcore._runtime.runtime import Runtime
from zcore._sizes import format_size
from zcore._strategies.placement import Budget, UnitInfo, UnitPlacement
from zcore._strategies.tiers import Tier


def place(runtime: Runtime, units: Sequence[UnitInfo]) -> list[UnitPlacement]:
    strategies, party = runtime.strategies, runtime.party
    capacities = {name: tier.capacity for name, tier in runtime.tiers.items()}
    with party.all_or_none("placement"):
        placements = strategies.placement.place(units, Budget(stage=runtime.settings.stage, capacities=capacities))
        culprit = f"The placement {type(strategies.placement).__name__}"
        if len(placements) != len(units):
            raise ZcoreError(f"{culprit} placed {len(placements)} units, but the model has {len(units)}.")
        for placement in placements:
            for tier in {placement.weights, placement.gradients, placement.optimizer} - capacities.keys():
                raise ZcoreError(f'{culprit} chose the tier "{tier}", but the tiers are {", ".join(capacities)}.')
    proposal = [attrs.asdict(placement) for placement in placements] if party.rank == 0 else None
    override = {"optimizer": strategies.offload.state_tier} if strategies.offload.state_tier else {}
    return [UnitPlacement(**fields | override) for fields in party.agree("placement", value=proposal)[0]]


def check_budget(
    runtime: Runtime, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], states_per_weight: int
) -> None:
    """Compare a lower bound with each tier's capacity. It leaves out activations, so passing is no guarantee."""
    stage, tiers = runtime.settings.stage, runtime.tiers
    needs: dict[Tier, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for unit, placement in zip(units, placements, strict=True):
        if stage < 3 or placement.keep_gathered:
            needs[tiers["device"]]["weights"] += unit.gathered
        else:
            needs[tiers[placement.weights]]["weights"] += unit.weights
        needs[tiers[placement.gradients]]["gradients"] += unit.gradients
        needs[tiers[placement.optimizer]]["optimizer state"] += unit.masters + states_per_weight * unit.gradients
    if stage == 3 and units:
        largest = max(units, key=lambda unit: unit.gathered)
        needs[tiers["device"]][f"{largest.name} while gathered"] += largest.gathered
    for tier, parts in needs.items():
        if parts.total() > tier.capacity:
            raise ZcoreError(
                f"{budget_name(runtime, tier)}={format_size(tier.capacity)} is too small: each rank needs at least "
                f"{format_size(parts.total())} ({', '.join(f'{k} {format_size(v)}' for k, v in parts.items() if v)}). "
                "Raise it, add ranks, or use a higher stage or an offload."
            )


def budget_name(runtime: Runtime, tier: Tier) -> str:
    """The setting that limits a tier. On the CPU one tier has two."""
    names = [name for name, other in runtime.tiers.items() if other is tier]
    if len(names) > 1 and runtime.settings.device_memory != tier.capacity:
        return "host_memory"
    return f"{names[0]}_memory" if names[0] in ("device", "host") else f'the capacity of the tier "{names[0]}"'
