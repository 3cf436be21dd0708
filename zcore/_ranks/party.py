"""One rank's membership of the engine's group: its meetings, its failure and its leaving."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import attrs
import torch
import torch.distributed as dist

from zcore._errors import CLOSED, ZcoreError, is_interrupt, reentry
from zcore._ranks.collectives import UserCollectives
from zcore._ranks.coordinator import Coordinator
from zcore._ranks.exit import leave_at_exit
from zcore._ranks.huddles import Huddles
from zcore._ranks.links import Buffers, Links, Message, Unreachable
from zcore._ranks.meetings import Answer, Kind, Request, Verdict, contrast
from zcore._ranks.roll_call import call_the_roll
from zcore._ranks.threads import engine_thread, using
from zcore._ranks.whereabouts import Lookout, Whereabouts

_ANSWER_SECONDS = 2.0  # for requests that need no work
_LONG_PAUSE = 30.0  # seconds for which native code may keep a living rank's threads from running
_WATCH_SECONDS = 0.1
_LOOKING_THREADS = 64

Facts = Mapping[str, Any] | Callable[[], Mapping[str, Any]]
"""What must be equal on all ranks. Give a function where helping another rank may change it."""


class Member(Protocol):
    """The part of a rank that has models. A party holds it weakly, so that a dropped engine is collected."""

    def describe(self, request: Request) -> None:
        """Fill in what every request says about this rank's state."""

    def attend(self, answer: Answer, passive: bool) -> None:
        """Do this rank's part of a meeting, other than what it asked for itself. See `Request.passive`."""

    def stand_in(self, overdue: list[int] | None) -> None:
        """On behalf of a blocked main thread: issue what another rank finds overdue, or else settle gradients."""

    def overdue(self) -> list[int] | None:
        """If this rank has long been waiting inside a pass: which pass, and how far it has come."""

    def progress(self) -> list[int]:
        """Which pass is open, and how far it has come."""

    def wind_up(self) -> None:
        """Finish the open pass, if there is one."""


