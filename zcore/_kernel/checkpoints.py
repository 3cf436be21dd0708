"""The checkpoint hook: how `engine.save` and `engine.load` store what the ranks hold.

A format owns the files. The engine owns the shards, and shows them through a `TrainingState`.
"""

import abc
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

import attrs
import torch

from zcore._kernel.axes import Mesh
from zcore._kernel.encoding import Encoding
from zcore._kernel.errors import ZcoreError

_T = TypeVar("_T")


@attrs.frozen(kw_only=True, eq=False)
class LocalShard:
    """What this rank holds of one sharded tensor. For a weight that has an fp32 master, it is of the master."""

    identity: Hashable
    """Equal for tied weights."""
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    """Shards cut the tensor's memory, which has this order."""
    mesh: Mesh
    span: slice
    """This rank's elements of that memory."""
    is_master: bool
    read: Callable[[], torch.Tensor]
    """Gives those elements, flat and on any device."""
    compact_form: torch.dtype | Encoding | None = None
    """If its slot has one, a format may store what `read_compact` gives instead."""
    read_compact: Callable[[], torch.Tensor] | None = None


class StoredTensor(Protocol):
    """A tensor in a checkpoint, which the engine reads only when it has a place for it."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def shape(self) -> torch.Size: ...

    @property
    def was_sharded(self) -> bool: ...

    @property
    def was_master(self) -> bool: ...

    def check(self, shard: LocalShard | None = None) -> None:
        """Raise a ZcoreError if the elements of a shard, or else all, could not be read."""

    def read_shard(self, shard: LocalShard, into: torch.Tensor) -> None:
        """Fill a flat host tensor of this dtype with the elements of a shard."""

    def whole(self) -> torch.Tensor:
        """On the host."""


class DividedOptimizer(Protocol):
    """An optimizer whose state is divided over the ranks: into shards, or else tensor by tensor."""

    def divide(self) -> None:
        """Divide any state that is still whole. Every rank calls it."""

    def state_dict(self) -> dict[str, Any]:
        """This rank's view: with sharded tensors as they are, and without what other ranks own."""

    def owners(self) -> list[int | None] | None:
        """If it is divided tensor by tensor: the rank that has each parameter's state."""

    def holds(self, parameter: torch.Tensor) -> bool:
        """Whether this rank keeps any of a parameter's state."""

    def stand_in(self, parameter: torch.Tensor, stored: StoredTensor) -> object:
        """What to give `begin_load` in the place of one tensor of a parameter's state."""

    def begin_load(self, state_dict: dict[str, Any]) -> None:
        """Replace the optimizer's `state` and `param_groups`. Putting the old ones back undoes it."""

    def finish_load(self) -> None:
        """Read what the stand-ins stand for. Every rank calls it, inside `TrainingState.overwrite`."""


class HeldTensor(Protocol):
    """Flat values that stay as they were at `BackgroundSaver.start`."""

    def pieces(self) -> Iterable[torch.Tensor]:
        """In order, on any device. It may be called again."""

    def release(self) -> None:
        """They have been written. Training may be waiting for that."""


class BackgroundSaver(Protocol):
    """Lets a format write while training goes on: hold each tensor, and then start."""

    def hold_shard(self, shard: LocalShard, is_steady: bool) -> HeldTensor:
        """In its compact form, if it has one. `is_steady` says that no step is expected to change it."""

    def hold(self, read: Callable[[], torch.Tensor], size: int) -> HeldTensor:
        """Any other tensor, of that many bytes."""

    def start(
        self, subject: str, write: Callable[[], Any], commit: Callable[[Sequence[Any]], None], close: Callable[[], None]
    ) -> Future[None]:
        """Every rank calls it, right after a meeting. The functions run on another thread, and hold no meeting.

        Each rank writes. If none fails, rank 0 commits with their JSON results. Each rank then closes, in any case.
        If this call is interrupted the save may go on, so leave closing to it. It may then close twice.
        """


