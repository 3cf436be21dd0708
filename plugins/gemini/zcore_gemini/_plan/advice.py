"""What to change when nothing fits."""

from collections.abc import Iterator, Sequence

import attrs

from zcore import format_size
from zcore_gemini._plan.job import UNLIMITED, Job
from zcore_gemini._plan.option import Option
from zcore_gemini._plan.options import best, options
from zcore_gemini._plan.recording import Recording, record
from zcore_gemini._targets import Target

_MOST_RANKS = 4096
_MARGIN = 1.12  # so that a budget that is advised is not tight


def shortfall(found: Sequence[Option]) -> str:
    nearest = _nearest(found)
    sentences = [f"Nothing fits. The nearest is {nearest.label}."]
    for tier, size in nearest.peak.items():
        if size > nearest.capacities[tier]:
            parts = sorted(nearest.holds[tier].items(), key=lambda part: -part[1])
            listing = "; ".join(f"{what} {format_size(size)}" for what, size in parts)
            sentences.append(
                f"{_flag(tier)} {format_size(nearest.capacities[tier])} is too small: each rank needs "
                f"{format_size(size)} ({listing})."
            )
    return "\n".join(sentences)


def remedies(target: Target, recording: Recording, job: Job, found: Sequence[Option]) -> Iterator[str]:
    """Changes to the command line, each of which has been planned and is enough alone."""
    nearest = _nearest(found)
    short = {tier: size for tier, size in nearest.peak.items() if size > job.capacities[tier]}
    yield " ".join(f"{_flag(tier)} {format_size(size * _MARGIN)}" for tier, size in short.items())

    def fits(recording: Recording, job: Job) -> bool:
        return best(options(recording, job, stages=[3])) is not None

    if "disk" not in job.capacities:
        with_disk = attrs.evolve(job, capacities={**job.capacities, "disk": UNLIMITED})
        if option := best(options(recording, with_disk, stages=[3])):
            yield f"--disk {format_size(option.peak['disk'] * _MARGIN)}"

    counts = [job.ranks << doublings for doublings in range(1, (_MOST_RANKS // job.ranks).bit_length())]
    if counts and fits(recording, attrs.evolve(job, ranks=counts[-1])):
        yield f"--ranks {next(count for count in counts if fits(recording, attrs.evolve(job, ranks=count)))}"

    if (batch := job.batch or 1) > 1:  # the same samples in a step, with fewer activations at a time
        lighter = attrs.evolve(job, batch=1, micro_batches=job.micro_batches * batch)
        if fits(record(target, lighter), lighter):
            yield f"--batch 1 --micro-batches {lighter.micro_batches}"


def _flag(tier: str) -> str:
    return "--disk" if tier == "disk" else f"--{tier}-memory"


def _nearest(found: Sequence[Option]) -> Option:
    return min(found, key=lambda option: option.load)
