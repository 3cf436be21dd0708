"""Work that every rank does on a thread of its own while training goes on, and that ends alike on all.

Note: joint tasks
Meetings belong to the training thread, so a task holds none. Each rank's thread sends rank 0 its outcome instead.
Once rank 0 has them all it concludes the task, and every rank gets the same verdict. That needs only the connections,
so a task also ends well after the engine has stopped, unless a rank has died.
"""

import functools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.meetings import contrast, name_ranks
from zcore._runtime.control.rpc import Rpc
from zcore._runtime.control.server import Reply, encode_reply
from zcore._runtime.control.status import ANSWER_SECONDS, Locator
from zcore._runtime.control.threads import Errand
from zcore._runtime.control.wire import Message

_LOOK_SECONDS = 0.5


class Task(NamedTuple):
    """Its functions run on the task's thread."""

    subject: str
    work: Callable[[], Any]
    """On every rank. Gives a JSON value."""
    conclude: Callable[[Sequence[Any]], None]
    """On rank 0, with each rank's value, if none has failed."""
    close: Callable[[], None]
    """On every rank, whatever has happened. Rank 0's comes before any rank learns the verdict."""


class _Verdict(Future[None]):
    """A future that knows whether anybody has been told of its failure."""

    was_seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.was_seen = True
        return error


class JointTasks:
    """One task runs at a time."""

    def __init__(self, rank: int, size: int, device: torch.device, timeout: float, rpc: Rpc, locator: Locator) -> None:
        self._rank, self._size, self._timeout = rank, size, timeout
        self._rpc, self._locator = rpc, locator
        self._errand = Errand(device)
        self._verdict: _Verdict | None = None
        self._arrived = threading.Condition()
        self._outcomes: defaultdict[int, dict[int, tuple[Message, Reply]]] = defaultdict(dict)  # by task and rank
        self._given_up: dict[int, str] = {}  # why, for the ranks that are still to finish that task
        rpc.server.deferring["task"] = self._on_outcome

    def start(self, number: int, task: Task) -> Future[None]:
        """`number` tells it from other tasks, and is the same on all ranks."""
        self._verdict = verdict = _Verdict()
        verdict.set_running_or_notify_cancel()
        self._errand.start(functools.partial(self._run, number, task, verdict))
        return verdict

    def is_running(self) -> bool:
        return self._errand.is_running()

    def wait(self) -> None:
        self._errand.wait()

    def raise_failure(self) -> None:
        """That of the last task, if it has ended and nobody has asked its future."""
        if (verdict := self._verdict) is not None and verdict.done() and not verdict.was_seen:
            verdict.result()

    def _run(self, number: int, task: Task, verdict: _Verdict) -> None:
        outcome = _attempt(task.work) | {"number": number}
        if self._rank == 0:
            failure = self._conclude(task, outcome)
        else:
            limit = self._timeout + 2 * ANSWER_SECONDS
            answer = _attempt(lambda: self._rpc.call(0, "task", outcome, timeout=limit)[0]["failure"])
            failure = answer["error"] or answer["value"]
            _attempt(task.close)
        if failure:
            _failed.append((os.getpid(), verdict))
            verdict.set_exception(ZcoreError(f"{task.subject} failed: {failure}"))
        else:
            verdict.set_result(None)

    def _conclude(self, task: Task, own: Message) -> str | None:
        failure = self._await_outcomes(own["number"])
        with self._arrived:
            others = self._outcomes.pop(own["number"], {})
            if failure is not None:
                self._given_up[own["number"]] = failure
        outcomes = [own, *(outcome for _, (outcome, _) in sorted(others.items()))]
        if failure is None:
            errors = {rank: outcome["error"] for rank, outcome in enumerate(outcomes) if outcome["error"]}
            conclude = functools.partial(task.conclude, [outcome["value"] for outcome in outcomes])
            failure = contrast(errors, ": ") or _attempt(conclude)["error"]
        _attempt(task.close)
        for _, reply in others.values():
            reply(encode_reply({"failure": failure}))
        return failure

    def _await_outcomes(self, number: int) -> str | None:
        """Returns why some did not come."""
        deadline = time.monotonic() + self._timeout
        while True:
            with self._arrived:
                if self._arrived.wait_for(lambda: len(self._outcomes[number]) == self._size - 1, _LOOK_SECONDS):
                    return None
                absent = set(range(1, self._size)) - self._outcomes[number].keys()
            if dead := [rank for rank, place in self._locator.locate_all(absent).items() if place.dead]:
                return f"{name_ranks(dead)} has died."
            if time.monotonic() > deadline:
                return f"{name_ranks(absent)} did not finish within timeout={self._timeout:g} s of rank 0."

    def _on_outcome(self, sender: int, outcome: Message, reply: Reply) -> None:
        with self._arrived:
            if (failure := self._given_up.get(outcome["number"])) is None:
                self._outcomes[outcome["number"]][sender] = outcome, reply
                self._arrived.notify()
        if failure is not None:
            reply(encode_reply({"failure": failure}))


_failed: list[tuple[int, _Verdict]] = []  # each with its process. They outlive their engines.


def unseen_failures() -> list[BaseException | None]:
    return [verdict.exception() for process, verdict in _failed if process == os.getpid() and not verdict.was_seen]


def _attempt(work: Callable[[], Any]) -> Message:
    try:
        return {"value": work(), "error": None}
    except Exception as error:
        return {"value": None, "error": str(error) if isinstance(error, ZcoreError) else repr(error)}
