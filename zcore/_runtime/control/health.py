"""Whether the engine is running, has stopped after a failure, or is closed."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.coordinator import Coordinator
from zcore._runtime.control.meetings import contrast
from zcore._runtime.control.rpc import Rpc, Unreachable
from zcore._runtime.control.status import ANSWER_SECONDS, Locator, TrainingThread
from zcore._runtime.control.wire import Buffers, Message
from zcore._runtime.messages import CLOSED, as_raised, is_interrupt
from zcore._torch.errors import is_transport_error
from zcore._torch.modes import unobserved

_LONG_PAUSE = 30.0  # seconds for which native code may keep a living rank's threads from running


class Health:
    """Once one rank's engine has stopped, every rank's does at its next meeting or transfer."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        timeout: float,
        rpc: Rpc,
        locator: Locator,
        coordinator: Coordinator | None,
        training: TrainingThread,
    ) -> None:
        self._rank, self._size, self._timeout = group.rank(), group.size(), timeout
        self._rpc, self._locator, self._coordinator, self._training = rpc, locator, coordinator, training
        self.closed = False
        self.failure: str | None = None
        self.on_stop: list[Callable[[], None]] = []
        """Called when this rank learns that the engine has stopped, for any reason."""
        self.on_break: Callable[[], None] = lambda: None
        """Called when this rank gives up in the middle of joint work."""
        self._broken_by: int | None = None  # the thread that did, and so cut off the others' transfers
        rpc.handlers["fail"] = self._on_fail

    def check(self) -> None:
        if self.closed:
            raise ZcoreError(CLOSED)
        if self.failure:
            raise ZcoreError(f"The engine has stopped. {self.failure}")

    @contextlib.contextmanager
    def joint_work(self, subject: str, transient: bool = False) -> Iterator[None]:
        """Run this rank's part of collectives. An error leaves the ranks out of step, so it stops the engine.

        Work that is `transient` changes no weight or optimizer state, so a lone rank survives an interrupt in it.
        """
        thread, working = threading.get_ident(), self._training.in_joint_work
        is_outermost = thread not in working
        try:
            working.add(thread)
            with unobserved():
                yield
        except BaseException as error:
            was_cut_off = self.failure and self._broken_by not in (None, thread)
            if was_cut_off and not (is_interrupt(error) or isinstance(error, ZcoreError)):
                raise ZcoreError(f"The engine has stopped. {self.failure}") from error
            if self.failure or self.closed or (transient and self.survives(error)):
                raise
            lost = isinstance(error, Unreachable) or is_transport_error(error)
            reason = self._diagnose() if lost else f"rank {self._rank} raised {as_raised(error)} during {subject}"
            self._broken_by = thread
            message = self.stop(reason, subject if lost else None)
            self.on_break()
            if lost:
                raise ZcoreError(message) from error
            raise
        finally:
            if is_outermost:
                working.discard(thread)

    def stop(self, reason: str, awaited: str | None = None) -> str:
        """Stop the engine on all ranks, and return the message for this one. The first reason stands."""
        if self.failure is None:
            reason = self._locator.reason or reason
            self.failure = f"Rank {self._rank} waited for {awaited}, but {reason}." if awaited else f"{reason}."
            if self._coordinator:
                self._coordinator.fail(reason)
            else:
                with contextlib.suppress(ZcoreError):
                    self._tell_rank_zero(reason, ANSWER_SECONDS)
            for callback in self.on_stop:
                callback()
        return self.failure

    def give_up(self, reason: str, awaited: str) -> ZcoreError:
        """Stop the engine because joint work cannot be done. Returns the error to raise."""
        error = ZcoreError(self.stop(reason, awaited))
        self._tell_all(reason)  # before they see their transfers fail
        self.on_break()
        return error

    def pass_on_failure(self) -> None:
        """This rank is about to close. The others ask rank 0 why the engine has stopped, and would find it gone."""
        if self._coordinator and self._coordinator.failure:
            self._tell_all(self._coordinator.failure)

    def survives(self, error: BaseException) -> bool:
        """With other ranks, an interrupt may have left their collectives unmatched."""
        return self._size == 1 and is_interrupt(error)

    def interrupted(self, error: BaseException) -> bool:
        """An interrupt has left the engine's code. Returns whether the engine can go on, and otherwise stops it."""
        if self.closed or self.failure:
            return False
        if self._coordinator is not None and self.survives(error):
            self._coordinator.forget_arrivals()
            return True
        self.stop(f"rank {self._rank} raised {as_raised(error)} inside the engine")
        self.on_break()
        return False

    def rank_zero_answers(self) -> bool:
        try:
            self._tell_rank_zero(None, min(self._timeout, _LONG_PAUSE))
        except ZcoreError:
            return False
        return True

    def _diagnose(self) -> str:
        """Find the rank that a collective failed for."""
        places = self._locator.locate_all(set(range(self._size)) - {self._rank})
        failure = self._coordinator.failure if self._coordinator else None
        if not self._coordinator:
            with contextlib.suppress(ZcoreError):
                failure = self._tell_rank_zero(None, ANSWER_SECONDS)
        # Rank 0 may have closed since it was located.
        failure = failure or next((place.failure.rstrip(".") for place in places.values() if place.failure), None)
        dead = {rank: place for rank, place in places.items() if place.dead}
        story = contrast({rank: place.text for rank, place in (dead or places).items()}, " ")
        return failure or (story if dead else f"it failed or passed timeout={self._timeout:g} s: {story}")

    def _tell_all(self, reason: str) -> None:
        self._locator.reason = self._locator.reason or reason
        self._locator.locate_all(set(range(self._size)) - {self._rank})  # the reason goes along with the question

    def _tell_rank_zero(self, reason: str | None, timeout: float) -> str | None:
        """Returns the reason that stands there, if any."""
        return self._rpc.call(0, "fail", {"reason": reason}, timeout=timeout)[0]["reason"]

    def _on_fail(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        assert self._coordinator
        if request["reason"]:
            self._coordinator.fail(request["reason"])
        return {"reason": self._coordinator.failure}, ()
