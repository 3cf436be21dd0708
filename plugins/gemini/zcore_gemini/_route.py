"""The order in which a step uses its units, which says what is needed furthest ahead."""

import bisect
import math
from collections import defaultdict
from collections.abc import Sequence

Stop = tuple[int, bool]
"""A unit, and whether it is entered in backward."""


class Route:
    """The order in which a step uses the units, which tells how far ahead each is needed."""

    def __init__(self, stops: Sequence[Stop]) -> None:
        self.stops = list(stops)
        self._places: defaultdict[int, list[int]] = defaultdict(list)
        for place, (unit, _) in enumerate(stops):
            self._places[unit].append(place)

    @staticmethod
    def there_and_back(units: int) -> "Route":
        return Route([(unit, False) for unit in range(units)] + [(unit, True) for unit in reversed(range(units))])

    @property
    def turn(self) -> int:
        """Where backward starts, and activations are at their most."""
        return next((place for place, (_, backward) in enumerate(self.stops) if backward), 0)

    def uses(self, unit: int, backward: bool | None = None) -> int:
        return sum(backward in (None, self.stops[place][1]) for place in self._places[unit])

    def loads(self, unit: int) -> int:
        """Its uses, but for one that follows another at once, as a head's backward does its forward."""
        return sum(not place or self.stops[place - 1][0] != unit for place in self._places[unit])

    def find(self, stop: Stop, start: int) -> int:
        """Where a step that has come to `start` is when it makes this stop."""
        places = [place for place in self._places[stop[0]] if self.stops[place] == stop]
        return places[bisect.bisect_left(places, start) % len(places)] if places else start

    def next_use(self, unit: int, part: str, now: int) -> float:
        """The update comes after the last stop, and then the route starts again."""
        places, update = self._places[unit], len(self.stops)
        if not places or part == "unreduced":  # giving that up costs only reductions, which overlap computation
            return math.inf
        ahead = places[bisect.bisect_left(places, now) :]
        if part == "optimizer":
            return update
        if part == "gradients":
            return next((place for place in ahead if self.stops[place][1]), update)
        return ahead[0] if ahead else update + 1 + places[0]
