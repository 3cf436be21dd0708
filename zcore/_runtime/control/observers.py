"""Tells the observers what happens.

Note: an observer that raises
Most events come from the middle of joint work, where an error would leave the ranks out of step and a step half done.
Something that only watches must not cost the user a run. So its error is kept, it is called no more, and the error is
raised at the next moment when the engine is at rest: as `prepare`, a step, `report` or `close` returns.
"""

import contextlib
import json
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._kernel.observer import Activity, Events, Observer
from zcore._kernel.placement import Memory
from zcore._runtime.control.rpc import Rpc, Unreachable
from zcore._runtime.control.status import TrainingThread
from zcore._runtime.control.wire import Buffers, Message
from zcore._runtime.messages import plugin_raised
from zcore._torch.autograd import in_backward
from zcore._torch.frames import place_of

UNSEEN: AbstractContextManager[None] = contextlib.nullcontext()
"""Stands in for `during` where there is nothing to tell."""

_METHODS = [name for name in vars(Observer) if not name.startswith("_")]
_IN_REVERSE = ("end", "close")
_ANSWER_SECONDS = 30.0


@contextlib.contextmanager
def updating(events: Events, units: Iterable[str]) -> Iterator[None]:
    """One call of an optimizer is the update of each unit that it covers."""
    with contextlib.ExitStack() as activities:
        for unit in dict.fromkeys(units):
            activities.enter_context(events.during("update", unit))
        yield


class Observers:
    """All of an engine's. It is the `zcore.Events` that strategies are given."""

    def __init__(self, rank: int, size: int, rpc: Rpc, training: TrainingThread) -> None:
        self._rank, self._size, self._rpc, self._training = rank, size, rpc, training
        self._labelled: Sequence[tuple[str, Observer]] = ()
        self._calls: dict[str, list[tuple[int, Callable[..., None]]]] = {method: [] for method in _METHODS}
        self._failures: list[ZcoreError] = []
        self._started = threading.Event()
        rpc.handlers["observer"] = self._on_question

    def start(self, labelled: Sequence[tuple[str, Observer]], settings: Mapping[str, str], memory: Memory) -> None:
        self._labelled = labelled
        for index, (_, observer) in enumerate(labelled):
            for name in _METHODS:  # one that is not overridden costs nothing
                if getattr(method := getattr(observer, name), "__func__", None) is not getattr(Observer, name):
                    calls = self._calls[name]
                    calls.insert(0 if name in _IN_REVERSE else len(calls), (index, method))
            try:
                observer.setup(_Run(self._rank, self._size, settings, memory, self._ask, index))
            except Exception as error:
                self._fail(index, "setup", error)
        self._started.set()
        self.raise_failure()

    def tell(self, name: str, *args: Any) -> None:
        """Call a method of each observer."""
        for index, method in self._calls[name]:
            try:
                method(*args)
            except Exception as error:
                self._fail(index, name, error)

    def during(self, kind: str, name: str) -> AbstractContextManager[None]:
        return _Span(self.tell, Activity(kind, name)) if self._is_training() else UNSEEN

    def on_the_served_path(self, name: str) -> AbstractContextManager[None]:
        """That is slow anyway, so there is time to find the user's line."""
        if not self._is_training():
            return UNSEEN
        place = place_of(self._training.thread)  # autograd's threads have none of the user's frames
        return _Span(self.tell, Activity("served", name, place.line if place else None))

    def moved(self, path: str, size: int, name: str) -> None:
        if size and self._is_training():
            self.tell("moved", path, size, name)

    def copied(self, source: torch.device, target: torch.device, size: int, name: str) -> None:
        """`moved`, if one end is the host and the other the device."""
        if source != target and (source.type == "cpu") != (target.type == "cpu"):
            self.moved("to host" if target.type == "cpu" else "to device", size, name)

    def raise_failure(self) -> None:
        """Call it when the engine is at rest."""
        if self._failures:
            raise self._failures.pop(0)

    def close(self) -> None:
        self.tell("close")
        self._calls = {method: [] for method in _METHODS}

    def _is_training(self) -> bool:
        return self._training.is_current() or in_backward()

    def _fail(self, index: int, method: str, error: Exception) -> None:
        outcome = "It is called no more. The engine's own work was completed."
        self._failures.append(plugin_raised(f"observer {self._labelled[index][0]}", method, error, outcome))
        for name in self._calls.keys() - {"close"}:  # new lists, since `tell` is going through one
            self._calls[name] = [call for call in self._calls[name] if call[0] != index]

    def _ask(self, index: int, rank: int, question: Any) -> Any:
        if not 0 <= rank < self._size:
            raise ZcoreError(f"An observer asked rank {rank}, but the ranks are 0 to {self._size - 1}.")
        if not self._started.is_set():
            raise ZcoreError("An observer cannot ask in setup(), when the other ranks' may not exist yet. Ask later.")
        request = {"observer": index, "question": json.loads(json.dumps(question))}
        if rank == self._rank:
            return self._on_question(rank, request, bytearray())[0]["answer"]
        if not self._rpc.handlers:  # it has closed
            return None
        try:
            return self._rpc.call(rank, "observer", request, timeout=_ANSWER_SECONDS)[0]["answer"]
        except Unreachable:
            return None

    def _on_question(self, sender: int, request: Message, data: bytearray) -> tuple[Message, Buffers]:
        if not self._started.wait(_ANSWER_SECONDS):
            return {"answer": None}, ()
        label, observer = self._labelled[request["observer"]]
        try:
            return {"answer": json.loads(json.dumps(observer.answer(request["question"])))}, ()
        except Exception as error:
            raise plugin_raised(f"observer {label} of rank {self._rank}", "answer", error) from error


@attrs.define(eq=False)
class _Span:
    """An activity as a block. It is a class, since a generator would take three times as long."""

    _tell: Callable[[str, Activity], None]
    _activity: Activity

    def __enter__(self) -> None:
        self._tell("begin", self._activity)

    def __exit__(self, *error: object) -> None:
        self._tell("end", self._activity)


@attrs.frozen(eq=False)
class _Run:
    """The `zcore.Run` that one observer is given."""

    rank: int
    size: int
    settings: Mapping[str, str]
    memory: Memory
    _ask: Callable[[int, int, Any], Any]
    _index: int

    def ask(self, rank: int, question: Any) -> Any:
        return self._ask(self._index, rank, question)
