"""The one exception that zcore raises on purpose, and its warnings."""

import difflib
import warnings
from collections.abc import Iterable

CLOSED = "The engine is closed, and its weights are gone. Call state_dict() before close()."
RELEASED = "This model has been released, and its weights are gone. Call state_dict() before release()."
FORKED = "A forked process cannot use a sharded model. Give it a copy.deepcopy of the model."
UNRECORDABLE = "cannot record a sharded model. Give it copy.deepcopy(model), which is whole."
UNFILLED = "was built on the meta device and has no values yet. Fill it with engine.load or load_state_dict first."


class ZcoreError(Exception):
    """Base of every error that zcore raises on purpose."""

    __module__ = "zcore"


class Warnings:
    """Gives each of an engine's warnings once. Python's own filter goes by the line, and is often reset."""

    def __init__(self) -> None:
        self._given: set[object] = set()

    def once(self, topic: object, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, stacklevel=2)


def is_interrupt(error: BaseException) -> bool:
    """KeyboardInterrupt, SystemExit and the like, which no line of the engine's raises."""
    return not isinstance(error, Exception)


def reentry(doing: str, busy_with: str) -> ZcoreError:
    return ZcoreError(
        f"Refused {doing} in the middle of {busy_with}, as from a signal handler or a hook. Nothing has changed. "
        "Set a flag there, and make this call between steps."
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
