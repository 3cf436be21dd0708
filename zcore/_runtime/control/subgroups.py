"""Meetings of some ranks in the middle of a pass. The first of them collects the notes, so rank 0 is not asked."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from zcore._runtime.control.meetings import DEADLOCK, contrast
from zcore._runtime.control.peers import Peers
from zcore._runtime.control.rpc import Unreachable
from zcore._runtime.control.wire import Buffers, Message

_LOOK = 0.1  # seconds between asking the absent where they are
_UNEQUAL = (
    "Ranks that share a batch have not made the same exchanges: one has raised an error in a pass, or has computed "
    "with a divided tensor alone"
)


class SubgroupMeetings:
    """For a topology's own collectives, such as an exchange of tokens among the ranks that share a layer's experts."""

    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._turns: Counter[tuple[int, ...]] = Counter()
        self._notes: dict[tuple[int, ...], dict[int, Any]] = {}  # by the turn and the ranks
        self._changed = threading.Condition()
        peers.rpc.handlers["subgroup"] = self._on_arrival

    def meet(self, ranks: Sequence[int], subject: str, value: Any) -> list[Any]:
        """Wait until these ranks have all come for the same subject, and return the value of each."""
        peers, start = self._peers, time.monotonic()
        peers.health.check()
        self._turns[tuple(ranks)] += 1
        request = {"key": [self._turns[tuple(ranks)], *ranks], "note": [subject, value, dict(peers.exchanges)]}
        advice = f"Ranks {list(ranks)} must all come here, in the same order"
        stuck_since = None
        while None in (notes := self._ask(ranks[0], request, subject)):
            places = peers.locator.locate_all(rank for rank, note in zip(ranks, notes, strict=True) if note is None)
            mine, now = (peers.collectives.blocking(), peers.collectives.queued()), time.monotonic()
            stuck = any(place.needs_everyone or place.waits_for(*mine) for place in places.values())
            stuck_since = (stuck_since or now) if stuck else None
            story = contrast({rank: place.text for rank, place in places.items()}, " ")
            if any(place.dead for place in places.values()):
                raise peers.health.give_up(story, subject)
            if failure := next(filter(None, (place.failure for place in places.values())), None):
                raise peers.health.give_up(f"the engine has stopped: {failure.rstrip('.')}", subject)
            if any(self._is_ahead(place.exchanges) for place in places.values()) and self._is_open(ranks, request):
                raise peers.health.give_up(f"{story}. {_UNEQUAL}", subject)
            if now - (stuck_since or now) > DEADLOCK:
                raise peers.health.give_up(f"{story}. {advice}", subject)
            if now - start > peers.timeout:
                raise peers.health.give_up(f"timeout={peers.timeout:g} s has passed, and {story}. {advice}", subject)
            for place in places.values():  # one on another route may be waiting for this rank's part of a gather
                if place.progress and (participant := peers.participant()) is not None:
                    participant.deputize(list(place.progress))
        subjects = {rank: note[0] for rank, note in zip(ranks, notes, strict=True)}
        if len(set(subjects.values())) > 1:
            raise peers.health.give_up(
                f"the ranks are out of step: {contrast(subjects, ' came for ')}. {advice}", subject
            )
        counts = [note[2] for note in notes]
        if any(len({each[team] for each in counts if team in each}) > 1 for team in set().union(*counts)):
            raise peers.health.give_up(_UNEQUAL, subject)
        return [note[1] for note in notes]

    def _is_ahead(self, exchanges: Mapping[str, int]) -> bool:
        """Whether a rank has started a collective that needs this one."""
        return any(exchanges.get(team, 0) > count for team, count in self._peers.exchanges.items())

    def _is_open(self, ranks: Sequence[int], request: Message) -> bool:
        """The meeting may have ended since this rank asked, and the others have gone on."""
        return None in self._ask(ranks[0], request, request["note"][0])

    def _on_arrival(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        turn, *ranks = request["key"]
        with self._changed:
            self._notes.pop((turn - 2, *ranks), None)  # all have read it, since all came to the next
            notes = self._notes.setdefault((turn, *ranks), {})
            notes[sender] = request["note"]
            if len(notes) == len(ranks):
                self._changed.notify_all()
            self._changed.wait_for(lambda: len(notes) == len(ranks), _LOOK)
            return {"notes": [notes.get(rank) for rank in ranks]}, ()

    def _ask(self, first: int, request: Message, subject: str) -> list[Any]:
        if first == self._peers.rank:
            return self._on_arrival(first, request, bytearray())[0]["notes"]
        try:
            return self._peers.rpc.call(first, "subgroup", request)[0]["notes"]
        except Unreachable as error:
            raise self._peers.health.give_up(str(error), subject) from None
