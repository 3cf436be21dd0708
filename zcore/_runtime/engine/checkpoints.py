"""The engine's saves and loads, which a format carries out. One is under way at a time."""

import operator
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar

import attrs
import torch

from zcore._kernel.checkpoints import CheckpointFormat, LeftKeys, StoredSeries, TrainingState
from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, Phase
from zcore._runtime.control.tasks import JointTasks
from zcore._runtime.engine.background_saves import BackgroundSaves
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.training.batches import SharedBatches
from zcore._runtime.training.handed_out import HandedOut

_T = TypeVar("_T")


@attrs.define(eq=False)
class Checkpoints:
    """Each method but `series` is collective."""

    _gate: Gate
    _format: CheckpointFormat
    _state: TrainingState
    _publication: Publication
    _handed_out: HandedOut
    _tasks: JointTasks
    _background: BackgroundSaves
    _batches: SharedBatches

    def save(self, path: object, objects: Mapping[str, Any]) -> None:
        self.saving(self._format.save, path, objects)

    def start_save(self, path: object, objects: Mapping[str, Any]) -> Future[None]:
        return self.saving(self._format.start_save, path, objects)

    def load(self, path: object, objects: Mapping[str, Any]) -> None:
        self.loading(self._format.load, path, objects)

    def load_weights(self, model: torch.nn.Module, path: object, strict: bool) -> LeftKeys:
        return self.loading(self._format.load_weights, model, path, strict)

    def series(self, folder: object, keep: int | None, prefix: str) -> "Series":
        keep = None if keep is None else _whole_number("keep", keep, least=1)
        return Series(self, self._format.series(folder, keep, prefix))

    def saving(self, work: Callable[..., _T], *args: Any) -> _T:
        """Run a format's method, which takes the training state first."""

        def save() -> _T:
            self._publication.require_intact()
            with self._state.all_or_none("save"):
                self._batches.compare_the_rest()
                self._background.wait()
                self._tasks.raise_failure()
                self._handed_out.check_all()
            try:
                return work(self._state, *args)
            finally:
                self._background.drop_unstarted()

        return self._operate("engine.save", save)

    def loading(self, work: Callable[..., _T], *args: Any) -> _T:
        """Likewise."""

        def load() -> _T:
            self._background.wait()
            return work(self._state, *args)

        return self._operate("engine.load", load)

    def _operate(self, doing: str, work: Callable[[], _T]) -> _T:
        self._gate.require_finished(doing)
        return self._gate.run(doing, Phase.OPERATION, Phase.FREE, work)


@attrs.define(eq=False, repr=False)
class Series:
    """The checkpoints of one run, by step. `engine.checkpoints` makes it. Every rank calls its methods alike."""

    _checkpoints: Checkpoints
    _stored: StoredSeries

    def save(self, step: int, **objects: Any) -> None:
        """As `engine.save`. Once the new checkpoint is durable, the oldest are removed."""
        self._checkpoints.saving(self._stored.save, _whole_number("step", step, least=0), objects)

    def start_save(self, step: int, **objects: Any) -> Future[None]:
        """The same in the background, as `engine.start_save`."""
        return self._checkpoints.saving(self._stored.start_save, _whole_number("step", step, least=0), objects)

    def resume(self, **objects: Any) -> int | None:
        """Load the newest checkpoint that is whole, and return its step. None if the run has saved none."""
        return self._checkpoints.loading(self._stored.resume, objects)


def _whole_number(name: str, value: Any, least: int) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least:
        raise ZcoreError(f"{name} cannot be {value!r}. Give a whole number, at least {least}.")
    return number
