"""The observer hook: seeing what the engine does, without changing it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import attrs
import torch

from zcore._kernel.placement import Budget, Memory, UnitInfo, UnitPlacement


@attrs.define(eq=False)
class Activity:
    """Something that the training thread spends time on. One may begin inside another."""

    kind: str
    """"gather", "reduce", "served", "transfer", "disk", "update", "ranks", "exchange" or "compute"."""
    name: str
    """The unit, tensor or optimizer that it is for, or what the ranks meet for."""
    line: str | None = None
    """On the served path: the user's line that led there, as "file:number"."""


class Events(Protocol):
    """How a strategy tells the observers of work that the engine cannot see."""

    def during(self, kind: str, name: str) -> AbstractContextManager[None]:
        """The block is an `Activity`."""

    def moved(self, path: str, size: int, name: str) -> None:
        """These bytes have been sent on their way."""


class Run(Protocol):
    """The engine, as an observer sees it."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def settings(self) -> Mapping[str, str]:
        """Those that all ranks share, as text."""

    @property
    def memory(self) -> Memory:
        """To be read only."""

    def ask(self, rank: int, question: Any) -> Any:
        """What the same observer's `answer` says on a rank, or None if that cannot be reached. Both are JSON."""


class Observer:
    """An engine has any number of these. Every method is optional, and should be quick.

    They are called in order, but `end` and `close` in reverse. Only the work of the thread that trains, and of
    autograd's, is shown. One that raises is called no more, and its error is raised when the step is complete.
    """

    def setup(self, run: Run) -> None:
        """Called at launch."""
        self.run = run

    def placed(self, units: Sequence[UnitInfo], placements: Sequence[UnitPlacement], budget: Budget) -> None:
        """The ranks have adopted a placement."""

    def prepared(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> None:
        """`engine.prepare` is about to return."""

    def begin(self, activity: Activity) -> None:
        """On an accelerator, the host gets here before the device does."""

    def end(self, activity: Activity) -> None:
        """It is given the same object as `begin`. An interrupt may skip it."""

    def moved(self, path: str, size: int, name: str) -> None:
        """Bytes of a unit or tensor travel on a path, such as "gather", "to device" or "from disk"."""

    def evicted(self, unit: UnitInfo, part: str, tier: str) -> None:
        """A watcher has moved a unit's "weights", "gradients" or "optimizer" to a tier, to make room."""

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        """`optimizer.step()` is about to return. So it is after a step that fp16 has skipped."""

    def answer(self, question: Any) -> Any:
        """For `Run.ask`. Another rank's question comes in a thread of its own, which must launch no kernel."""

    def close(self) -> None:
        """Give back whatever the observer holds. Called when the engine closes."""
