"""Meetings of some ranks in the middle of a pass. The first of them collects the notes, so rank 0 is not asked."""

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from zcore._ranks.links import Buffers, Message, Unreachable
from zcore._ranks.meetings import DEADLOCK, contrast

if TYPE_CHECKING:
    from zcore._ranks.party import Party

_LOOK = 0.1  # seconds between asking the absent where they are


class Huddles:
    def __init__(self, party: "Party") -> None:
        self._party = party
        self._turns: Counter[tuple[int, ...]] = Counter()
        self._notes: dict[tuple[int, ...], dict[int, Any]] = {}  # by the turn and the ranks
        self._changed = threading.Condition()

    def meet(self, ranks: Sequence[int], subject: str, value: Any) -> list[Any]:
        party, start = self._party, time.monotonic()
        party.check()
        self._turns[tuple(ranks)] += 1
        request = {"key": [self._turns[tuple(ranks)], *ranks], "note": [subject, value]}
        advice = f"Ranks {list(ranks)} must all come here, in the same order"
        stuck_since = None
        while None in (notes := self._ask(ranks[0], request, subject)):
            places = party.locate_all(rank for rank, note in zip(ranks, notes, strict=True) if note is None)
            mine, now = (party.collectives.blocking(), party.collectives.queued()), time.monotonic()
            stuck = any(place.needs_everyone or place.waits_for(*mine) for place in places.values())
            stuck_since = (stuck_since or now) if stuck else None
            story = contrast({rank: place.text for rank, place in places.items()}, " ")
            if any(place.dead for place in places.values()):
                raise party.give_up(story, subject)
            if failure := next(filter(None, (place.failure for place in places.values())), None):
                raise party.give_up(f"the engine has stopped: {failure.rstrip('.')}", subject)
            if now - (stuck_since or now) > DEADLOCK:
                raise party.give_up(f"{story}. {advice}", subject)
            if now - start > party.timeout:
                raise party.give_up(f"timeout={party.timeout:g} s has passed, and {story}. {advice}", subject)
            for place in places.values():  # one on another route may be waiting for this rank's part of a gather
                if place.progress and (member := party.member()) is not None:
                    member.stand_in(list(place.progress))
        subjects = {rank: note[0] for rank, note in zip(ranks, notes, strict=True)}
        if len(set(subjects.values())) > 1:
            raise party.give_up(f"the ranks are out of step: {contrast(subjects, ' came for ')}. {advice}", subject)
        return [value for _, value in notes]

    def on_arrival(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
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
        if first == self._party.rank:
            return self.on_arrival(first, request, bytearray())[0]["notes"]
        try:
            return self._party.links.call(first, "huddle", request)[0]["notes"]
        except Unreachable as error:
            raise self._party.give_up(str(error), subject) from None
