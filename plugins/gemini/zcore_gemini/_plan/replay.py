"""Plays a recording against a model of the engine with bucket sharding, for a step after the first."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence

import attrs

from zcore import LIMITS, Stage, UnitInfo, UnitPlacement, Wait
from zcore_gemini._plan.job import AUTOCAST, KERNELS, OPTIMIZERS, Job
from zcore_gemini._plan.ledger import IDLE, Ledger
from zcore_gemini._plan.recording import Event, Recording
from zcore_gemini._targets import DTYPES

_EXACT = 4  # bytes of an element of a gradient's shard, a master or optimizer state


@attrs.define(eq=False)
class _Unit:
    """A unit, as the replay follows it."""

    info: UnitInfo
    place: UnitPlacement
    always_whole: bool
    trained: list[str]
    """The parameters that get a gradient."""
    ranks: int
    """Those that gather it together."""
    has_gradients: bool = False


def replay(
    recording: Recording, job: Job, stage: int, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement]
) -> Ledger:
    return _Replay(recording, job, Stage(stage), units, placements).step()


class _Replay:
    """Takes one step as the engine would, and writes each allocation into a ledger."""

    def __init__(
        self, recording: Recording, job: Job, stage: Stage, units: Sequence[UnitInfo], places: Sequence[UnitPlacement]
    ) -> None:
        self._recording, self._sizes, self._job, self._stage = recording, recording.sizes, job, stage
        self._arrivals = Counter(event.parameter for event in recording.backward if event.kind == "gradient")
        self._units = [
            _Unit(
                info,
                place,
                always_whole=place.keep_gathered or not stage.shards_weights,
                trained=[name for name in info.parameters if name in self._arrivals],
                ranks=job.ranks // recording.parts.get(info.parameters[0], 1),
            )
            for info, place in zip(units, places, strict=True)
        ]
        self._unit_of = {name: unit for unit in self._units for name in unit.info.parameters}
        self._ledger = Ledger(job)
        self._window: list[_Unit] = []
        self._unreduced: dict[str, int] = {}

    def step(self) -> Ledger:
        ledger, count = self._ledger, self._job.micro_batches
        ledger.add("host", "the process itself", self._job.process_memory)
        ledger.add("host", "the disk's buffers", LIMITS.staging_bytes * (self._job.on_disk is not None))
        if self._job.device == "cpu":
            largest = _EXACT * max(numel for numel, _ in self._sizes.values())
            ledger.add("host", IDLE, LIMITS.idle_buffers * largest)
        for unit in self._units:
            ledger.add("device", "weights", self._whole(unit) * unit.always_whole)
            if not unit.always_whole or ledger.apart(unit.place.weights, "device"):
                ledger.add(unit.place.weights, "weights", unit.info.weights)
            ledger.add(unit.place.optimizer, "optimizer state", unit.info.masters + unit.info.states)
        self._micro_batch(is_last=count == 1)
        if count > 2:  # the second stands for all but the first and the last
            moved, received = ledger.moved.copy(), ledger.received
            self._micro_batch(is_last=False)
            ledger.moved += Counter({tier: size * (count - 3) for tier, size in (ledger.moved - moved).items()})
            ledger.received += (ledger.received - received) * (count - 3)
        if count > 1:
            self._micro_batch(is_last=True)
        trained = [unit for unit in self._units if unit.trained]
        if not self._stage.reduces_in_backward:
            _overlapping(self._start_reduce(unit) for unit in trained)
        self._update(trained)
        _overlapping(self._start_refresh(unit) for unit in trained if unit.always_whole)
        return ledger

    def _micro_batch(self, is_last: bool) -> None:
        self._ledger.received += self._recording.exchanged
        self._pass(self._recording.forward, is_last)
        # The loss's own backward runs before the engine hears of it.
        first, *rest = self._recording.backward
        self._ledger.set("device", "activations", first.peak)
        self._ledger.set("device", "activations", first.live)
        self._keep([unit for unit in self._window if unit.place.prefetch])
        self._pass([first._replace(peak=first.live), *rest], is_last)
        self._keep([])

    def _pass(self, events: Sequence[Event], is_last: bool) -> None:
        ledger, ahead = self._ledger, deque(self._misses(events))
        awaited = {unit: sum(self._arrivals[name] for name in unit.trained) for unit in self._units}
        reducing: deque[Wait] = deque()

        def prefetch() -> Wait | None:
            return self._start_gather(ahead[0]) if ahead and ahead[0].place.prefetch else None

        gathering = prefetch()
        for kind, name, peak, live, *_ in events:
            ledger.set("device", "activations", peak)
            ledger.set("device", "activations", live)
            if kind == "end":
                break
            unit = self._unit_of[name]
            if kind == "gradient":
                self._hold(name)
                awaited[unit] -= 1
                is_due = not awaited[unit] and (is_last or not unit.place.keep_gradients)
                if is_due and self._stage.reduces_in_backward:
                    if len(reducing) >= LIMITS.reduces_in_flight:
                        reducing.popleft()()
                    reducing.append(self._start_reduce(unit))
                    while reducing and not unit.place.prefetch:
                        reducing.popleft()()
            elif not unit.always_whole:
                missing = unit not in self._window
                self._keep(_beside(self._window, unit))
                if missing:
                    arrived = gathering or self._start_gather(unit)
                    ahead.popleft()
                    gathering = prefetch()
                    arrived()
        while reducing:
            reducing.popleft()()

    def _misses(self, events: Sequence[Event]) -> Iterator[_Unit]:
        """The schedule of gathers, which the engine learns from the step before."""
        window = self._window
        for event in events:
            if event.kind == "read" and not (unit := self._unit_of[event.parameter]).always_whole:
                if unit not in window:
                    yield unit
                window = _beside(window, unit)

    def _keep(self, window: list[_Unit]) -> None:
        for unit in self._window:
            if unit not in window:
                self._ledger.add("device", "gathered weights", -self._gathered(unit))
        self._window = window

    def _start_gather(self, unit: _Unit) -> Wait:
        ledger, info, ranks = self._ledger, unit.info, unit.ranks
        packed = _packed([self._sizes[name] for name in info.parameters], ranks) * (ranks > 1)
        fetched = info.weights * (ledger.apart(unit.place.weights, "device") and ranks > 1)
        ledger.move(unit.place.weights, "device", info.weights)
        if unit.place.weights == "disk":  # it passes through the host, where the next unit's is read ahead
            ledger.briefly("host", "transfers", info.weights * (ledger.apart("host", "device") + unit.place.prefetch))
        ledger.received += info.weights * (ranks - 1)
        ledger.add("device", "gathered weights", self._gathered(unit))
        ledger.add("device", "transfers", fetched + packed // ranks)

        def wait() -> None:
            ledger.briefly("device", "transfers", packed)
            ledger.add("device", "transfers", -fetched - packed // ranks)

        return wait

    def _start_refresh(self, unit: _Unit) -> Wait:
        """New whole weights arrive while the old ones are still there."""
        arrived = self._start_gather(unit)

        def wait() -> None:
            arrived()
            self._ledger.add("device", "gathered weights", -self._gathered(unit))

        return wait

    def _hold(self, name: str) -> None:
        numel, itemsize = self._sizes[name]
        itemsize = _EXACT if self._job.precision == AUTOCAST else itemsize  # autograd undoes autocast's cast
        before = self._unreduced.get(name, 0)
        size = self._unreduced[name] = numel * (max(itemsize, _EXACT) if before else itemsize)
        if before:  # the sum is kept exactly
            self._ledger.briefly("device", "whole gradients", numel * itemsize + size * (size != before))
        self._ledger.add("device", "whole gradients", size - before)

    def _start_reduce(self, unit: _Unit) -> Wait:
        ledger, ranks, travel = self._ledger, unit.ranks, DTYPES[self._job.reduce_dtype].itemsize
        numels = [self._sizes[name][0] for name in unit.trained]
        for name, numel in zip(unit.trained, numels, strict=True):
            held = self._unreduced.pop(name)
            ledger.briefly("device", "whole gradients", numel * travel * (held != numel * travel))
            ledger.add("device", "whole gradients", numel * travel - held)
        shard, alone = sum(_shard(numel, ranks) for numel in numels), LIMITS.bucketed_bytes
        if ranks == 1:  # a large gradient is its own shard, and the bucket is that of the small ones
            buffers = sum(numel * travel for numel in numels if numel * travel < alone)
        else:
            padded = sum(_shard(numel, ranks) * ranks for numel in numels if numel % ranks and numel * travel >= alone)
            # On gloo the other ranks' parts arrive side by side, and are summed afterwards.
            parts = ranks - 1 if self._job.device == "cpu" else 1
            buffers = _packed([(numel, travel) for numel in numels], ranks) + (padded + shard * parts) * travel
        ledger.add("device", "transfers", buffers)
        ledger.received += shard * travel * (ranks - 1)

        def wait() -> None:
            ledger.add("device", "transfers", -buffers)
            ledger.add("device", "whole gradients", -sum(numels) * travel)
            ledger.move("device", unit.place.gradients, shard * _EXACT)
            if unit.has_gradients:  # it is fetched, added to and sent back
                ledger.move(
                    "host" if unit.place.gradients == "disk" else "device", unit.place.gradients, shard * _EXACT
                )
            ledger.add(unit.place.gradients, "gradients", shard * _EXACT * (not unit.has_gradients))
            unit.has_gradients = True

        return wait

    def _update(self, units: Sequence[_Unit]) -> None:
        """The optimizer runs on batches of shards, where its state is. State beyond the host is brought there."""
        ledger, scratch = self._ledger, OPTIMIZERS[self._job.optimizer].scratch
        most = LIMITS.update_batch(unit.info for unit in self._units)
        batch: Counter[str] = Counter()
        elements = previous = 0
        for unit in units:
            info, place = unit.info, unit.place
            site = "device" if place.optimizer == "device" else "host"
            state = (info.masters + info.states) / info.gradients
            copies = state * ledger.apart(place.optimizer, site) + ledger.apart(place.gradients, site)
            copies += ledger.apart(place.weights, site) and not info.masters
            foreach = KERNELS[self._job.device].foreach and site == "device"
            for name in unit.trained:
                numel, itemsize = self._sizes[name]
                shard = _shard(numel, unit.ranks)
                size = shard * _EXACT
                ledger.move(place.gradients, site, size)
                ledger.move(place.weights, site, shard * itemsize * (1 if info.masters else 2))
                ledger.move(place.optimizer, site, round(2 * size * state))
                if self._job.on_disk is not None:  # it goes piece by piece, through the disk's buffers
                    continue
                if elements + shard > most:
                    batch, elements, previous = Counter(), 0, 0
                elements += shard
                batch[site] += round(size * (copies + scratch * foreach))
                # A loop makes two temporaries for a tensor, while one of the tensor before is still alive.
                looping = 0 if foreach else scratch * (2 * size + previous)
                ledger.briefly(site, "the update's temporaries", batch[site] + looping)
                previous = size

    def _gathered(self, unit: _Unit) -> int:
        """On one rank, a shard that is on the device is the whole."""
        return self._whole(unit) * (unit.ranks > 1 or self._ledger.apart(unit.place.weights, "device"))

    def _whole(self, unit: _Unit) -> int:
        return unit.info.weights * unit.ranks


def _shard(numel: int, ranks: int) -> int:
    return -(-numel // ranks)


def _packed(tensors: Sequence[tuple[int, int]], ranks: int) -> int:
    """The bytes that are copied into a bucket."""
    small = [_shard(numel, ranks) * ranks * size for numel, size in tensors if numel * size < LIMITS.bucketed_bytes]
    return sum(small) * (len(small) > 1)


def _beside(window: list[_Unit], unit: _Unit) -> list[_Unit]:
    """The window once a unit has been read, the least recently used first."""
    others = [other for other in window if other is not unit and other.place.prefetch]
    return [*others[1 - LIMITS.resident_units :], unit]


def _overlapping(waits: Iterator[Wait]) -> None:
    """Each starts before the one before it is finished."""
    earlier: Wait | None = None
    for wait in waits:
        if earlier:
            earlier()
        earlier = wait
    if earlier:
        earlier()
