"""Errors and warnings that several layers give."""

import warnings

from zcore._kernel.errors import ZcoreError

CLOSED = "The engine is closed, and its weights are gone. Call state_dict() before close()."
RELEASED = "This model has been released, and its weights are gone. Call state_dict() before release()."
FORKED = "A forked process cannot use a sharded model. Give it a copy.deepcopy of the model."
UNRECORDABLE = "cannot record a sharded model. Give it copy.deepcopy(model), which is whole."
UNFILLED = "was built on the meta device and has no values yet. Fill it with engine.load or load_state_dict first."
SAME_MODEL = "Every rank must build the same model."


class Warnings:
    """Gives each of an engine's warnings once. Python's own filter goes by the line, and is often reset."""

    def __init__(self) -> None:
        self._given: set[object] = set()

    def once(self, topic: object, message: str) -> None:
        if topic not in self._given:
            self._given.add(topic)
            warnings.warn(message, stacklevel=2)


def plugin_raised(plugin: str, method: str, error: Exception, outcome: str = "") -> ZcoreError:
    """`plugin` is its kind and its name."""
    text = str(error) if isinstance(error, ZcoreError) else f"{error!r}."
    named = ZcoreError(f"The {plugin} failed in {method}(): {text} {outcome}".rstrip())
    named.__cause__ = error
    return named


def is_interrupt(error: BaseException) -> bool:
    """KeyboardInterrupt, SystemExit and the like, which no line of the engine's raises."""
    return not isinstance(error, Exception)


def as_raised(error: BaseException) -> str:
    """An interrupt at the very edge of a `with` block skips its generator, which learns only that it is closed."""
    return "an interrupt such as KeyboardInterrupt" if isinstance(error, GeneratorExit) else repr(error)


def reentry(doing: str, busy_with: str) -> ZcoreError:
    return ZcoreError(
        f"Refused {doing} in the middle of {busy_with}, as from a signal handler or a hook. Nothing has changed. "
        "Set a flag there, and make this call between steps."
    )
