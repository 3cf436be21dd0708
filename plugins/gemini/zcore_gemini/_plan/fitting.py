"""What `activations="auto"` makes of a job that does not fit as it is."""

from collections.abc import Callable, Mapping, Sequence

import attrs

import zcore
from zcore_gemini._arrange import PARTS, size_of, unplaced
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.ledger import IDLE
from zcore_gemini._plan.option import Option, measure, placed
from zcore_gemini._plan.recording import Event, Recording


def with_activations_fitted(
    evicting: Recording, stage: int, units: Sequence[zcore.UnitInfo], job: Job, even_if_it_fits: bool = False
) -> Option:
    """Logits are tiled first. Then activations get all the room that shards can give up, and evict what they must."""
    device = job.tier("device")
    capacity, tiled = job.capacities[device], {"tiled": evicting.tiled} if evicting.tiled else {}
    all_kept = _with_more_activations(evicting, lambda event: event.to_evict)
    kept = placed(all_kept, stage, units, "auto", measure(all_kept, job, stage, units), job)
    if kept.peak[device] <= capacity and not even_if_it_fits:
        return attrs.evolve(kept, activations=tiled)

    further = [tier for tier in job.capacities if tier != device and (tier != "disk" or job.on_disk is not None)]
    staying = 0 if further else sum(size_of(unit, part) for unit in units for part in PARTS)
    staying += job.process_memory * (device == "host")
    working = capacity - unplaced(units, zcore.Stage(stage), prefetch=False) - staying
    kept = placed(all_kept, stage, units, "auto", working, job)
    rooms = {tier: max(job.capacities[tier] - kept.peak[tier], 0) for tier in further}
    fewest_kept = _with_more_activations(evicting, lambda event: max(event.to_move - sum(rooms.values()), 0))
    least = _without_idle_buffers(placed(fewest_kept, stage, units, "auto", working, job), device)

    peak = max(least.peak[device], min(kept.peak[device], capacity))
    evicted = max(kept.peak[device] - peak, 0)
    spare = {device: peak - least.peak[device]} | _spread(evicted, rooms)
    holds = {tier: dict(parts) for tier, parts in least.holds.items()}
    for tier, size in spare.items():
        holds[tier]["activations"] = holds[tier].get("activations", 0) + size
    moved = dict(least.moved)
    for index, tier in enumerate(further):
        moved[tier] += 2 * job.micro_batches * sum(spare[beyond] for beyond in further[index:])
    return attrs.evolve(least, holds=holds, moved=moved, spare=spare, activations=tiled | {"evicted": evicted})


def _without_idle_buffers(option: Option, device: str) -> Option:
    """The engine frees those before it refuses anything."""
    parts = {part: size for part, size in option.holds[device].items() if part != IDLE}
    return attrs.evolve(option, holds={**option.holds, device: parts})


def _spread(size: int, rooms: Mapping[str, int]) -> dict[str, int]:
    """The most that each tier gets. The engine moves less wherever it finds recomputing cheaper."""
    shares: dict[str, int] = {}
    for tier, room in rooms.items():
        shares[tier] = min(size - sum(shares.values()), room)
    return shares


def _with_more_activations(recording: Recording, more: Callable[[Event], int]) -> Recording:
    def changed(events: Sequence[Event]) -> list[Event]:
        return [event._replace(peak=event.peak + more(event), live=event.live + more(event)) for event in events]

    return attrs.evolve(recording, forward=changed(recording.forward), backward=changed(recording.backward))
