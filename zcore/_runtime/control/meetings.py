"""The vocabulary of meetings: what a rank asks for, and what it is told.

Note: meetings
Collectives work only if all ranks issue the same ones in the same order, but a user's ranks may not run the same code.
So before a run of collectives, each rank sends rank 0 a `Request` that says what it is waiting for. Once all have done
so, rank 0 picks the request of the lowest `Kind`. Its senders are told to go ahead. The others are told to help, by
issuing the same collectives, and then ask again. A pass that the others do not come to goes on alone, by the served
path, and so does a request that is marked as optional. Anything else that they do not come to is an error which says
where they are.
"""

import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

DEADLOCK = 2.0  # seconds for which a deadlock must persist before it is reported


class Kind(enum.IntEnum):
    """Why a rank waits. The lowest kind goes first, and ranks that wait for a later one help with it."""

    NORMS = -2  # those of some gradients
    SWEEP = -1  # one unit's weights, outside any pass
    FORWARD = 0
    BACKWARD = 1
    GRADIENTS = 2  # the first use of gradients after a backward
    TOGETHER = 3  # something that every rank must do alike: a write, the step
    EXIT = 4


class Verdict(enum.IntEnum):
    """What a rank is to do after a meeting."""

    GO = 0  # do what you asked for
    ALONE = 1  # do it without the others
    HELP = 2  # take part in another rank's request, then ask again
    FLUSH = 3  # send the owners any whole gradients, then ask again


@attrs.define(kw_only=True)
class Request:
    """What one rank brings to a meeting. It travels as JSON."""

    kind: int
    subject: str
    """Completes the phrase "waits for". Ranks meet only if theirs are equal."""
    facts: Mapping[str, Any] = attrs.Factory(dict)
    """What must be equal on all ranks."""
    advice: str = ""
    """What to do if it is not."""
    value: Any = None
    """A pass's proposed schedule; otherwise anything for all ranks to see."""
    patience: float = 0.0
    """Seconds after which a pass goes on alone."""
    optional: bool = False
    """This rank goes on alone once the others are seen to need it for something else."""
    passive: bool = False
    """This rank cannot take part in collectives now."""
    touched: str = "0"
    """The weights that have had a gradient here since gradients were last settled, as a hex mask."""
    backwards: int = 0
    """The backward passes that those came from."""
    holding: bool = False
    """Whether any of those gradients are still here, whole."""
    dropped: list[str] = attrs.Factory(list)
    """Stores that this rank has no more use for."""
    collectives: Sequence[int] = ()
    """The blocking ones that this rank has started on the user's groups, since all ranks last did something alike."""
    queued: Sequence[int] = ()
    """Likewise those that it has queued on its device."""
    stopping: bool = False
    """Whether it has had a signal to stop."""


@attrs.define(kw_only=True, eq=False)
class Answer:
    """What rank 0 has decided. It travels as JSON."""

    verdict: int
    kind: int = Kind.TOGETHER
    number: int = 0
    """Counts the meetings of all ranks."""
    value: Any = None
    freed: list[str] = attrs.Factory(list)
    """Stores that every rank has dropped."""
    error: str | None = None
    fatal: bool = False
    stopping: bool = False
    """Whether any rank has had a signal to stop. It is told only where all do something alike."""


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(ranks)
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def contrast(by_rank: Mapping[int, str], verb: str) -> str:
    """Group the ranks by what is said of them."""
    ranks: dict[str, list[int]] = {}
    for rank, text in sorted(by_rank.items()):
        ranks.setdefault(text, []).append(rank)
    return "; ".join(f"{name_ranks(members)}{verb}{text}" for text, members in list(ranks.items())[:8])
