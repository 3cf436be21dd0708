"""The one order in which activations, weights, gradients and optimizer state leave the device."""

import contextlib
import enum
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import zcore
from zcore_gemini._stats import MemStatsCollector

_WHOLE = ("unreduced", "gathered")  # parts that need no room elsewhere
_FIRST_TO_GO = (*_WHOLE, "weights", "optimizer", "gradients")  # among parts that are needed at the same time

NextUse = Callable[[int, str], float]
"""How far ahead a unit's part is needed."""


class Shards(enum.Enum):
    """When those of weights, gradients and optimizer state leave."""

    IN_TURN = enum.auto()
    LAST = enum.auto()  # after every activation that backward has not yet asked for
    NEVER = enum.auto()  # nor does any other part


class Offer(NamedTuple):
    """An activation that could leave the device."""

    unit: int
    """Backward needs it with this unit's gradients."""
    beats_a_transfer: bool
    """Whether having it again costs less than moving as many bytes away and back."""
    evict: Callable[[], int]
    """Returns the bytes that it freed."""
    has_come_back: bool = False


class _Part(NamedTuple):
    """One of a unit's that is on the device."""

    unit: int
    name: str
    size: int


class Activations(Protocol):
    """What competes with the units' parts for the device."""

    def next_to_go(self) -> Offer | None: ...

    def give_up_leftovers(self) -> bool: ...

    def recomputable(self) -> int: ...


class Evictor:
    """Activations that are cheap to recompute go first.

    The rest cost a transfer, as the units' parts do. So among all of those, what is needed furthest ahead goes first.

    On an accelerator, shards take their turn only in a step that no placement has seen the like of. Activations leave a
    block ahead of need there, so a shortage always finds some shard that is needed later than those that are left. Each
    step would lose a few more shards, and be placed anew, until the whole update was on the host.
    """

    def __init__(self, memory: zcore.Memory, stats: MemStatsCollector, moves_parts: bool) -> None:
        self._memory, self._stats, self.moves_parts = memory, stats, moves_parts
        self._on_the_host = memory.device.type == "cpu"
        self.activations: Activations | None = None
        self.overhead = 0
        """What the process takes of the host for anything but tensors."""
        self.shortages = 0
        """How often it has been asked for room."""
        self.is_at_work = False
        self.has_moved_a_part = False
        self.has_stopped_overlap = False
        self.has_released = False
        """Whether weights that linger after their use have had to go."""
        self.is_out_of_parts = False

    def free(self, size: int, next_use: NextUse, shards: Shards) -> bool:
        """Evict that many bytes, or all that can go. Returns whether there was anything."""
        if self.is_at_work:
            return False
        self.shortages += 1
        with self._working(), self._stats._activations_leave():
            return self._free(size, next_use, shards)

    def give_up(self) -> bool:
        """The last resorts before a refusal, which are slow or lose what they free. Returns whether one helped."""
        if self.is_at_work:
            return False
        return self._stop_overlapping() or (self.activations is not None and self.activations.give_up_leftovers())

    def has_a_refuge(self) -> bool:
        return self._refuge(1) is not None

    def movable(self) -> int:
        """The bytes of the units' parts that could still leave the device."""
        return sum(part.size for part in self._parts() if self._destination(part) is not None)

    def recomputable(self) -> int:
        """The bytes of activations that could make way for the units' parts.

        On the CPU none do. Recomputing is slow there, and a disk's transfers are hidden behind the computation.
        """
        return 0 if self.activations is None or self._on_the_host else self.activations.recomputable()

    def immovable(self) -> int:
        """The bytes of the units' parts that no placement would take off the device."""
        if self.moves_parts and self.has_a_refuge():
            return 0
        return sum(size for (_, name), size in self._memory.placed("device").items() if name not in _WHOLE)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self.is_at_work = True
        try:
            yield
        finally:
            self.is_at_work = False

    def _stop_overlapping(self) -> bool:
        with self._working(), self._stats._holdings_change():
            found = self._memory.stop_overlapping()
        self.has_stopped_overlap |= found
        return found

    def _free(self, size: int, next_use: NextUse, shards: Shards) -> bool:
        def lateness(part: _Part) -> tuple[float, int, int]:
            return next_use(part.unit, part.name), -_FIRST_TO_GO.index(part.name), -part.unit

        freed = 0
        parts: list[_Part] | None = [] if shards is Shards.NEVER else None  # listing them takes time
        while freed < size:
            offer = None if self.activations is None else self.activations.next_to_go()
            if offer is not None and offer.beats_a_transfer:
                freed += offer.evict()
                continue
            if parts is None:
                parts = sorted(self._parts(), key=lateness, reverse=True)
            shards_wait = shards is Shards.LAST and offer is not None and not offer.has_come_back
            part = next((each for each in parts if not shards_wait or (each.name in _WHOLE and each.size)), None)
            if offer is not None and (part is None or next_use(offer.unit, "gradients") > lateness(part)[0]):
                freed += offer.evict()
            elif part is None:
                return freed > 0 or (shards is not Shards.NEVER and self._release())
            else:
                parts.remove(part)
                if self._evict(part):
                    break  # it may not have been made yet, so what it freed has to be measured
        return True

    def _parts(self) -> list[_Part]:
        placed = self._memory.placed("device") if self.moves_parts and not self.is_out_of_parts else {}
        return [_Part(unit, name, size) for (unit, name), size in placed.items()]

    def _evict(self, part: _Part) -> bool:
        if (tier := self._destination(part)) is None:
            return False
        with self._stats._holdings_change():
            self._memory.evict(part.unit, part.name, tier)
        self.has_moved_a_part = True
        return True

    def _release(self) -> bool:
        self.is_out_of_parts = True
        with self._stats._holdings_change():
            found = self._memory.release()
        self.has_released |= found
        return found

    def _destination(self, part: _Part) -> str | None:
        if part.name == "unreduced" or (part.name == "gathered" and self._on_the_host):
            return "device"
        # Activations that have moved are in no placement, so the host itself is asked too.
        return self._refuge(part.size, skips_the_host=self._on_the_host or not self._memory.has_room(part.size))

    def _refuge(self, size: int, skips_the_host: bool = False) -> str | None:
        """The nearest other tier that has room."""
        memory = self._memory
        for tier, capacity in memory.capacities.items():
            if tier == "device" or (tier == "host" and (self._on_the_host or skips_the_host)):
                continue
            taken = self.overhead + self._stats._needs["host"] if tier == "host" else 0
            if taken + sum(memory.placed(tier).values()) + size <= capacity:
                return tier
        return None
