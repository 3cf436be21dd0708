"""What a placement, or an activation strategy, must do when memory is short.

A placement may ignore the budget, as "device" does: the engine then refuses what does not fit. But one that heeds it
must count rightly. So it fails if it overfills a tier, although its own answer to another budget would have fitted.
"""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

import zcore
from zcore import Budget, UnitInfo, UnitPlacement, format_size
from zcore_zoo._compare import compare
from zcore_zoo._kit.units import Deep, LongBatch

_AMPLE = 10**12
_STEPS = 24  # budgets between nothing and everything


def totals_fit_the_budget(settings: Mapping[str, Any]) -> str | None:
    """The strategy is asked directly, about a device apart from the host, after an engine has trained with it."""
    heeds = False
    for stage, precision in ((3, "fp32"), (3, "bf16"), (2, "bf16"), (1, "fp32")):
        with _trained({**settings, "stage": stage, "precision": precision}) as (strategy, units):
            is_watching = type(strategy).watch is not zcore.PlacementStrategy.watch
            everything = sum(unit.gathered + unit.gradients + unit.masters + unit.states for unit in units)
            for reserved in (0, everything // 3) if is_watching else (0,):
                rooms = [1, *(3 * everything * step // (2 * _STEPS) for step in range(1, _STEPS + 1))]
                sizes = [reserved + room for room in rooms]
                roomy = {"device": everything // 2, "host": _AMPLE, "disk": _AMPLE}
                for tier, others in (("device", {"device": 0, "host": _AMPLE}), ("host", roomy)):
                    held = {tier: reserved} if reserved else {}
                    budgets = [Budget(stage=stage, capacities=others | {tier: size}, reserved=held) for size in sizes]
                    heeds |= _sweep(strategy, units, budgets, tier)
    return None if heeds else "its answer is the same for every budget, so the engine refuses what does not fit"


@contextlib.contextmanager
def _trained(settings: Mapping[str, Any]) -> Iterator[tuple[zcore.PlacementStrategy, Sequence[UnitInfo]]]:
    """One that measures its first step has then done so."""
    tally = _Tally()
    with zcore.launch(**settings, unit_size=0, observers=tally) as engine:
        case = Deep(engine.rank, engine.device)
        model = case.model()
        _, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        for step in range(2):
            engine.backward(case.loss(model, step))
            optimizer.step()
        yield engine.placement, tally.units


def _sweep(strategy: zcore.PlacementStrategy, units: Sequence[UnitInfo], budgets: Sequence[Budget], tier: str) -> bool:
    """The budgets grow in one tier. Returns whether the answers differ."""
    answers: list[tuple[Budget, Sequence[UnitPlacement]]] = []
    for budget in budgets:
        with contextlib.suppress(zcore.ZcoreError):
            answers.append((budget, list(strategy.place(units, budget))))
    totals = [_totals(units, answer, budget) for budget, answer in answers]
    for (budget, _), used in zip(answers, totals, strict=True):
        if not _fits(used, budget) and any(_fits(other, budget) for other in totals):
            over = next(name for name in used if used[name].total() > budget.room(name))
            listing = ", ".join(f"{kind} {format_size(size)}" for kind, size in used[over].items() if size)
            raise AssertionError(
                f'At stage {budget.stage}, `place` puts {used[over].total()} bytes in "{over}" ({listing}), where '
                f'`budget.room` is {budget.room(over)}. Its own answer for other room in "{tier}" would have fitted.'
            )
    return 0 < len(answers) < len(budgets) or any(answer != answers[0][1] for _, answer in answers)


def _totals(units: Sequence[UnitInfo], answer: Sequence[UnitPlacement], budget: Budget) -> dict[str, Counter[str]]:
    """What the answer decides. Whole weights that the stage keeps, whatever the answer, are left out."""
    assert len(answer) == len(units), f"`place` gives {len(answer)} placements for {len(units)} units."
    used: dict[str, Counter[str]] = {tier: Counter() for tier in budget.capacities}
    for unit, placed in zip(units, answer, strict=True):
        for tier in {placed.weights, placed.gradients, placed.optimizer} - used.keys():
            raise AssertionError(f'`place` chooses the tier "{tier}", but the tiers are {", ".join(used)}.')
        is_kept = placed.keep_gathered and budget.stage.shards_weights
        used["device"]["whole weights"] += unit.gathered * is_kept
        keeps_gradients = placed.keep_gradients and budget.stage.reduces_in_backward
        used["device"]["whole gradients"] += unit.whole_gradients * keeps_gradients
        is_a_view = placed.weights == "device" and (is_kept or not budget.stage.shards_weights)
        used[placed.weights]["weights"] += 0 if is_a_view else unit.weights
        used[placed.gradients]["gradients"] += unit.gradients
        used[placed.optimizer]["masters"] += unit.masters
        used[placed.optimizer]["states"] += unit.states
    return used


def _fits(used: Mapping[str, Counter[str]], budget: Budget) -> bool:
    return all(kinds.total() <= budget.room(tier) for tier, kinds in used.items())


def trains_within_a_budget(settings: Mapping[str, Any]) -> str | None:
    """With `device_memory` below what the model's shards take, and a further tier to put them in."""
    model = Deep().model()
    units = zcore.describe_units(model, Deep().optimizer(model), world_size=dist.get_world_size(), unit_size=0)
    limit = sum(unit.weights + unit.gradients + unit.states for unit in units) * 3 // 4
    chosen: dict[str, Any] = {"device_memory": limit, "unit_size": 0, "offload": _WithADisk(), "observers": _Tally()}
    try:
        compare(Deep, under_test="placement", **settings, **chosen)
    except zcore.ZcoreError as error:
        if isinstance(error.__cause__, AssertionError):  # the tally's
            raise error.__cause__ from None
        if "device_memory" not in str(error):
            raise
        return f"it is refused for lack of room: {error}"
    except torch.OutOfMemoryError:
        return "it leaves the device no room to compute in, which torch reports"
    return None


def activations_fit_the_budget(settings: Mapping[str, Any]) -> str | None:
    """With `device_memory` at half of what the model saves for backward, and a further tier to put that in."""
    chosen: dict[str, Any] = {"device_memory": LongBatch.saved // 2, "offload": _WithADisk()}
    try:
        compare(LongBatch, under_test="activations", **settings, **chosen)
    except torch.OutOfMemoryError:
        return "it leaves the device no room to compute in"
    return None


class _Tally(zcore.Observer):
    """Notes the units, and checks what each tier holds when a step ends."""

    def placed(self, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> None:
        self.units = units

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        for tier, capacity in self.run.memory.capacities.items():
            held = self.run.memory.holdings(tier)
            total = held.weights + held.masters + held.gradients + held.states
            assert total <= capacity, f'After a step, "{tier}" holds {total} bytes, and its capacity is {capacity}.'


class _Sector(zcore.Slot):
    """Bytes outside torch's memory, as on a disk."""

    def __init__(self, values: torch.Tensor) -> None:
        self._dtype = values.dtype
        self.write(values)

    def read(self) -> torch.Tensor:
        return torch.tensor(self._bytes, device="cpu").view(self._dtype)

    def write(self, values: torch.Tensor) -> None:
        self._bytes = values.to("cpu", self._dtype).contiguous().view(torch.uint8).numpy().copy()


class _Disk(zcore.Tier):
    """It has room for anything."""

    capacity = _AMPLE

    def put(self, values: torch.Tensor) -> zcore.Slot:
        return _Sector(values)


class _WithADisk(zcore.OffloadStrategy):
    """Adds the tier, and leaves its use to the placement."""

    def tiers(self) -> Mapping[str, zcore.Tier]:
        return {"disk": _Disk()}

    def update(self, step: zcore.Step) -> None:
        step.run(step.shards)