class TrainingState(Protocol):
    """One rank's access to an engine, for the time of a save or a load."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def timeout(self) -> float:
        """The seconds for which one rank waits for another."""

    @property
    def background(self) -> BackgroundSaver: ...

    def agree(self, subject: str, facts: Mapping[str, Any] = ..., advice: str = "", value: Any = None) -> Any:
        """Meet all ranks, and raise with the advice unless their facts are equal. Gives each one's JSON value."""

    def all_or_none(self, subject: str) -> AbstractContextManager[None]:
        """For a block that may fail on some ranks only. It then fails on all."""

    def name_of(self, value: object) -> str | None:
        """That of a prepared parameter. None for anything else."""

    def inner_tensors(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor] | None:
        """Those of a quantized weight, which are saved and loaded as parameters are. None for an ordinary one."""

    def shard_of(self, tensor: torch.Tensor) -> LocalShard | None:
        """None unless this engine has sharded the tensor."""

    def has_values(self, tensor: torch.Tensor) -> bool:
        """False for a weight or buffer that was built on the meta device, and has not been filled since."""

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        """That of what `on_host` gives."""

    def on_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The exact values of any tensor, whole. One rank alone may ask."""

    def divided(self, optimizer: torch.optim.Optimizer) -> DividedOptimizer | None:
        """None if every rank has all of its state."""

    def at_rest(self, work: Callable[[], _T]) -> _T:
        """Run work that reads shards. Nothing changes them meanwhile, not even a signal's handler."""

    def overwrite(self, work: Callable[[], None]) -> None:
        """Run work that replaces shards, on every rank. If it raises, the engine stops."""

    def before_load(self, parameters: Iterable[torch.Tensor]) -> None:
        """These are about to be loaded. Call it before loading any of a model's buffers."""

    def load_weights(self, stored: Mapping[torch.Tensor, StoredTensor]) -> None:
        """Fill prepared parameters. Every rank calls it, inside `overwrite`."""

    def state_dict(self) -> dict[str, Any]:
        """The engine's own state, such as the loss scale, in Python's plain types."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Every rank calls it."""


class StateCodec(Protocol):
    """Takes one optimizer's state apart, so that it can go to another rank. It must not keep the optimizer alive."""

    def encode(self, value: Any, where: str) -> tuple[str, list[torch.Tensor]]:
        """Text and the tensors that it refers to. A ZcoreError, starting with `where`, names what cannot be saved."""

    def decode(self, text: str, tensors: Sequence[torch.Tensor]) -> Any: ...


class LeftKeys(NamedTuple):
    """What `engine.load_weights` has left, under the names that torch's `load_state_dict` uses."""

    missing_keys: list[str]
    """Those of the model that the files lack."""
    unexpected_keys: list[str]
    """Those of the files that the model lacks."""


class StoredSeries(Protocol):
    """A format's side of a `zcore.Series`."""

    def save(self, state: TrainingState, step: int, objects: Mapping[str, Any]) -> None: ...

    def start_save(self, state: TrainingState, step: int, objects: Mapping[str, Any]) -> Future[None]: ...

    def resume(self, state: TrainingState, objects: Mapping[str, Any]) -> int | None: ...


class CheckpointFormat(abc.ABC):
    """Saves and loads a user's objects by their keywords. Every rank makes the same calls."""

    @abc.abstractmethod
    def save(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def load(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> None: ...

    @abc.abstractmethod
    def codec(self, optimizer: torch.optim.Optimizer) -> StateCodec: ...

    def start_save(self, state: TrainingState, path: object, objects: Mapping[str, Any]) -> Future[None]:
        """A format that does not use `state.background` saves before it returns."""
        self.save(state, path, objects)
        done = Future[None]()
        done.set_result(None)
        return done

    def load_weights(self, state: TrainingState, model: torch.nn.Module, path: object, strict: bool) -> LeftKeys:
        raise ZcoreError(f"{type(self).__name__} cannot load weights alone. Use engine.load.")

    def series(self, folder: object, keep: int | None, prefix: str) -> StoredSeries:
        raise ZcoreError(f"{type(self).__name__} keeps no series of checkpoints. Use engine.save.")

    def close(self) -> None:  # noqa: B027
        """Give back whatever the format holds. Called when the engine closes."""
