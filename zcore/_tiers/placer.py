"""Asks the placement strategy where things go, and refuses an answer that cannot fit."""

import collections
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import attrs

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._runtime.units import PARTS, Unit
from zcore._sizes import format_size
from zcore._strategies.placement import Budget, UnitInfo, UnitPlacement
from zcore._tiers.interceptor import Interceptor

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

_TENSORS = 6  # for a parameter: weight, master, gradient and states


class Placer:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        # The party keeps the strategy until it closes, which it does only once the runtime has been dropped.
        self.watcher = runtime.strategies.placement.watch(weakref.proxy(runtime.mover))
        self.interceptor = Interceptor(self.watcher)

    def place(self, new: Sequence[UnitInfo] = ()) -> list[UnitPlacement]:
        """Move the engine's units to where they now belong, and return the places of the new ones. Collective."""
        runtime, party = self._runtime, self._runtime.party
        units = [*(unit.info for unit in runtime.units), *new]
        runtime.mover.measure_the_device()
        mine = self._budget(runtime.mover.capacities, self.watcher.reserved() if self.watcher else {})
        reports = party.agree("placement", value={t: [size, mine.room(t)] for t, size in mine.capacities.items()})
        capacities = {tier: min(report[tier][0] for report in reports) for tier in mine.capacities}
        reserved = {tier: size - min(report[tier][1] for report in reports) for tier, size in capacities.items()}
        # An optimizer that works tensor by tensor keeps each one's state on one rank.
        states = zip(*party.agree("placement", value=[unit.states for unit in units]), strict=True)
        largest = [attrs.evolve(unit, states=max(sizes)) for unit, sizes in zip(units, states, strict=True)]
        with party.all_or_none("placement"):
            placements = self._ask(largest, self._budget(capacities, reserved))
        proposal = [attrs.asdict(placement) for placement in placements] if party.rank == 0 else None
        placements = [UnitPlacement(**fields) for fields in party.agree("placement", value=proposal)[0]]
        with party.all_or_none("placement"):
            self._check(units, placements, mine)
        if runtime.units:
            with runtime.together("placement"):
                runtime.mover.adopt(placements[: len(runtime.units)])
        self.interceptor.update()
        return placements[len(runtime.units) :]

    def before_step(self, subject: str) -> None:
        if self.watcher is None or private.in_backward():
            return
        runtime, changed = self._runtime, False
        runtime.passes.end()
        for unit in runtime.units:
            before, unit.info = unit.info, _measured(unit)
            changed |= before != unit.info
        with runtime.party.all_or_none(subject):
            changed |= self.watcher.before_step()
        if runtime.party.agree(subject, value=changed or None):
            self.place()

    def _budget(self, capacities: Any, reserved: Any) -> Budget:
        runtime = self._runtime
        return Budget(
            stage=runtime.settings.stage,
            capacities=capacities,
            reserved=reserved,
            device_is_host=runtime.tiers["device"] is runtime.tiers["host"],
            state_tier=runtime.strategies.offload.state_tier,
        )

    def _ask(self, units: Sequence[UnitInfo], budget: Budget) -> Sequence[UnitPlacement]:
        strategy = self._runtime.strategies.placement
        placements, culprit = strategy.place(units, budget), f"The placement {type(strategy).__name__}"
        if len(placements) != len(units):
            raise ZcoreError(f"{culprit} placed {len(placements)} units, but there are {len(units)}.")
        for placement in placements:
            for tier in {getattr(placement, part) for part in PARTS} - budget.capacities.keys():
                raise ZcoreError(
                    f'{culprit} chose the tier "{tier}", but the tiers are {", ".join(budget.capacities)}.'
                )
        fixed = budget.state_tiers(units)
        return [attrs.evolve(each, optimizer=fixed.get(index, each.optimizer)) for index, each in enumerate(placements)]

    def _check(self, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> None:
        """Compare a lower bound with each tier's capacity. It has activations only once a watcher has seen them."""
        needs: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
        if budget.device_is_host:
            needs["host"] = needs["device"]
        for unit, placement in zip(units, placements, strict=True):
            whole = budget.stage < 3 or placement.keep_gathered
            needs["device"]["weights"] += unit.gathered * whole
            part_of_the_whole = whole and needs[placement.weights] is needs["device"]
            needs[placement.weights]["weights"] += 0 if part_of_the_whole else unit.weights
            needs[placement.gradients]["gradients"] += unit.gradients
            needs[placement.optimizer]["optimizer state"] += unit.masters + unit.states
        for tier, size in budget.reserved.items():
            needs[tier]["activations and all else that the process holds"] = size
        if units and not budget.reserved.get("device"):
            largest = max(units, key=lambda unit: _at_work(unit, budget.stage))
            label = f"{largest.name} while it is whole{', with its gradient' * bool(largest.gradients)}"
            needs["device"][label] = _at_work(largest, budget.stage)
            if budget.stage == 1:
                needs["device"]["whole gradients"] = sum(u.gathered for u in units if u.gradients and u is not largest)
        for tier, parts in needs.items():
            self._runtime.tiers[tier].reserve(parts.total(), _TENSORS * sum(len(unit.parameters) for unit in units))
            if parts.total() > budget.capacities[tier]:
                listing = "; ".join(f"{name} {format_size(size)}" for name, size in parts.items() if size)
                raise ZcoreError(
                    f"{self._runtime.mover.setting(tier)} is too small: each rank needs at least "
                    f"{format_size(parts.total())} ({listing}). Raise it to that or more, add ranks, or use a higher "
                    "stage, another placement or an offload."
                )


def _at_work(unit: UnitInfo, stage: int) -> int:
    return unit.gathered * ((stage == 3) + bool(unit.gradients))


def _measured(unit: Unit) -> UnitInfo:
    """Weights may have been frozen or thawed, and an optimizer may keep more than was thought."""
    gradients = masters = states = 0
    for weight in unit.weights:
        size = weight.data.shard_numel * weight.exact_dtype.itemsize
        trained = weight.parameter.requires_grad
        gradients += size * trained
        masters += size * (weight.data.master is not None or (trained and weight.data.dtype != weight.exact_dtype))
        states += size * trained * weight.states
    kept = sum(cell.nbytes for cell in unit.cells["optimizer"]) - masters
    return attrs.evolve(unit.info, gradients=gradients, masters=masters, states=max(states, kept))
