"""What each kind of optimizer must be able to do. No other code asks which kind it has."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.snapshots import own_copy_on_host, snapshot
from zcore._runtime.storage.units import Weight

Closure = Callable[[], Any]


class Call(NamedTuple):
    """The arguments of one call of `step`."""

    closure: Closure | None
    args: tuple[Any, ...]
    """Those after the closure."""
    kwargs: dict[str, Any]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        keywords = dict(kwargs)
        if args and callable(args[0]):
            return Call(args[0], args[1:], keywords)
        return Call(keywords.pop("closure", None), args, keywords)


class Updater(abc.ABC):
    """Takes one optimizer's steps, and keeps its state where its kind needs it."""

    def __init__(self, members: Members) -> None:
        self._members, self._optimizer = members, members.optimizer

    @abc.abstractmethod
    def step(self, call: Call) -> Any:
        """What `optimizer.step()` does and returns."""

    @abc.abstractmethod
    def redirect(self, call: Call) -> tuple[torch.optim.Optimizer, Closure | None]:
        """The class's own `step` is about to run, and cannot be cancelled. Returns what it is to run with."""

    @abc.abstractmethod
    def divide(self, members: Sequence[Member]) -> None:
        """Put any state that is whole where this kind keeps it. Call it in a joint change."""

    @abc.abstractmethod
    def load(self, state_dict: dict[str, Any]) -> None:
        """The class's own `load_state_dict`, without its rounding to the parameters' dtype. `divide` comes next."""

    def own_copy(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        """For `load`, since torch keeps the tensors that it is given, and training must not change those."""
        return snapshot(state_dict, self._optimizer, own_copy_on_host)

    def state_facts(self) -> dict[str, str]:
        """What must be equal on all ranks before `divide`."""
        return {}

    def check_loaded(self) -> None:  # noqa: B027
        """Raise if state that has just been loaded could not be divided."""

    def state_elsewhere(self, weight: Weight) -> dict[str, Any] | None:
        """A weight's state, if another rank has all of it."""
        return None

    def forget(self, weight: Weight) -> None:
        """It has been released."""
        self._optimizer.state.pop(weight.parameter, None)

    def _refuse_a_direct_step(self) -> NoReturn:
        name = type(self._optimizer).__name__
        raise ZcoreError(f"Pass {name} to engine.prepare(model, optimizer) before its first step.")
