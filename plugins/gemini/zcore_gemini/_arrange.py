"""The arithmetic of placement: what a device needs besides shards, and which shards are worth its room."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence

from zcore import LIMITS, Budget, Stage, UnitInfo, UnitPlacement
from zcore_gemini._route import Route

PARTS = ("weights", "gradients", "optimizer")
SPARE = 32  # one part in this many of a device stays free, since later steps fragment it in other ways than the first
_CLEARLY_LESS = 0.75  # of another arrangement's cost


def size_of(unit: UnitInfo, part: str) -> int:
    return unit.masters + unit.states if part == "optimizer" else getattr(unit, part)


def always_whole(units: Sequence[UnitInfo], stage: Stage) -> int:
    """The device memory for weights that the stage keeps whole."""
    return 0 if stage.shards_weights else sum(unit.gathered for unit in units)


def for_overlap(units: Sequence[UnitInfo], budget: Budget) -> int:
    """The device memory that lets the transfers of these units overlap computation. The largest ones decide it."""
    size, stage, copies = 0, budget.stage, budget.transfers_copy
    if stage.shards_weights:
        gathers = (_in_transit(unit, unit.gathered, unit.weights * copies) for unit in units)
        size += sum(heapq.nlargest(LIMITS.gathers_in_flight, gathers))
    if stage.reduces_in_backward:
        reduces = (_in_transit(unit, unit.whole_gradients, unit.gradients * copies) for unit in units)
        size += sum(heapq.nlargest(LIMITS.reduces_in_flight, reduces))
    return size


def choices_to_prefetch(units: Sequence[UnitInfo], budget: Budget) -> Iterator[set[int]]:
    """All units, then those that need at most half the room of the largest, and so on down to none.

    An embedding or a head may be several times the size of a block. It should not keep the blocks from overlapping.
    """
    sizes = {index: for_overlap([unit], budget) for index, unit in enumerate(units)}
    while sizes:
        yield set(sizes)
        largest = max(sizes.values())
        sizes = {index: size for index, size in sizes.items() if size < largest and 2 * size <= largest}
    yield set()


def can_make_way(placement: UnitPlacement, budget: Budget) -> bool:
    """Whether a unit has anything on the device that could be evicted."""
    here = {"device", "host"} if budget.device_is_host else {"device"}
    parts = [part for part in PARTS if part != "weights" or budget.stage.shards_weights]
    can_move = bool(budget.capacities.keys() - here) and any(getattr(placement, part) in here for part in parts)
    return can_move or placement.keep_gathered or placement.keep_gradients


def share_of_activations(needs: int, least: int, capacity: int, wanted: int) -> int:
    """What a placement leaves them of an accelerator, if shards and their transfers have a use for `wanted` bytes.

    They take `needs` bytes as they are, and `least` if all that can be is recomputed. They give up that difference
    first, since there recomputing is nearly always cheaper than an update on the host or a wait for a gather.
    """
    return max(least, min(needs, capacity - capacity // SPARE - wanted))


def _in_transit(unit: UnitInfo, whole: int, shard: int) -> int:
    """Both ends of one transfer, and the bucket that a sharding strategy may copy its small tensors into."""
    return whole + shard + min(whole, LIMITS.bucketed_bytes * len(unit.parameters))


def _weights_of_an_update(unit: UnitInfo) -> int:
    """One that runs away from the weights sends them back, and fetches them first unless it has masters."""
    return unit.weights * (1 if unit.masters else 2) if unit.gradients else 0


class Arrangement:
    """Parts are given tiers one by one, and each tier's room shrinks."""

    def __init__(self, units: Sequence[UnitInfo], budget: Budget, prefetched: Collection[int], headroom: int) -> None:
        self.units, self.budget, self.prefetched = units, budget, prefetched
        self.room = {tier: budget.room(tier) for tier in budget.capacities}
        if budget.device_is_host:
            self.room["device"] = min(self.room["device"], self.room.pop("host"))
        self.room["device"] -= always_whole(units, budget.stage) + headroom
        self.room["device"] -= for_overlap([units[index] for index in prefetched], budget)
        self.headroom = headroom
        self.tiers: dict[tuple[int, str], str] = {}
        self.kept: set[int] = set()
        self.unreduced: set[int] = set()
        for index in range(len(units)):
            if not budget.stage.shards_weights:
                self.tiers[index, "weights"] = "device"  # the shard is a part of the whole
        for index, tier in budget.state_tiers(units).items():
            self.put(index, ["optimizer"], tier)

    @property
    def fits(self) -> bool:
        return all(room + self.headroom * (tier == "device") >= 0 for tier, room in self.room.items())

    def size(self, index: int, parts: Iterable[str]) -> int:
        """Of those that have no tier yet."""
        return sum(size_of(self.units[index], part) for part in parts if (index, part) not in self.tiers)

    def put(self, index: int, parts: Sequence[str], tier: str) -> None:
        tier = "device" if tier == "host" and self.budget.device_is_host else tier
        self.room[tier] -= self.size(index, parts)
        for part in parts:
            self.tiers.setdefault((index, part), tier)

    def put_if_it_fits(self, index: int, parts: Sequence[str], tier: str) -> None:
        if self.size(index, parts) <= self.room[tier]:
            self.put(index, parts, tier)

    def gathering_cost(self, index: int) -> int:
        unit = self.units[index]
        return max(unit.gathered - unit.weights * (self.tiers[index, "weights"] == "device"), 0)

    def keep_gathered(self, index: int) -> None:
        if self.budget.stage.shards_weights:
            self.room["device"] -= self.gathering_cost(index)
            self.kept.add(index)

    def keep_gradients_if_they_fit(self, index: int) -> None:
        unit = self.units[index]
        reduces_many_times = self.budget.micro_batches > 1 and self.budget.stage.reduces_in_backward
        if reduces_many_times and unit.gathered > unit.weights and 0 < unit.whole_gradients <= self.room["device"]:
            self.room["device"] -= unit.whole_gradients
            self.unreduced.add(index)

    def cost(self, route: Route) -> int:
        """The bytes that a step moves between ranks and between tiers. Those that computation waits for count twice."""
        return sum(
            self._moved_in_passes(index, route) * (1 if index in self.prefetched else 2)
            + self._moved_in_the_update(index) * 2
            for index in range(len(self.units))
            if route.uses(index)
        )

    def gathers(self, index: int, route: Route) -> int:
        """In a step, if the unit does not stay whole."""
        return route.loads(index) if index in self.prefetched else route.uses(index)

    def _moved_in_passes(self, index: int, route: Route) -> int:
        unit, stage = self.units[index], self.budget.stage
        gathers = self.gathers(index, route) if stage.shards_weights and index not in self.kept else 1
        reductions = self.budget.micro_batches if stage.reduces_in_backward and index not in self.unreduced else 1
        reduction = unit.whole_gradients - unit.gradients * (self.tiers[index, "gradients"] == "device")
        return gathers * self.gathering_cost(index) + reductions * reduction

    def _moved_in_the_update(self, index: int) -> int:
        """It runs on the device if the state is there, and otherwise on the host."""
        unit, tiers = self.units[index], {part: self.tiers[index, part] for part in PARTS}
        site = "device" if tiers["optimizer"] == "device" or self.budget.device_is_host else "host"
        sizes = {
            "weights": _weights_of_an_update(unit),
            "gradients": unit.gradients,
            "optimizer": 2 * size_of(unit, "optimizer"),
        }
        return sum(size for part, size in sizes.items() if tiers[part] != site)

    def placements(self) -> list[UnitPlacement]:
        return [
            UnitPlacement(
                **{part: self.tiers[index, part] for part in PARTS},
                keep_gathered=index in self.kept,
                prefetch=index in self.prefetched,
                keep_gradients=index in self.unreduced,
            )
            for index in range(len(self.units))
        ]


