"""What `activations="auto"` makes of a job that does not fit as it is."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import attrs

import zcore
from zcore_gemini._activations.blocks import blocks_of
from zcore_gemini._arrange import PARTS, always_whole, for_overlap, share_of_activations, size_of
from zcore_gemini._plan.job import Job
from zcore_gemini._plan.ledger import IDLE
from zcore_gemini._plan.option import Option, measure, settled, with_places
from zcore_gemini._plan.recording import Event, Recording


def with_activations_fitted(
    evicting: Recording, stage: int, units: Sequence[zcore.UnitInfo], job: Job, at_the_limit: bool = False
) -> Option:
    """Logits are tiled first. Then activations and shards share the device, and activations evict what they must.

    With `at_the_limit`, shards give up all the room that they can, as they would for the longest sequence.
    """
    device = job.tier("device")
    capacity, tiled = job.capacities[device], {"tiled": evicting.tiled} if evicting.tiled else {}
    further = [tier for tier in job.capacities if tier != device and (tier != "disk" or job.on_disk is not None)]
    staying = 0 if further else sum(size_of(unit, part) for unit in units for part in PARTS)
    staying += job.process_memory * (device == "host")
    most = capacity - always_whole(units, zcore.Stage(stage)) - staying

    all_kept = _with_more_activations(evicting, lambda event: event.to_evict)
    recomputes_first = device != "host" and not at_the_limit
    unmoved = _with_more_activations(evicting, lambda event: event.to_move) if recomputes_first else all_kept
    working = most if at_the_limit else measure(all_kept, job, stage, units)
    if recomputes_first:
        working = share_of_activations(
            working, _least(evicting, stage, units, job), capacity, _wanted(stage, units, job)
        )
    places = settled(unmoved, stage, units, "auto", min(working, most), job)

    def option_for(recording: Recording) -> Option:
        return with_places(recording, stage, units, "auto", places, job)

    kept = option_for(all_kept)
    if kept.peak[device] <= capacity and not at_the_limit:
        return attrs.evolve(kept, activations=tiled)
    rooms = {tier: max(job.capacities[tier] - kept.peak[tier], 0) for tier in further}
    fewest_kept = _with_more_activations(evicting, lambda event: max(event.to_move - sum(rooms.values()), 0))
    least = _without_idle_buffers(option_for(fewest_kept), device)

    peak = max(least.peak[device], min(kept.peak[device], capacity))
    evicted = max(kept.peak[device] - peak, 0)
    unmoved_peak = option_for(unmoved).peak[device]
    spare = {device: peak - least.peak[device]} | _spread(max(unmoved_peak - peak, 0), rooms)
    holds = {tier: dict(parts) for tier, parts in least.holds.items()}
    for tier, size in spare.items():
        holds[tier]["activations"] = holds[tier].get("activations", 0) + size
    share = min(evicted / max(kept.peak[device] - unmoved_peak, 1), 1) * recomputes_first  # of what can be recomputed
    rereading = option_for(_with_blocks_read_again(evicting)) if share else least
    moved = {tier: size + round(share * (rereading.moved[tier] - size)) for tier, size in least.moved.items()}
    between_ranks = least.between_ranks + round(share * (rereading.between_ranks - least.between_ranks))
    for index, tier in enumerate(further):
        moved[tier] += 2 * job.micro_batches * sum(spare[beyond] for beyond in further[index:])
    activations = tiled | {"evicted": evicted}
    return attrs.evolve(
        least, holds=holds, moved=moved, between_ranks=between_ranks, spare=spare, activations=activations
    )


def _least(evicting: Recording, stage: int, units: Sequence[zcore.UnitInfo], job: Job) -> int:
    """What the measuring step would find that the device needs with all recomputed, but for one block."""
    block = evicting.largest_block
    recording = _with_more_activations(evicting, lambda event: min(event.to_move + block, event.to_evict))
    return measure(recording, job, stage, units)


def _wanted(stage: int, units: Sequence[zcore.UnitInfo], job: Job) -> int:
    """What shards and their transfers would take of a device with room to spare."""
    budget = job.budget(stage, job.capacities, {})
    offloaded = budget.state_tiers(units)
    weights = always_whole(units, budget.stage) or sum(unit.weights for unit in units)
    updated = [unit for index, unit in enumerate(units) if index not in offloaded]
    for_the_update = sum(size_of(unit, part) for unit in updated for part in ("gradients", "optimizer"))
    return for_overlap(units, budget) + weights + for_the_update


def _without_idle_buffers(option: Option, device: str) -> Option:
    """The engine frees those before it refuses anything."""
    parts = {part: size for part, size in option.holds[device].items() if part != IDLE}
    return attrs.evolve(option, holds={**option.holds, device: parts})


def _spread(size: int, rooms: Mapping[str, int]) -> dict[str, int]:
    """What each tier gets, the nearest first."""
    shares: dict[str, int] = {}
    for tier, room in rooms.items():
        shares[tier] = min(size - sum(shares.values()), room)
    return shares


def _with_blocks_read_again(recording: Recording) -> Recording:
    """Recomputing all of a block reads its weights as forward did, but for the last, whose result nothing saves."""
    names = {parameter: name for name, parameter in recording.model.named_parameters()}
    block_of = {names[parameter]: block for block in blocks_of(recording.model) for parameter in block.parameters()}
    reads = defaultdict[object, list[Event]](list)
    for event in recording.forward:
        if event.parameter in block_of:
            reads[block_of[event.parameter]].append(event)
    backward: list[Event] = []
    for event in recording.backward:
        backward += [*reads.pop(block_of.get(event.parameter), [])[:-1], event]
    return attrs.evolve(recording, backward=backward)


def _with_more_activations(recording: Recording, more: Callable[[Event], int]) -> Recording:
    def changed(events: Sequence[Event]) -> list[Event]:
        return [event._replace(peak=event.peak + more(event), live=event.live + more(event)) for event in events]

    return attrs.evolve(recording, forward=changed(recording.forward), backward=changed(recording.backward))
