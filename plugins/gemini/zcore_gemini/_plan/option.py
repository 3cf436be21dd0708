"""One stage and placement of a job, and the bytes that it holds and moves."""

import itertools
from collections.abc import Mapping, Sequence

import attrs

import zcore
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.recording import Recording
from zcore_gemini._plan.replay import replay
from zcore_gemini._policies import AutoPlacement
from zcore_gemini._route import Route

_TIGHT = 0.9  # of a budget, beyond which the planner's own error could decide
_REVISIONS = 4


@attrs.frozen(kw_only=True)
class Option:
    """Bytes on one rank, in one step."""

    stage: int
    placement: str
    on_disk: float | None
    holds: Mapping[str, Mapping[str, int]]
    """What each tier holds at its peak."""
    moved: Mapping[str, int]
    """Between each tier and the one before it."""
    between_ranks: int
    capacities: Mapping[str, int]
    activations: Mapping[str, int] = attrs.Factory(dict)
    """What `activations="auto"` has to do: the bytes that are "tiled", and that are "evicted" at the peak."""
    spare: Mapping[str, int] = attrs.Factory(dict)
    """The activations among what a tier holds that could go elsewhere, or be recomputed."""

    @property
    def label(self) -> str:
        offload = "" if self.on_disk is None else f" and {self.on_disk:.0%} of the optimizer's state on disk"
        return f'stage {self.stage} with placement "{self.placement}"{offload}'

    @property
    def peak(self) -> dict[str, int]:
        return {tier: sum(parts.values()) for tier, parts in self.holds.items()}

    @property
    def load(self) -> float:
        """The share of its budget that the fullest tier uses."""
        return max(size / max(self.capacities[tier], 1) for tier, size in self.peak.items())

    @property
    def least_load(self) -> float:
        """The same, with all evicted that can be."""
        return max((size - self.spare.get(t, 0)) / max(self.capacities[t], 1) for t, size in self.peak.items())

    @property
    def fits(self) -> bool:
        return self.load <= 1

    @property
    def tight(self) -> bool:
        """Not "auto", which fills its budget on purpose and makes way when it must."""
        return self.fits and self.load > _TIGHT and self.placement != "auto"


def measure(recording: Recording, job: Job, stage: int, units: Sequence[zcore.UnitInfo]) -> int:
    """What a placement's measuring step would find that the device needs besides shards."""
    alone = zcore.UnitPlacement(optimizer="host", prefetch=False)
    return replay(recording, job, stage, units, [alone] * len(units)).working


def settled(
    recording: Recording, stage: int, units: Sequence[zcore.UnitInfo], name: str, working: int, job: Job
) -> list[zcore.UnitPlacement]:
    """Where that placement has the units after a few steps."""
    strategy = zcore.installed("placement")[name]()
    if isinstance(strategy, AutoPlacement):
        strategy.planned_route = _route_of(recording, units, job.micro_batches)
    device, offloads = job.tier("device"), job.on_disk is not None
    reserved = {"host": job.process_memory} | {device: working}
    reserved["host"] += zcore.LIMITS.staging_bytes * offloads
    capacities = {tier: size for tier, size in job.capacities.items() if offloads or tier != "disk"}
    for _ in range(_REVISIONS):
        budget = job.budget(
            stage, {"device": capacities[device], **capacities}, {"device": reserved[device], **reserved}
        )
        fixed, places = budget.state_tiers(units), strategy.place(units, budget)
        places = [
            attrs.evolve(place, optimizer=fixed.get(index, place.optimizer)) for index, place in enumerate(places)
        ]
        if name != "auto":
            break
        ledger = replay(recording, job, stage, units, places)
        if (excess := sum(ledger.peaks[device].values()) - job.capacities[device]) <= 0:
            break
        # It evicts when the device runs out, and leaves more room from then on.
        reserved[device] = max(reserved[device] + excess, ledger.working)
    return places


def _route_of(recording: Recording, units: Sequence[zcore.UnitInfo], micro_batches: int) -> Route:
    index_of = {name: index for index, unit in enumerate(units) for name in unit.parameters}
    passes = (recording.forward, False), (recording.backward, True)
    stops = [(index_of[each.parameter], backward) for events, backward in passes for each in events if each.parameter]
    return Route([stop for stop, _ in itertools.groupby(stops)] * micro_batches)


def with_places(
    recording: Recording,
    stage: int,
    units: Sequence[zcore.UnitInfo],
    name: str,
    places: Sequence[zcore.UnitPlacement],
    job: Job,
) -> Option:
    ledger = replay(recording, job, stage, units, places)
    return Option(
        stage=stage,
        placement=name,
        on_disk=job.on_disk,
        holds=ledger.peaks,
        moved={tier: ledger.moved[tier] for tier in list(job.capacities)[1:]},
        between_ranks=ledger.received,
        capacities=job.capacities,
    )
