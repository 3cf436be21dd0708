"""The meetings that need every rank. Later layers hold theirs through this, and never through `Peers`.

A rank that went to such a meeting with a pass still open would leave the others waiting in that pass's collectives. So
each method here ends the open pass first, and no other code has to remember to.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.meetings import Kind, Request, Verdict, name_ranks
from zcore._runtime.control.peers import Facts, Peers
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.background import Background
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.private import PrivateWeights
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.messages import is_interrupt
from zcore._torch.layout import checksum

SAME_WRITES = "Every rank must make the same writes: seed random ones alike, and average what depends on the batch."


class Sync:
    """A `subject` completes "waits for", in errors. Ranks meet only if theirs are equal."""

    def __init__(
        self,
        peers: Peers,
        passes: Passes,
        residency: Residency,
        publication: Publication,
        private: PrivateWeights,
        background: Background,
        anticipation: Anticipation,
    ) -> None:
        self._peers, self._passes, self._residency, self._publication = peers, passes, residency, publication
        self._private, self._background, self._anticipation = private, background, anticipation
        self.rank, self.size = peers.rank, peers.size

    def agree(self, subject: str, facts: Facts = dict, advice: str = "", value: Any = None) -> Any:
        """Meet all ranks and check that their facts are equal. Returns their values, if any gave one."""
        self._passes.end()
        self._private.require_none(subject)
        return self._peers.agree(subject, facts, advice, value)

    def all_reach(self, subject: str) -> bool:
        """Meet all ranks, unless the others turn out to be waiting for something else."""
        return self.try_meet(Request(kind=Kind.TOGETHER, subject=subject, optional=True))

    def try_meet(self, request: Request) -> bool:
        """For what a rank can also do alone. Returns whether the others take part."""
        self._passes.end()
        return self._peers.meet(request).verdict == Verdict.GO

    def between_passes(self) -> None:
        """Get ready to wait, as for a team or the device: no rank is then owed a collective by this one."""
        self._passes.end()
        self._peers.wait_for_queued()

    def all_or_none(self, subject: str) -> AbstractContextManager[None]:
        """For a block that may fail on some ranks only. It then fails on all."""
        self._passes.end()
        return self._peers.all_or_none(subject)

    def require_same(self, subject: str, flat: torch.Tensor) -> None:
        digests = self.agree(subject, value=checksum(flat))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ZcoreError(
                f"Refused {subject}: the values on {name_ranks(others)} differ from those on rank 0. {SAME_WRITES}"
            )

    @contextlib.contextmanager
    def change(self, subject: str, facts: Facts = dict, advice: str = "", rewrites: bool = False) -> Iterator[None]:
        """Change shards jointly: meet all ranks, and let them read the result once the block is done.

        A step or a load `rewrites` them. The others may do their part as soon as this rank has asked for the meeting.
        So after an interrupt, or an error that only some ranks have, the shards may not belong together.
        """
        self._passes.end()
        self._private.require_none(subject)
        self._background.finish()
        self._residency.check_watched()  # a whole tensor may be the shards' own memory
        self._peers.wait_for_queued()
        self._anticipation.stop()
        with self._peers.lock:
            try:
                self._peers.agree(subject, facts, advice)
                with self.publishing(subject):
                    try:
                        yield
                    except BaseException:
                        self._publication.has_missed_a_change |= rewrites  # before the others may read
                        raise
            except BaseException as error:
                if rewrites and self.size > 1 and is_interrupt(error):
                    self._publication.tear(error)
                raise

    @contextlib.contextmanager
    def publishing(self, subject: str, transient: bool = False) -> Iterator[None]:
        """For this rank's part of the meeting that has just been held. See the note on publication."""
        try:
            with self._peers.health.joint_work(subject, transient):
                yield
        finally:
            self._publication.publish(self._peers.number)

    def meet_about_gradients(self, is_needed: Callable[[], bool]) -> None:
        """The answer runs `Responder.attend`, which completes the gradients with `Gradients.collect`."""
        self.between_passes()
        with self._peers.lock:
            if is_needed():  # a deputy thread may just have done it
                self._peers.meet(Request(kind=Kind.GRADIENTS, subject="the gradients"))

    def stepped(self) -> None:
        """A request to stop that the ranks have agreed on is due now."""
        self._peers.stop.stepped()

    def abandon(self, subject: str, error: BaseException) -> NoReturn:
        """Stop the engine, because this error has cut short a series of joint changes."""
        with self._peers.health.joint_work(subject):
            raise error

    @contextlib.contextmanager
    def indivisible(self, subject: str) -> Iterator[None]:
        """For a block that can be neither undone nor repeated. An interrupt in it stops even a lone rank's engine."""
        try:
            yield
        except BaseException as error:
            if is_interrupt(error):
                self.abandon(subject, error)
            raise

    def before_leaving(self) -> None:
        """Leaving is a meeting too, which a thread of its own goes to."""
        self._passes.end()
