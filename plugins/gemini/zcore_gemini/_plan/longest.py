"""The longest sequence that fits."""

import math

import attrs

import zcore
from zcore_gemini._plan.fitting import with_activations_fitted
from zcore_gemini._plan.job import UNLIMITED, Job
from zcore_gemini._plan.recording import MOST_TOKENS, record
from zcore_gemini._targets import Target

_PRECISION = 1.03
_PROBES = 10  # each of which records the model again
_LARGEST_LEAP = 16


def longest_sequence(target: Target, job: Job, length: int) -> int | None:
    """Starting from the job's own length. It is 0 if none fits, and None if there is no budget to fill."""
    device = job.tier("device")
    if job.capacities[device] == UNLIMITED:
        return None
    most = min(target.positions or MOST_TOKENS, MOST_TOKENS // (job.batch or 1))
    loads: dict[int, float] = {}
    fitting, failing = 0, most + 1
    for _ in range(_PROBES):
        loads[length] = _load(target, attrs.evolve(job, sequence=length))
        fitting, failing = (length, failing) if loads[length] <= 1 else (fitting, length)
        if failing <= max(fitting * _PRECISION, fitting + 1):
            break
        length = _next_probe(loads, fitting, failing)
    return fitting


def _load(target: Target, job: Job) -> float:
    """The least share of its budget that the fullest tier must have."""
    try:
        recording = record(target, job, evicting=True)
    except zcore.ZcoreError:  # the model itself cannot take that length
        return math.inf
    job = attrs.evolve(job, on_disk=1.0 if "disk" in job.capacities else None)
    units = job.units(recording.model, recording.parts)
    return with_activations_fitted(recording, 3, units, job, at_the_limit=True).least_load


def _next_probe(loads: dict[int, float], fitting: int, failing: int) -> int:
    """Where the line through the last two probes fills the budget. It keeps clear of the ends, so that both move."""
    *_, (x0, y0), (x1, y1) = (0, 0.0), *loads.items()
    is_rising = math.isfinite(y0 + y1) and (y1 - y0) * (x1 - x0) > 0
    guess = x1 + (1 - y1) * (x1 - x0) / (y1 - y0) if is_rising else math.inf
    if not fitting < guess < failing:
        guess = math.sqrt(max(fitting, 1) * failing) if failing in loads else failing
    low = max(fitting * math.sqrt(_PRECISION), fitting + 1)
    high = failing / math.sqrt(_PRECISION) if failing in loads else failing - 1
    return int(max(low, min(guess, high, _LARGEST_LEAP * fitting or math.inf)))