class Party:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self.rank, self.size, self.timeout = group.rank(), group.size(), timeout
        self.member: Callable[[], Member | None] = lambda: None
        self.on_close: list[Callable[[], None]] = []
        self.on_break: Callable[[], None] = lambda: None  # when this rank gives up in the middle of joint work
        self.on_stop: list[Callable[[], None]] = []  # when it learns that the engine has stopped, for any reason
        self.lock = threading.RLock()  # one meeting at a time, stand-ins included
        self.number = 0  # of the last meeting of all ranks
        self.activity = 0  # counts uses of the models
        self.closed = False
        self.huddles = Huddles(self)
        self._failure: str | None = None
        self._reason: str | None = None  # why a rank has given up
        self._awaited: str | None = None  # by the main thread, at a meeting of all ranks
        self.device, self._process = device, os.getpid()
        self._leaving: threading.Thread | None = None
        self.collectives = UserCollectives(group)
        self.lookout = Lookout(self.collectives)
        self._meeting: str | None = None  # that the holder of the lock is in
        self._stopped = threading.Event()
        self._watchdog = engine_thread(device, self._watch)
        store = group.get_group_store()
        launches = store.add(f"zcore/launches/{self.rank}", 1)
        directory = dist.PrefixStore(f"zcore/{launches}", store)
        self.roll = call_the_roll(directory, self.rank, self.size, device, timeout)
        self.links = Links(self.rank, directory, device, timeout)
        self.links.handlers.update(meet=self._on_meet, fail=self._on_fail, locate=self._on_locate)
        self.links.handlers.update(summon=self._on_summon, huddle=self.huddles.on_arrival, queued=self._on_queued)
        self._coordinator: Coordinator | None = None
        if self.rank == 0:
            self._coordinator = Coordinator(self.size, timeout, self.locate_all, self._summon)
            self.links.on_hang_up = self._coordinator.hung_up
        if self.size > 1:
            self.links.listen(self.roll.open_address())
            self._watchdog.start()
        leave_at_exit(self)

    def meet(self, request: Request, facts: Facts = dict) -> Answer:
        """Wait for the others, helping with whatever they ask for first."""
        if not request.passive:
            self.wait_for_queued()
        with self.lock, contextlib.ExitStack() as afterwards:
            self.check()
            if self._meeting is not None:
                raise reentry(request.subject, f"a wait for {self._meeting}")
            afterwards.callback(vars(self).update, _awaited=None, _meeting=None)
            self._meeting = request.subject
            if request.kind == Kind.EXIT or (request.kind > Kind.BACKWARD and not request.passive):
                self._awaited = request.subject
            while True:
                request.facts = facts() if callable(facts) else facts
                request.collectives, request.queued = self.collectives.blocking(), self.collectives.queued()
                self._tell_member(lambda member: member.describe(request))
                answer = self._ask(request)
                if answer.error:
                    raise ZcoreError(self._fail(answer.error, request.subject) if answer.fatal else answer.error)
                if (answer.kind, answer.verdict) == (Kind.TOGETHER, Verdict.GO):
                    self.collectives.restart()
                if answer.verdict in (Verdict.GO, Verdict.ALONE):
                    self._awaited = None
                self.number = max(self.number, answer.number)
                self._tell_member(lambda member: member.attend(answer, request.passive))  # noqa: B023
                if answer.verdict in (Verdict.GO, Verdict.ALONE):
                    return answer
                request.dropped = []

    def wait_for_queued(self) -> None:
        """Wait until all ranks have started the user's collectives that this one has queued: see the note on those.

        Call it before taking the lock, so that a thread can stand in for this rank meanwhile.
        """
        counts = self.collectives.queued()
        if counts == self.collectives.joined or self.size == 1 or self._failure or self.closed:
            return
        try:
            if self._coordinator:
                failure = self._coordinator.wait_for_queued(0, counts)
            else:
                limit = self.timeout + 2 * _ANSWER_SECONDS
                failure = self.links.call(0, "queued", {"counts": counts}, timeout=limit)[0]["failure"]
        except Unreachable as error:
            failure = str(error)
        if failure:
            raise ZcoreError(self._fail(failure, "a torch.distributed collective"))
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

    @contextlib.contextmanager
    def irreversible(self, subject: str, transient: bool = False) -> Iterator[None]:
        """Run this rank's part of joint work. An error leaves the ranks out of step, so it ends the engine.

        Work that is `transient` changes no weight or optimizer state, so a lone rank survives an interrupt in it.
        """
        try:
            yield
        except BaseException as error:
            if self._failure or self.closed or (transient and self._survives(error)):
                raise
            lost = isinstance(error, Unreachable) or _is_transport_error(error)
            reason = self._diagnose() if lost else f"rank {self.rank} raised {error!r} during {subject}"
            message = self._fail(reason, subject if lost else None)
            self.on_break()
            if lost:
                raise ZcoreError(message) from error
            raise

    def call(self, rank: int, verb: str, request: Message, subject: str, **options: Any) -> bytearray:
        if self.closed:
            raise ZcoreError(CLOSED)
        self.activity += 1
        try:
            return self.links.call(rank, verb, request, **options)[1]
        except Unreachable as error:
            raise ZcoreError(self._fail(str(error), subject)) from None

    def give_up(self, reason: str, subject: str) -> ZcoreError:
        """Stop the engine on all ranks, because joint work cannot be done."""
        error = ZcoreError(self._fail(reason, subject))
        self._reason = self._reason or reason
        self.locate_all(range(self.size))  # which tells them the reason, before they see their transfers fail
        self.on_break()
        return error

    def interrupted(self, error: BaseException) -> bool:
        """An interrupt has left the engine's code. Returns whether the engine can go on, and otherwise stops it."""
        self._awaited = self._meeting = None
        if self.closed or self._failure:
            return False
        if self._coordinator is not None and self._survives(error):
            self._coordinator.forget_arrivals()
            return True
        self._fail(f"rank {self.rank} raised {error!r} inside the engine")
        self.on_break()
        return False

    def check(self) -> None:
        if self.closed:
            raise ZcoreError(CLOSED)
        if self._failure:
            raise ZcoreError(f"The engine has stopped. {self._failure}")

    def is_this_process(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._process

    def start_leaving(self, error: BaseException | None = None) -> None:
        """Go on serving until no rank needs this one, then close. After an error, do not wait."""
        if self._leaving is None and not self.closed and self.is_this_process():
            with using(self.device), contextlib.suppress(ZcoreError):  # any thread may drop an engine
                if error is not None:
                    self._fail(f"rank {self.rank} raised {error!r}")
                self._tell_member(lambda member: member.wind_up())
            self._leaving = engine_thread(self.device, self._leave)
            self._leaving.start()

    def finish_leaving(self) -> None:
        if self._leaving is not None and self.is_this_process():
            self._leaving.join()

    def _leave(self) -> None:
        with contextlib.suppress(ZcoreError):
            self.meet(Request(kind=Kind.EXIT, subject="the others to finish", passive=True))
        self.closed = True
        self._stopped.set()
        if self.size > 1:
            self._watchdog.join(_ANSWER_SECONDS)
        self.links.close()
        self.collectives.close()
        while self.on_close:
            self.on_close.pop()()

    def _survives(self, error: BaseException) -> bool:
        return self.size == 1 and is_interrupt(error)

    def _tell_member(self, action: Callable[[Member], Any]) -> Any:
        return None if (member := self.member()) is None else action(member)

    def _watch(self) -> None:
        """A rank on a shorter route may block in a collective of the user's, with part of the schedule unissued."""
        pause = _WATCH_SECONDS
        while not self._stopped.wait(pause):
            overdue = self._tell_member(lambda member: member.overdue())
            pause = min(pause * 1.2, _ANSWER_SECONDS) if overdue else _WATCH_SECONDS
            for rank in range(self.size) if overdue else ():
                with contextlib.suppress(ZcoreError):  # the transfer itself reports a dead rank
                    if rank != self.rank:
                        request = {"overdue": overdue, "collectives": self.collectives.blocking()}
                        self.links.call(rank, "summon", request, timeout=_ANSWER_SECONDS)

    def _ask(self, request: Request) -> Answer:
        try:
            if self._coordinator:
                return self._coordinator.arrive(0, request)
            # Rank 0 keeps the time. This limit is for when rank 0 itself is frozen.
            # A rank that leaves waits for as long as others work, so it asks now and then whether rank 0 lives.
            limit = self.timeout + 2 * _ANSWER_SECONDS
            lives = self._rank_zero_answers if request.kind == Kind.EXIT else None
            message = attrs.asdict(request, recurse=False)
            return Answer(**self.links.call(0, "meet", message, timeout=limit, lives=lives)[0])
        except Unreachable as error:
            return Answer(verdict=Verdict.ALONE, error=str(error), fatal=True)
        except BaseException as error:
            if not self._survives(error):
                self._fail(f"rank {self.rank} raised {error!r} while it waited for {request.subject}")
            raise

    def _rank_zero_answers(self) -> bool:
        try:
            self.links.call(0, "fail", {"reason": None}, timeout=min(self.timeout, _LONG_PAUSE))
        except ZcoreError:
            return False
        return True

    def _fail(self, reason: str, subject: str | None = None) -> str:
        """Stop the engine on all ranks, and return the message for this one."""
        if self._failure is None:
            reason = self._reason or reason
            self._failure = f"Rank {self.rank} waited for {subject}, but {reason}." if subject else f"{reason}."
            if self._coordinator:
                self._coordinator.fail(reason)
            else:
                with contextlib.suppress(ZcoreError):
                    self.links.call(0, "fail", {"reason": reason}, timeout=_ANSWER_SECONDS)
            for stop in self.on_stop:
                stop()
        return self._failure

    def _diagnose(self) -> str:
        """Find the rank that a collective failed for."""
        places = self.locate_all(set(range(self.size)) - {self.rank})
        failure = self._coordinator.failure if self._coordinator else None
        if not self._coordinator:
            with contextlib.suppress(ZcoreError):
                failure = self.links.call(0, "fail", {"reason": None}, timeout=_ANSWER_SECONDS)[0]["reason"]
        dead = {rank: place for rank, place in places.items() if place.dead}
        story = contrast({rank: place.text for rank, place in (dead or places).items()}, " ")
        return failure or (story if dead else f"it failed or passed timeout={self.timeout:g} s: {story}")

    def locate_all(self, ranks: Iterable[int]) -> dict[int, Whereabouts]:
        """At once, so that several frozen ranks take no longer than one."""
        places = dict.fromkeys(ranks, Whereabouts("does not respond"))
        queue = list(places)

        def look() -> None:
            with contextlib.suppress(IndexError, ZcoreError):
                while True:
                    rank = queue.pop()
                    places[rank] = self._locate(rank)

        threads = [engine_thread(self.device, look) for _ in queue[:_LOOKING_THREADS]]
        deadline = time.monotonic() + _ANSWER_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        queue.clear()
        return dict(places)

    def _locate(self, rank: int) -> Whereabouts:
        if rank == self.rank:
            if awaited := self._awaited:
                return Whereabouts(f"waits for {awaited}", activity=self.activity, needs_everyone=True)
            place = self.lookout.look(self.activity)
            return attrs.evolve(
                place, failure=self._failure, progress=self._tell_member(lambda member: member.progress())
            )
        if not self.links.has_listened(rank):
            return Whereabouts("is still starting")
        try:
            return Whereabouts(**self.links.call(rank, "locate", {"reason": self._reason}, timeout=_ANSWER_SECONDS)[0])
        except Unreachable as error:
            return Whereabouts("has died", dead=True) if error.dead else Whereabouts("does not respond")

    def _summon(self, rank: int) -> object:
        return self._on_summon(0, {}, bytearray()) if rank == self.rank else self.links.call(rank, "summon", {})

    def _on_meet(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        assert self._coordinator
        return attrs.asdict(self._coordinator.arrive(sender, Request(**request)), recurse=False), ()

    def _on_queued(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        assert self._coordinator
        return {"failure": self._coordinator.wait_for_queued(sender, tuple(request["counts"]))}, ()

    def _on_fail(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        assert self._coordinator
        if request["reason"]:
            self._coordinator.fail(request["reason"])
        return {"reason": self._coordinator.failure}, ()

    def _on_locate(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        self._reason = self._reason or request["reason"]
        return attrs.asdict(self._locate(self.rank)), ()

    def _on_summon(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        def stand_in() -> None:
            if self.lock.acquire(blocking=False):
                try:
                    with contextlib.suppress(ZcoreError):  # a fatal one is raised by the main thread's next call
                        self._tell_member(lambda member: member.stand_in(request.get("overdue")))
                finally:
                    self.lock.release()

        if "collectives" not in request or self._locate(self.rank).waits_for(request["collectives"], ()):
            engine_thread(self.device, stand_in).start()
        return {}, ()


def _is_transport_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error).lower())