def best_of(plans: Sequence[Arrangement], route: Route) -> Arrangement:
    """Each prefetches less than the one before, and must cost clearly less to be worth that, since costs are rough.

    If none fits, it is the last, which the engine refuses with the figures.
    """
    costs = {plan: plan.cost(route) for plan in plans if plan.fits}
    least = min(costs.values(), default=0)
    return next((plan for plan, cost in costs.items() if cost * _CLEARLY_LESS <= least), plans[-1])


def by_urgency(count: int, route: Route) -> list[int]:
    """Units in the order in which they are needed once activations are at their most."""
    turn = route.turn
    return sorted(range(count), key=lambda index: route.next_use(index, "weights", turn))


def fill_the_device(plan: Arrangement, route: Route) -> None:
    """Take first what saves the most traffic for its size."""
    offers: list[tuple[float, int, Sequence[str]]] = []
    shards_weights = plan.budget.stage.shards_weights
    for index in by_urgency(len(plan.units), route):
        unit = plan.units[index]
        update = _weights_of_an_update(unit) if route.uses(index) else 0
        loads = unit.weights * plan.gathers(index, route) * shards_weights
        alone = max(loads - update, 0) / max(unit.weights, 1)
        offers.append((alone, index, ["weights"]))
        if (index, "optimizer") not in plan.tiers:
            saved = unit.gradients * route.uses(index, backward=True) + (loads if shards_weights else update)
            offers.append((saved / max(plan.size(index, PARTS), 1), index, PARTS))
    for _, index, parts in sorted(offers, key=lambda offer: -round(offer[0], 2)):
        plan.put_if_it_fits(index, parts, "device")


def spill(plan: Arrangement, route: Route) -> None:
    """Give the rest the nearest tier that has room. Optimizer state, which is used least, goes furthest."""
    nearest = [tier for tier in plan.room if tier != "device" or plan.budget.device_is_host]
    order = by_urgency(len(plan.units), route)
    for part in PARTS:
        for index in order:
            for tier in [*nearest, "device"]:
                plan.put_if_it_fits(index, [part], tier)
            plan.put(index, [part], nearest[-1])  # the engine refuses this, with the figures
