"""The arithmetic of `zcore.Cut`."""

import itertools
import math
from collections.abc import Sequence

from zcore._kernel.axes import Cut


def even_cut(dim: int, length: int, ranks: int) -> Cut:
    return Cut(dim, tuple(length * index // ranks for index in range(ranks + 1)))


def length_of(cut: Cut) -> int:
    return cut.bounds[-1] * cut.repeats


def lengths_of(cut: Cut) -> list[int]:
    """What each rank has of one run."""
    return [stop - start for start, stop in itertools.pairwise(cut.bounds)]


def moved(cut: Cut, dim: int) -> Cut:
    return Cut(dim, cut.bounds, cut.repeats)


def reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """The cut that gives each rank the same elements in another shape, if one dimension can say that.

    [2, 6, 8] cut at 0, 3 and 6 of its 6 is, as [12, 8], two runs that are each cut at 0, 3 and 6.
    """
    inner = math.prod(old[cut.dim + 1 :])
    bounds = [bound * inner for bound in cut.bounds]  # in elements
    for dim, length in enumerate(new):
        row = math.prod(new[dim + 1 :])
        if row and bounds[-1] and not any(bound % row for bound in bounds) and length * row % bounds[-1] == 0:
            return Cut(dim, tuple(bound // row for bound in bounds), length * row // bounds[-1])
    return None
