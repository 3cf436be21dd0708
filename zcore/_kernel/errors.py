"""The one exception that zcore raises on purpose."""

import difflib
from collections.abc import Iterable


class ZcoreError(Exception):
    """Base of every error that zcore raises on purpose."""

    __module__ = "zcore"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f' Did you mean "{nearest[0]}"?' if nearest else ""
