"""Says when this rank's shards may be read, by itself and by other ranks.

Note: publication
Shards change only in joint changes, which all ranks make after the same meeting, but not at the same moment. So a
request to read a shard names the last such meeting of its sender's, and waits until the owner has *published* its own
part of that one. The next change needs the sender, so the owner is further ahead only if the sender reads from inside
it. The owner's device may then be waiting for the sender in a collective, so the read must not queue behind that.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.messages import as_raised, reentry

_FINISHING = 10.0  # seconds that the device gets for the last joint change, once the engine has stopped


class Publication:
    """The threads that serve other ranks use it too, so it refers to nothing that keeps the engine alive."""

    def __init__(self, rank: int, device: torch.device, timeout: float) -> None:
        self._rank, self._device, self._timeout = rank, device, timeout
        self.number: float = 0
        """Of the last meeting whose changes are complete here."""
        self._changed = threading.Condition()
        self._ready: torch.Event | None = None  # follows those changes on the device
        self._earlier: tuple[float, torch.Event | None] = -1, None  # the number and the event before those
        self._serving = None if device.type == "cpu" else torch.Stream(device)
        self._updating: str | None = None
        self.torn: str | None = None
        """Why no shard may be read any more."""
        self.has_missed_a_change = False
        """Whether a step or a load has failed here. Its shards then go only with those of ranks where it has too."""

    def publish(self, number: float) -> None:
        """Announce that this rank has done its part of a meeting."""
        ready = None if self._serving is None else torch.accelerator.current_stream(self._device).record_event()
        with self._changed:
            if number > self.number:
                self._earlier = self.number, self._ready
            self.number, self._ready = max(self.number, number), ready
            self._changed.notify_all()

    @contextlib.contextmanager
    def updating(self, subject: str) -> Iterator[None]:
        """For a change to many shards. If it fails halfway, none of them can be read again."""
        try:
            self._updating = subject
            yield
            self._updating = None
        except BaseException as error:
            self._updating = None
            self.tear(error)
            raise

    def tear(self, error: BaseException) -> None:
        cause = as_raised(error)
        self.torn = self.torn or f"A step was left half-applied by {cause}, so the model cannot be read or saved."
        with self._changed:
            self._changed.notify_all()

    def require_at_rest(self, doing: str) -> None:
        """For this rank's own reads. Those of other ranks wait for the update to be published."""
        self.require_intact()
        if self._updating is not None:
            raise reentry(doing, self._updating)

    def require_intact(self) -> None:
        if self.torn:
            raise ZcoreError(f"{self.torn} The engine has stopped. Go back to what you last saved.")

    @contextlib.contextmanager
    def working_on(self, stream: torch.Stream, after: float = math.inf) -> Iterator[None]:
        """Put this thread's work on a stream meanwhile, after what has been published up to a number."""
        with self._changed:
            ready = self._earlier[1] if after <= self._earlier[0] else self._ready
        before = torch.accelerator.current_stream(self._device)
        torch.accelerator.set_stream(stream)  # `with stream` cannot be entered by two threads at once
        try:
            if ready is not None:
                stream.wait_event(ready)
            yield
        finally:
            torch.accelerator.set_stream(before)

    def finish_published(self) -> None:
        """Collectives are about to be aborted. If the last step still needs one, it goes on with wrong gradients."""
        deadline = time.monotonic() + min(_FINISHING, self._timeout)
        while self._ready is not None and not self._ready.query():
            if time.monotonic() > deadline:
                self.torn = "The device had not finished a step when the engine stopped, so the model cannot be read."
                return
            time.sleep(0.001)

    @contextlib.contextmanager
    def serving(self, after: float, has_missed_a_change: bool) -> Iterator[None]:
        """For a thread that answers another rank, which has published this number."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.number >= after or self.torn, self._timeout):
                raise ZcoreError(f"rank {self._rank} did not finish its last step or write within the timeout.")
        self.require_intact()
        if has_missed_a_change != self.has_missed_a_change:
            raise ZcoreError(
                "A step or a load failed on only some ranks, and was left half-applied. So the model cannot be read or "
                "saved. Go back to what you last saved."
            )
        # A stream of its own, because the main one may be held up by a collective that waits for the sender.
        aside = contextlib.nullcontext() if self._serving is None else self.working_on(self._serving, after)
        with aside, torch.no_grad():
            yield
