"""The user's handle."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from types import TracebackType
from typing import Any, Self, TypeVar, overload

import attrs
import torch
from torch.distributed.device_mesh import DeviceMesh

from zcore._kernel.activations import ActivationStrategy
from zcore._kernel.checkpoints import LeftKeys
from zcore._kernel.errors import ZcoreError
from zcore._kernel.offload import OffloadStrategy
from zcore._kernel.placement import PlacementStrategy
from zcore._kernel.sharding import ShardingStrategy
from zcore._kernel.topology import TopologyStrategy
from zcore._runtime.control.gate import Gate, Phase
from zcore._runtime.control.peers import Peers
from zcore._runtime.engine.arrangement import Arrangement
from zcore._runtime.engine.checkpoints import Checkpoints, Series
from zcore._runtime.engine.plugins import Plugins
from zcore._runtime.engine.recipe import Recipe, RecipeKeeper
from zcore._runtime.engine.teardown import Closer, Releaser
from zcore._runtime.exchange.private import PrivateWeights
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.model.late_precision import LatePrecision
from zcore._runtime.model.prepare import Preparer
from zcore._runtime.optimizer.kinds import states_per_weight
from zcore._runtime.optimizer.optimizers import Optimizers
from zcore._runtime.storage.wrapping import ExpectedState
from zcore._runtime.tensor.backing import Backing
from zcore._runtime.tensor.formats import all_behind, weights_behind
from zcore._runtime.tensor.paged import weight_of
from zcore._runtime.training.clipping import Clipper
from zcore._runtime.training.initializer import Initializer, is_early, make_whole
from zcore._runtime.training.pager import Pager
from zcore._runtime.training.rescaling import Rescaler
from zcore._torch.tensors import tree_leaves

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


@attrs.define(eq=False, repr=False, slots=False)
class Engine:
    """Made by `zcore.launch`. As a context manager, it closes on exit."""

    _gate: Gate
    _peers: Peers
    _sync: Sync
    _private: PrivateWeights
    _plugins: Plugins
    _arrangement: Arrangement
    _backing: Backing
    _rescaler: Rescaler
    _initializer: Initializer
    _pager: Pager
    _clipper: Clipper
    _precision: LatePrecision
    _recipe: RecipeKeeper
    _preparer: Preparer
    _optimizers: Optimizers
    _checkpoints: Checkpoints
    _releaser: Releaser
    _closer: Closer

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def world_size(self) -> int:
        return self._peers.size

    @property
    def data_rank(self) -> int:
        """Which share of the data this rank reads. Ranks that share a batch have the same."""
        return self._arrangement.data_rank

    @property
    def data_size(self) -> int:
        """The number of distinct batches in one forward pass of all ranks."""
        return self._arrangement.data_size

    def device_mesh(self) -> DeviceMesh:
        """The grid of ranks, with its named axes. Every rank calls it."""
        return self._operate("engine.device_mesh", self._arrangement.device_mesh)

    @property
    def device(self) -> torch.device:
        return self._peers.device

    @property
    def sharding(self) -> ShardingStrategy:
        return self._plugins.sharding

    @property
    def placement(self) -> PlacementStrategy:
        return self._plugins.placement

    @property
    def activations(self) -> ActivationStrategy:
        return self._plugins.activations

    @property
    def offload(self) -> OffloadStrategy:
        return self._plugins.offload

    @property
    def topology(self) -> TopologyStrategy:
        return self._plugins.topology

    @property
    def precision(self) -> str:
        """The one that the next model is prepared in."""
        return self._precision.settings.precision

    def prefer_precision(self, precision: str) -> None:
        """Prepare further models in this precision, unless the settings state one. Every rank calls it."""
        self._precision.prefer(precision)

    def take_recipe(self) -> Recipe:
        """The setting `recipe`. The caller undertakes to follow it, so `prepare` no longer refuses it."""
        return self._recipe.take()

    def all_ranks_reach(self, place: str) -> bool:
        """Wait for the others to make this call too. False once they turn out to be waiting for something else."""
        return self._operate("engine.all_ranks_reach", self._sync.all_reach, place)

    def allow_private_writes(self) -> None:
        """From now on one rank alone may write to weights, if it puts them back before it trains on.

        Every rank calls it.
        """
        self._private.are_allowed = True

    @property
    def skipped_steps(self) -> int:
        """The steps that fp16 has skipped because a gradient overflowed."""
        return self._rescaler.scale.skipped_steps

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by, and so what hooks see gradients multiplied by. 1 but for fp16."""
        return self._rescaler.scale.value

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        """Every rank sets the same. It has no effect unless the scale is dynamic."""
        self._rescaler.set(value)

    def init(self) -> contextlib.AbstractContextManager[None]:
        """Shard parameters as they are made inside. They get the values that rank 0 would get without it."""
        return self._initializer.building(self._backing)

    def undo_init(self, model: torch.nn.Module) -> bool:
        """Make whole again what `init` has sharded and `prepare` has not taken, and say whether there was any.

        One rank alone may do so.
        """
        early = list(filter(is_early, all_behind(model.parameters())))
        for parameter in early:
            make_whole(parameter)
        return bool(early)

    @overload
    def prepare(self, model: _Model, optimizer: None = None) -> tuple[_Model, None]: ...

    @overload
    def prepare(self, model: _Model, optimizer: _Optimizer) -> tuple[_Model, _Optimizer]: ...

    def prepare(self, model: Any, optimizer: Any = None) -> tuple[Any, Any]:
        """Shard a model and its optimizer in place, and return them. Rank 0's weights and buffers win."""
        return self._operate("engine.prepare", self._prepare, model, optimizer)

    def _prepare(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        def check() -> Mapping[torch.Tensor, ExpectedState]:
            if not isinstance(model, torch.nn.Module):
                raise ZcoreError(f"prepare() takes a torch.nn.Module first, not a {type(model).__name__}.")
            if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
                raise ZcoreError(f"prepare() takes a torch.optim.Optimizer second, not a {type(optimizer).__name__}.")
            state = tree_leaves([*getattr(optimizer, "state", {}).values()])
            if any(getattr(leaf, "is_meta", False) for leaf in state):
                raise ZcoreError(f"{type(optimizer).__name__} has state on the meta device. Make it after prepare.")
            self._recipe.check_loop()
            return states_per_weight(optimizer)

        self._preparer.prepare(model, type(optimizer).__name__, check)
        if optimizer is not None:
            self._optimizers.bind(optimizer).divide()
        self._peers.observers.tell("prepared", model, optimizer)
        self._peers.observers.raise_failure()
        return model, optimizer

    def release(self, model: torch.nn.Module) -> None:
        """Give back the memory of a prepared model, and of its optimizers' state. Every rank calls it."""
        self._operate("engine.release", self._releaser.release, model)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)`, with the loss scaling that fp16 needs."""
        self._rescaler.scale.backward(loss, **options)

    def clip_grad_norm_(
        self, model: torch.nn.Module | Iterable[torch.Tensor], max_norm: float, norm_type: float = 2.0
    ) -> torch.Tensor:
        """Clip the gradients of a model, or of some parameters, by their global norm, and return that norm."""
        max_norm, norm_type = float(max_norm), float(norm_type)
        if math.isnan(max_norm) or max_norm < 0 or not norm_type > 0:
            raise ZcoreError(f"max_norm={max_norm} must not be negative, and norm_type={norm_type} must be positive.")
        parameters = model.parameters() if isinstance(model, torch.nn.Module) else model
        weights = []
        for parameter in [parameters] if isinstance(parameters, torch.Tensor) else parameters:
            weight = weight_of(parameter)
            if weight is not None and self._optimizers.owns(weight):
                weights.append(weight)
            elif parameter.requires_grad:
                raise ZcoreError("clip_grad_norm_ was given parameters that this engine has not prepared.")
        return self._clipper.clip(weights, max_norm, norm_type)

    @contextlib.contextmanager
    def gathered(self, model: torch.nn.Module) -> Iterator[None]:
        """Keep a model's weights, or a submodule's, whole meanwhile. One rank alone may do so."""
        self._peers.health.check()
        weights = weights_behind(model.parameters())
        if not all(map(self._optimizers.owns, weights)) or (not weights and next(model.parameters(), None) is not None):
            raise ZcoreError("gathered() was given a model that this engine has not prepared.")
        with self._pager.pinned(list(dict.fromkeys(weight.unit for weight in weights))):
            yield

    def report(self) -> dict[str, Any]:
        """Where this rank's last step spent its time, and where its memory is. One rank alone may ask.

        The result is a dict that prints as a table. Only now does it wait for the device.
        """
        self._peers.observers.raise_failure()
        return self._gate.run("engine.report", Phase.BUSY, Phase.OPERATION, self._plugins.report)

    def save(self, path: str | os.PathLike[str], **objects: Any) -> None:
        """Write a sharded checkpoint to a folder or URL that all ranks share, atomically. Every rank calls it.

        An object is a model, an optimizer, a dict, or anything with `state_dict` and `load_state_dict`.
        """
        self._checkpoints.save(path, objects)

    def start_save(self, path: str | os.PathLike[str], **objects: Any) -> Future[None]:
        """`save`, while training goes on. The checkpoint has the objects as they are at this call.

        A failure is raised by the future's `result()`, or else by the next save, `close` or the end of the process.
        """
        return self._checkpoints.start_save(path, objects)

    def load(self, path: str | os.PathLike[str], **objects: Any) -> None:
        """Fill objects in place from a checkpoint of any number of ranks, and restore the random state."""
        self._checkpoints.load(path, objects)

    def load_weights(self, model: torch.nn.Module, path: str | os.PathLike[str], strict: bool = True) -> LeftKeys:
        """Fill a model from a checkpoint or from safetensors files, a shard at a time. Every rank calls it."""
        return self._checkpoints.load_weights(model, path, strict)

    def checkpoints(self, folder: str | os.PathLike[str], keep: int | None = 3, *, prefix: str = "step-") -> Series:
        """A series of checkpoints, each named by the prefix and its step. With `keep=None`, none is removed."""
        return self._checkpoints.series(folder, keep, prefix)

    def stop_requested(self) -> bool:
        """Whether any rank had SIGTERM or SIGUSR1 before the last `optimizer.step()`. All ranks get the same answer.

        Those signals are caught from the first call until `close`.
        """
        return self._peers.stop.ask()

    def close(self) -> None:
        """Wait until no other rank needs this one, then give back all memory, threads and files."""
        self._close()
        self._closer.raise_failures()

    def _close(self) -> None:
        self._gate.run("engine.close", Phase.OPERATION, Phase.FREE, self._closer.close)

    def _operate(self, doing: str, work: Callable[..., Any], *args: Any) -> Any:
        self._gate.require_finished(doing)
        return self._gate.run(doing, Phase.OPERATION, Phase.FREE, work, *args)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self._peers.start_leaving(error)
        self._close()
        if error is None:  # which says more than a plugin's
            self._closer.raise_failures()
