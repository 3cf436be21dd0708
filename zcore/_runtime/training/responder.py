"""What this rank does with the answer of a meeting, whether it asked for that meeting or another rank did."""

import contextlib
from collections.abc import Iterator

import torch

from zcore._runtime.control.groups import ProcessGroups
from zcore._runtime.control.meetings import Answer, Kind, Request, Verdict
from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.norms import Norms
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.reduction import Reduction
from zcore._runtime.exchange.sweeps import Sweeps
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.storage.catalog import Catalog
from zcore._runtime.storage.streams import TrainingStream
from zcore._runtime.training.gradients import Gradients


class Responder:
    """The `Participant` that `Peers` is given. When it is collected, the engine has been dropped."""

    def __init__(
        self,
        peers: Peers,
        groups: ProcessGroups,
        catalog: Catalog,
        publication: Publication,
        sync: Sync,
        passes: Passes,
        sweeps: Sweeps,
        norms: Norms,
        reduction: Reduction,
        gradients: Gradients,
        training_stream: TrainingStream,
    ) -> None:
        self._peers, self._groups, self._catalog, self._publication = peers, groups, catalog, publication
        self._sync, self._passes, self._reduction, self._gradients = sync, passes, reduction, gradients
        self._sweeps, self._norms, self._training_stream = sweeps, norms, training_stream
        self._stream = None if peers.device.type == "cpu" else torch.Stream(peers.device)

    def describe(self, request: Request) -> None:
        if not request.passive:
            self._training_stream.follow()
        request.passive |= not self._groups.usable()
        request.dropped = self._catalog.take_dropped()
        self._reduction.describe(request)

    def attend(self, answer: Answer, passive: bool) -> None:
        self._catalog.free(answer.freed)
        if answer.verdict == Verdict.FLUSH:
            with self._aside(passive):
                self._reduction.deliver_all()
        elif answer.kind == Kind.GRADIENTS:
            with self._aside(passive), self._sync.publishing("the gradients", transient=True):
                touched, anyone_holds = answer.value
                self._gradients.collect(touched, anyone_holds, only_copying=passive)
        elif answer.verdict == Verdict.HELP and answer.kind == Kind.SWEEP:
            self._sweeps.help_with(*answer.value)
        elif answer.verdict == Verdict.HELP and answer.kind == Kind.NORMS:
            self._norms.help_with(*answer.value)
        elif answer.verdict == Verdict.HELP:
            self._passes.help_with(answer.value)

    def deputize(self, overdue: list[int] | None) -> None:
        """It does not pass the gate, which the blocked thread may hold."""
        if overdue is not None:
            self._passes.catch_up(*overdue)
        else:
            self._peers.meet(Request(kind=Kind.GRADIENTS, subject="the gradients", passive=True))

    def overdue(self) -> list[int] | None:
        return self._passes.overdue() if self._stream is None else None  # a device's host never waits in a collective

    def progress(self) -> list[int]:
        return self._passes.progress()

    def wind_up(self) -> None:
        self._sync.before_leaving()

    @contextlib.contextmanager
    def _aside(self, wanted: bool) -> Iterator[None]:
        """Work on a stream of its own, since the main one may be held up by a collective of the user's."""
        if not wanted or self._stream is None or self._reduction.written is None:
            yield
            return
        with self._publication.working_on(self._stream):
            self._stream.wait_event(self._reduction.written)
            yield
            self._training_stream.record_memory()
            self._stream.record_event().synchronize()  # unlike a stream's own method, this lets other threads run
