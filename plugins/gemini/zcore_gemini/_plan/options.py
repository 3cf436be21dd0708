"""Each stage and placement of a job, and the best of them."""

import functools
from collections.abc import Sequence

import attrs

import zcore
from zcore_gemini._plan.fitting import with_activations_fitted
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.option import Option, measure, settled, with_places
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
    """Fitting activations takes time. But on an accelerator it takes less than keeping shards on the host."""
    fitting = [option for option in found if option.fits]
    one_has_room = any(not (each.tight or each.activations or any(each.moved.values())) for each in fitting)

    def cost(option: Option) -> tuple[bool, bool, int, int, int]:
        traffic = sum(option.moved.values()) + option.between_ranks
        return (
            option.tight,
            bool(option.activations) and (one_has_room or "device" not in option.capacities),
            traffic,
            _PLACEMENTS.index(option.placement),
            sum(option.peak.values()),
        )

    return min(fitting, key=cost, default=None)


def _option(
    recording: Recording, stage: int, units: Sequence[zcore.UnitInfo], name: str, working: int, job: Job
) -> Option:
    places, device = settled(recording, stage, units, name, working, job), job.tier("device")
    option = with_places(recording, stage, units, name, places, job)
    has_made_way = device != "host" and any(place.optimizer == "host" or not place.prefetch for place in places)
    is_short = has_made_way or option.peak[device] > job.capacities[device]
    if name != "auto" or not is_short or recording.record_evicting is None:
        return option
    return with_activations_fitted(recording.record_evicting(), stage, units, job)
