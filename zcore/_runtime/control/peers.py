"""One rank among the others: its meetings with them, and its leaving. See the note on meetings."""

import contextlib
import functools
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import attrs
import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.coordinator import Coordinator
from zcore._runtime.control.discovery import discover
from zcore._runtime.control.exit import leave_at_exit
from zcore._runtime.control.health import Health
from zcore._runtime.control.meetings import Answer, Kind, Request, Verdict, contrast
from zcore._runtime.control.observers import Observers
from zcore._runtime.control.rpc import Rpc, Unreachable
from zcore._runtime.control.server import Reply, encode_reply
from zcore._runtime.control.status import ANSWER_SECONDS, Locator, RankStatus, TrainingThread
from zcore._runtime.control.stop import StopRequest
from zcore._runtime.control.tasks import JointTasks
from zcore._runtime.control.threads import Errand, engine_thread, using_device
from zcore._runtime.control.user_collectives import UserCollectives
from zcore._runtime.control.wire import Buffers, Message
from zcore._runtime.messages import CLOSED, FORKED, as_raised, reentry

_WATCH_SECONDS = 0.1

_T = TypeVar("_T")
_log = logging.getLogger("zcore")

Facts = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
"""What must be equal on all ranks. Give a function where helping another rank may change it."""


class Participant(Protocol):
    """The part of a rank that has models. `Peers` holds it weakly, so that a dropped engine is collected.

    It is `Responder`.
    """

    def describe(self, request: Request) -> None:
        """Fill in what every request says about this rank's state."""

    def attend(self, answer: Answer, passive: bool) -> None:
        """Do the work that an answer calls for: complete the gradients, or help with a pass. See `Request.passive`."""

    def deputize(self, overdue: list[int] | None) -> None:
        """For a blocked main thread, in a deputy: issue what another rank finds overdue, or else settle gradients."""

    def overdue(self) -> list[int] | None:
        """If this rank has long been waiting inside a pass: which pass, and how far it has come."""

    def progress(self) -> list[int]:
        """Which pass is open, and how far it has come."""

    def wind_up(self) -> None:
        """Finish the open pass, if there is one."""


