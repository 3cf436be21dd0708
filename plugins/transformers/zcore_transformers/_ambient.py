"""Where a front end finds its engine when it is given none."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import zcore


class Session(Protocol):
    """What `zcore run` keeps in each of its processes."""

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        """The script has named some."""

    def engine(self) -> "zcore.Engine":
        """One with the settings that are known by now. Every rank calls it."""

    def preparing(self) -> None:
        """A model is about to be prepared."""

    def prepared(self) -> None:
        """It has been."""


session: Session | None = None
"""None in any other process."""

_lent: "contextvars.ContextVar[zcore.Engine | None]" = contextvars.ContextVar("engine", default=None)


def engine() -> "zcore.Engine | None":
    return _lent.get() or (None if session is None else session.engine())


@contextlib.contextmanager
def lending(lent: "zcore.Engine") -> Iterator[None]:
    """A Trainer lends its engine to the Accelerator that it makes."""
    token = _lent.set(lent)
    try:
        yield
    finally:
        _lent.reset(token)
