"""The user's handle."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any, Self, TypeVar, overload

import torch

from zcore import _torch_private as private
from zcore._checkpoint.load import load
from zcore._checkpoint.save import save
from zcore._errors import ZcoreError
from zcore._model.hooks import units_of
from zcore._model.prepare import prepare_model
from zcore._model.release import release_model
from zcore._optim.binding import bind
from zcore._optim.interception import watch_all_optimizers
from zcore._optim.kinds import states_per_weight
from zcore._runtime.gate import Phase
from zcore._runtime.runtime import Runtime
from zcore._strategies.offload import OffloadStrategy
from zcore._strategies.placement import PlacementStrategy
from zcore._strategies.sharding import ShardingStrategy
from zcore._strategies.topology import TopologyStrategy

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Optimizer = TypeVar("_Optimizer", bound=torch.optim.Optimizer)


class Engine:
    """Made by `zcore.launch`. As a context manager, it closes on exit."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @property
    def rank(self) -> int:
        return self._runtime.party.rank

    @property
    def world_size(self) -> int:
        return self._runtime.party.size

    @property
    def device(self) -> torch.device:
        return self._runtime.device

    @property
    def sharding(self) -> ShardingStrategy:
        return self._runtime.strategies.sharding

    @property
    def placement(self) -> PlacementStrategy:
        return self._runtime.strategies.placement

    @property
    def offload(self) -> OffloadStrategy:
        return self._runtime.strategies.offload

    @property
    def topology(self) -> TopologyStrategy:
        return self._runtime.strategies.topology

    @property
    def skipped_steps(self) -> int:
        """The steps that fp16 has skipped because a gradient overflowed."""
        return self._runtime.loss_scale.skipped_steps

    @property
    def loss_scale(self) -> float:
        """What `backward` multiplies the loss by, and so what hooks see gradients multiplied by. 1 but for fp16."""
        return self._runtime.loss_scale.value

    def init(self) -> contextlib.AbstractContextManager[None]:
        """Shard parameters as they are made inside. They get the values that rank 0 would get without it."""
        return self._runtime.initializer.building()

    @overload
    def prepare(self, model: _Model, optimizer: None = None) -> tuple[_Model, None]: ...

    @overload
    def prepare(self, model: _Model, optimizer: _Optimizer) -> tuple[_Model, _Optimizer]: ...

    def prepare(self, model: Any, optimizer: Any = None) -> tuple[Any, Any]:
        """Shard a model and its optimizer in place, and return them. Rank 0's weights and buffers win."""
        return self._operate("engine.prepare", self._prepare, model, optimizer)

    def _prepare(self, model: Any, optimizer: Any) -> tuple[Any, Any]:
        runtime = self._runtime
        runtime.passes.end()
        with runtime.party.all_or_none("prepare"):
            if not isinstance(model, torch.nn.Module):
                raise ZcoreError(f"prepare() takes a torch.nn.Module first, not a {type(model).__name__}.")
            if optimizer is not None and not isinstance(optimizer, torch.optim.Optimizer):
                raise ZcoreError(f"prepare() takes a torch.optim.Optimizer second, not a {type(optimizer).__name__}.")
            if any(
                getattr(leaf, "is_meta", False)
                for leaf in private.tree_leaves([*getattr(optimizer, "state", {}).values()])
            ):
                raise ZcoreError(f"{type(optimizer).__name__} has state on the meta device. Make it after prepare.")
            states = states_per_weight(optimizer)
        runtime.party.agree("prepare", {"the optimizer": type(optimizer).__name__}, "Pass the same on every rank.")
        prepare_model(runtime, model, states)
        watch_all_optimizers()
        if optimizer is not None:
            bind(runtime, optimizer).adopt_state()
        return model, optimizer

    def release(self, model: torch.nn.Module) -> None:
        """Give back the memory of a prepared model, and of its optimizers' state. Every rank calls it."""
        self._operate("engine.release", release_model, self._runtime, model)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        """`loss.backward(**options)`, with the loss scaling that fp16 needs."""
        self._runtime.loss_scale.backward(loss, **options)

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
            weight = getattr(parameter, "_zcore_weight", None)
            if weight is not None and weight.data.runtime is self._runtime:
                weights.append(weight)
            elif parameter.requires_grad:
                raise ZcoreError("clip_grad_norm_ was given parameters that this engine has not prepared.")
        return self._runtime.gradients.clip(weights, max_norm, norm_type)

    @contextlib.contextmanager
    def gathered(self, model: torch.nn.Module) -> Iterator[None]:
        """Keep a model's weights, or a submodule's, whole meanwhile. One rank alone may do so."""
        runtime = self._runtime
        runtime.party.check()
        units = list(dict.fromkeys(units_of(model)))
        if any(store.runtime is not runtime for unit in units for store in unit.stores) or (
            not units and next(model.parameters(), None) is not None
        ):
            raise ZcoreError("gathered() was given a model that this engine has not prepared.")
        runtime.pager.pin(units)
        try:
            runtime.passes.gather(units)
            yield
        finally:
            runtime.pager.unpin(units)

    def save(self, path: str | os.PathLike[str], **objects: Any) -> None:
        """Write a sharded checkpoint to a folder that all ranks share, atomically. Every rank calls it.

        An object is a model, an optimizer, a dict, or anything with `state_dict` and `load_state_dict`.
        """
        self._operate("engine.save", save, self._runtime, path, objects)

    def load(self, path: str | os.PathLike[str], **objects: Any) -> None:
        """Fill objects in place from a checkpoint of any number of ranks, and restore the random state."""
        self._operate("engine.load", load, self._runtime, path, objects)

    def close(self) -> None:
        """Wait until no other rank needs this one, then give back all memory, threads and files."""
        self._runtime.gate.run("engine.close", Phase.OPERATION, Phase.FREE, self._runtime.close)

    def _operate(self, doing: str, work: Callable[..., Any], *args: Any) -> Any:
        self._runtime.gate.require_finished_step(doing)
        return self._runtime.gate.run(doing, Phase.OPERATION, Phase.FREE, work, *args)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not isinstance(error, SystemExit):
            self._runtime.party.start_leaving(error)
        self.close()
