"""One test of the kit, and how it ends."""

import functools
import traceback
from collections.abc import Callable, Sequence

import attrs

import zcore
from zcore_zoo import simdevice
from zcore_zoo._registry import Entry
from zcore_zoo._spawn import spawn

Body = Callable[[], str | None]
"""Runs on every rank. It returns why the check could not be made, if so."""


@attrs.frozen
class Check:
    """What it runs, on how many ranks, and which strategy a failure is laid to."""

    id: str
    culprit: str
    ranks: int
    body: Body
    device: str = "cpu"
    entry: Entry | None = None
    skipped: str | None = None
    """Why it is not run, if that is known beforehand."""
    timeout: float = 180
    else_on: Sequence[int] = ()
    """If there are any, it may not be skipped: these numbers of ranks are tried in turn, until one is accepted."""

    def run(self) -> str | None:
        """Returns why it was skipped, if it was. Raises an AssertionError that names the strategy and the fault."""
        if self.skipped is not None:
            return self.skipped
        if self.entry is not None:
            self.entry.preload()
        if self.device == "sim":
            simdevice.build()
        reason = self._run_on(self.ranks)
        if reason is None or not self.else_on:
            return reason
        if all(self._run_on(ranks) for ranks in self.else_on if ranks != self.ranks):
            raise AssertionError(f"The {self.culprit} is at fault. On every number of ranks that was tried, {reason}")
        return None

    def _run_on(self, ranks: int) -> str | None:
        try:
            reasons = spawn(functools.partial(_on_device, self.device, self.body), ranks, timeout=self.timeout)
        except Exception as error:
            text = str(error) if isinstance(error, AssertionError) else f"{type(error).__name__}: {error}"
            notes = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]  # without the traceback
            notes += [f"That was on {ranks} ranks, since it refuses {self.ranks}."] * (ranks != self.ranks)
            raise AssertionError(" ".join([f"The {self.culprit} is at fault.", text, *notes])) from error
        return next(filter(None, reasons), None)


def unless_it_refuses(body: Body, module: str) -> str | None:
    """For what a strategy need not accept. An error of the engine's is no refusal, but a complaint about it.

    `module` is that of the strategy's class.
    """
    try:
        return body()
    except zcore.ZcoreError as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        source = frame.f_globals["__name__"]
        if source != module and source.partition(".")[0] == "zcore":
            raise
        return f"it refuses this: {error}"


def _on_device(device: str, body: Body) -> str | None:
    if device == "sim":
        simdevice.install()
    return body()