class Peers:
    """The other ranks, as this one deals with them. Its threads keep it alive until it has left."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.timeout, self.device = group.rank(), group.size(), timeout, device
        self.participant: Callable[[], Participant | None] = lambda: None
        self.on_close: list[Callable[[], None]] = []
        """Called, the last first, once no rank needs this one."""
        self.close_errors: list[ZcoreError] = []
        """What those have raised on purpose. It happens in a thread of the engine's, so they wait here."""
        self.lock = threading.RLock()
        """Held for a meeting and the work that it starts, also by a deputy of the training thread."""
        self.number = 0
        """Of the last meeting of all ranks."""
        self.activity = 0
        """Counts uses of the models."""
        self.exchanges: dict[str, int] = {}
        """The collectives that it has started with each team that shares its batch, by the team's ranks."""
        self._meeting: str | None = None  # that the holder of the lock is in
        self._awaited: str | None = None  # by the training thread, at a meeting that needs all ranks
        self._process = os.getpid()
        self._leaving = Errand(device)
        self._stopped = threading.Event()

        store = group.get_group_store()
        launches = store.add(f"zcore/launches/{self.rank}", 1)
        directory = dist.PrefixStore(f"zcore/{launches}", store)
        self.cluster = discover(directory, self.rank, self.size, device, timeout)
        self.collectives = UserCollectives(group)
        self.training = TrainingThread(self.collectives)
        self.rpc = Rpc(self.rank, directory, device, timeout)
        self.rpc.handlers["summon"] = self._on_summon
        self.observers = Observers(self.rank, self.size, self.rpc, self.training)
        self.locator = Locator(self.rank, device, self.rpc, self._status)
        self.tasks = JointTasks(self.rank, self.size, device, timeout, self.rpc, self.locator)
        self.stop = StopRequest()
        self._coordinator: Coordinator | None = None
        self._helpers = [engine_thread(device, self._watch)] if self.size > 1 else []
        if self.rank == 0:
            self._coordinator = Coordinator(self.size, timeout, self.locator.locate_all, self._summon)
            self.rpc.server.on_hang_up = self._coordinator.hung_up
            self.rpc.server.deferring.update(meet=self._on_meet, queued=self._on_queued)
            self._helpers += [engine_thread(device, self._coordinator.lookout.run)] if self.size > 1 else []
        self.health = Health(group, timeout, self.rpc, self.locator, self._coordinator, self.training)
        if self.size > 1:
            self.rpc.listen(self.cluster.open_address())
        for thread in self._helpers:
            thread.start()
        leave_at_exit(self)

    def meet(self, request: Request, facts: Facts = dict) -> Answer:
        """Wait for the others, helping with whatever they ask for first."""
        if not request.passive:
            self.wait_for_queued()
        with self.lock, contextlib.ExitStack() as afterwards:
            self.health.check()
            if self._meeting is not None:
                raise reentry(request.subject, f"a wait for {self._meeting}")
            afterwards.callback(vars(self).update, _awaited=None, _meeting=None)
            self._meeting = request.subject
            if request.kind == Kind.EXIT or (request.kind > Kind.BACKWARD and not request.passive):
                self._awaited = request.subject
            while True:
                request.facts = facts() if callable(facts) else facts
                request.collectives, request.queued = self.collectives.blocking(), self.collectives.queued()
                request.stopping = self.stop.is_received
                self._tell_participant(lambda participant: participant.describe(request))
                with self.observers.during("ranks", request.subject):
                    answer = self._ask(request)
                if answer.error:
                    raise ZcoreError(self.health.stop(answer.error, request.subject) if answer.fatal else answer.error)
                if (answer.kind, answer.verdict) == (Kind.TOGETHER, Verdict.GO):
                    self.collectives.restart()
                    self.stop.is_agreed |= answer.stopping
                if answer.verdict in (Verdict.GO, Verdict.ALONE):
                    self._awaited = None
                self.number = max(self.number, answer.number)
                self._tell_participant(lambda participant: participant.attend(answer, request.passive))  # noqa: B023
                if answer.verdict in (Verdict.GO, Verdict.ALONE):
                    return answer
                request.dropped = []

    def wait_for_queued(self) -> None:
        """Wait until all ranks have started the user's collectives that this one has queued: see the note on those.

        Call it before taking the lock, so that a deputy thread can act for this rank meanwhile.
        """
        counts = self.collectives.queued()
        if counts == self.collectives.joined or self.size == 1 or self.health.failure or self.health.closed:
            return
        try:
            with self.observers.during("ranks", "a torch.distributed collective"):
                if self._coordinator:
                    failure = self._await_reply(functools.partial(self._coordinator.await_queued, 0, counts))
                else:
                    limit = self.timeout + 2 * ANSWER_SECONDS
                    failure = self.rpc.call(0, "queued", {"counts": counts}, timeout=limit)[0]["failure"]
        except Unreachable as error:
            failure = str(error)
        if failure:
            raise ZcoreError(self.health.stop(failure, "a torch.distributed collective"))
        self.collectives.joined = counts

    def agree(self, subject: str, facts: Facts = dict, advice: str = "", value: Any = None) -> Any:
        """Meet all ranks and check that their facts are equal. Returns their values, if any gave one."""
        return self.meet(Request(kind=Kind.TOGETHER, subject=subject, advice=advice, value=value), facts).value

    @contextlib.contextmanager
    def all_or_none(self, subject: str) -> Iterator[None]:
        """Run a block that may fail on some ranks only, and then fail on all of them."""
        try:
            yield
        except Exception as error:
            text = str(error) if isinstance(error, ZcoreError) else repr(error)
            with contextlib.suppress(ZcoreError):  # this rank's own error says more
                self.agree(subject, value=text)
            raise
        errors = {rank: text for rank, text in enumerate(self.agree(subject) or ()) if text}
        if errors:
            raise ZcoreError(f"{subject} failed on {contrast(errors, ': ')}")

    def call(self, rank: int, verb: str, request: Message, subject: str, **options: Any) -> bytearray:
        """Run a handler on another rank, and return the bytes of its reply. If it is gone, the engine stops."""
        if self.health.closed:
            raise ZcoreError(CLOSED)
        self.activity += 1
        try:
            return self.rpc.call(rank, verb, request, **options)[1]
        except Unreachable as error:
            raise ZcoreError(self.health.stop(str(error), subject)) from None

    def interrupted(self, error: BaseException) -> bool:
        """As `Health.interrupted`. Any meeting that was under way is over."""
        self._awaited = self._meeting = None
        return self.health.interrupted(error)

    def is_this_process(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._process

    def start_leaving(self, error: BaseException | None = None) -> None:
        """Go on serving until no rank needs this one, then close. After an error, do not wait."""
        if not self._leaving.is_running() and not self.health.closed and self.is_this_process():
            with using_device(self.device), contextlib.suppress(ZcoreError):  # any thread may drop an engine
                if error is not None:
                    self.health.stop(f"rank {self.rank} raised {as_raised(error)}")
                self._tell_participant(lambda participant: participant.wind_up())
            self._leaving.start(self._leave)

    def finish_leaving(self) -> None:
        self._leaving.wait()

    def _leave(self) -> None:
        with contextlib.suppress(ZcoreError):
            self.meet(Request(kind=Kind.EXIT, subject="the others to finish", passive=True))
        self.tasks.wait()
        self.health.pass_on_failure()
        self.health.closed = True
        self._stopped.set()
        if self._coordinator:
            self._coordinator.lookout.stop()
        for thread in self._helpers:
            thread.join(ANSWER_SECONDS)
        self.rpc.close()
        self.collectives.close()
        while self.on_close:
            try:
                self.on_close.pop()()
            except Exception as error:  # the rest must still be given back
                _log.exception("Closing the engine on rank %d:", self.rank)
                self.close_errors += [error] if isinstance(error, ZcoreError) else []

    def _tell_participant(self, action: Callable[[Participant], Any]) -> Any:
        return None if (participant := self.participant()) is None else action(participant)

    def _watch(self) -> None:
        """A rank on a shorter route may block in a collective of the user's, with part of the schedule unissued."""
        pause = _WATCH_SECONDS
        while not self._stopped.wait(pause):
            overdue = self._tell_participant(lambda participant: participant.overdue())
            pause = min(pause * 1.2, ANSWER_SECONDS) if overdue else _WATCH_SECONDS
            for rank in range(self.size) if overdue else ():
                with contextlib.suppress(ZcoreError):  # the transfer itself reports a dead rank
                    if rank != self.rank:
                        request = {"overdue": overdue, "collectives": self.collectives.blocking()}
                        self.rpc.call(rank, "summon", request, timeout=ANSWER_SECONDS)

    def _ask(self, request: Request) -> Answer:
        try:
            if self._coordinator:
                return self._await_reply(functools.partial(self._coordinator.arrive, 0, request))
            # Rank 0 keeps the time. This limit is for when rank 0 itself is frozen.
            # A rank that leaves waits for as long as others work, so it asks now and then whether rank 0 lives.
            limit = self.timeout + 2 * ANSWER_SECONDS
            lives = self.health.rank_zero_answers if request.kind == Kind.EXIT else None
            message = attrs.asdict(request, recurse=False)
            return Answer(**self.rpc.call(0, "meet", message, timeout=limit, lives=lives)[0])
        except Unreachable as error:
            return Answer(verdict=Verdict.ALONE, error=str(error), fatal=True)
        except BaseException as error:
            if not self.health.survives(error):
                self.health.stop(f"rank {self.rank} raised {as_raised(error)} while it waited for {request.subject}")
            raise

    def _await_reply(self, ask: Callable[[Callable[[_T], None]], None]) -> _T:
        """Rank 0's own request goes through its server too, so that it returns only once the others have been told.

        Its script may next wait for the device with the GIL held, as `torch.save` does. No reply could then be sent,
        and the others would never join the collective that it waits for.
        """
        replies, soon = queue.SimpleQueue[_T](), self.rpc.server.call_soon
        soon(lambda: ask(lambda reply: soon(lambda: replies.put(reply))))
        while self.size == 1 or self.rpc.server.is_listening:
            with contextlib.suppress(queue.Empty):
                return replies.get(timeout=ANSWER_SECONDS)
        raise ZcoreError(FORKED if self.rpc.inherited else CLOSED)

    def _status(self) -> RankStatus:
        if awaited := self._awaited:
            return RankStatus(f"waits for {awaited}", activity=self.activity, needs_everyone=True)
        progress = self._tell_participant(lambda participant: participant.progress())
        status = self.training.status(self.activity)
        return attrs.evolve(status, failure=self.health.failure, progress=progress, exchanges=dict(self.exchanges))

    def _summon(self, rank: int) -> object:
        return self._on_summon(0, {}, bytearray()) if rank == self.rank else self.rpc.call(rank, "summon", {})

    def _on_meet(self, sender: int, request: Message, reply: Reply) -> None:
        assert self._coordinator
        self._coordinator.arrive(sender, Request(**request), lambda answer: reply(_encoded(answer)))

    def _on_queued(self, sender: int, request: Message, reply: Reply) -> None:
        assert self._coordinator
        counts = tuple(request["counts"])
        self._coordinator.await_queued(sender, counts, lambda failure: reply(encode_reply({"failure": failure})))

    def _on_summon(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        def deputize() -> None:
            if self.lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(ZcoreError):  # a fatal one is raised by the main thread's next call
                        self._tell_participant(lambda participant: participant.deputize(request.get("overdue")))
                finally:
                    self.lock.release()

        if "collectives" not in request or self._status().waits_for(request["collectives"], ()):
            engine_thread(self.device, deputize).start()
        return {}, ()


@functools.lru_cache(maxsize=2)
def _encoded(answer: Answer) -> bytes:
    """Once for all the ranks that get it."""
    return encode_reply(attrs.asdict(answer, recurse=False))
