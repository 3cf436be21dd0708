"""Each stage and placement of a job, and the best of them."""

import functools
from collections.abc import Sequence

import attrs

import zcore
from zcore_gemini._plan.fitting import with_activations_fitted
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.option import Option, measure, placed
from zcore_gemini._plan.recording import Recording

_PLACEMENTS = ("device", "static", "host", "auto")  # among equals, the simplest is best
_FRACTIONS = (1.0, 0.75, 0.5, 0.25)


def options(recording: Recording, job: Job, stages: Sequence[int] = (1, 2, 3)) -> list[Option]:
    """Where a row does not fit in memory and there is a disk, one more has the best share on it."""
    units = job.units(recording.model, recording.parts)
    names = ("device", "auto") if job.device == "cpu" else _PLACEMENTS
    found = []
    for stage in stages:
        working = measure(recording, job, stage, units)
        for name in names:
            if name != "static" or zcore.Stage(stage).shards_weights:  # below that, its default is the same as "host"
                plan = functools.partial(_option, recording, stage, units, name, working)
                found.append(plan(job))
                if "disk" in job.capacities and (found[-1].tight or not found[-1].fits):
                    shares = [plan(attrs.evolve(job, on_disk=share)) for share in _FRACTIONS]
                    found.append(best(shares) or min(shares, key=lambda option: option.load))
    return found


def best(found: Sequence[Option]) -> Option | None:
    def cost(option: Option) -> tuple[bool, bool, int, int, int]:
        traffic = sum(option.moved.values()) + option.between_ranks
        return (
            option.tight,
            bool(option.activations),
            traffic,
            _PLACEMENTS.index(option.placement),
            sum(option.peak.values()),
        )

    return min((option for option in found if option.fits), key=cost, default=None)


def _option(
    recording: Recording, stage: int, units: Sequence[zcore.UnitInfo], name: str, working: int, job: Job
) -> Option:
    option, device = placed(recording, stage, units, name, working, job), job.tier("device")
    if name != "auto" or option.peak[device] <= job.capacities[device] or recording.record_evicting is None:
        return option
    return with_activations_fitted(recording.record_evicting(), stage, units, job)
