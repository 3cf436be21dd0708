"""The strategy for Fabric."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from lightning.fabric.strategies import DDPStrategy

from zcore import ZcoreError
from zcore_lightning import _checkpoints, _groups, _precision
from zcore_lightning._base import EngineStrategy, require_overridden

_Filters = Mapping[str, Callable[[str, Any], bool]]


class _AlwaysReducing:
    """For `fabric.no_backward_sync`. The engine accumulates at any stage with no call."""

    def no_backward_sync(self, module: torch.nn.Module, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class ZcoreFabricStrategy(EngineStrategy, DDPStrategy):  # type: ignore[misc]
    """Takes the arguments of `zcore.launch`. With `sharded_checkpoints=False` it saves Fabric's ordinary files."""

    precision: Any

    def setup_environment(self) -> None:
        super().setup_environment()
        _precision.choose(engine := self._launch(), self.precision)
        scales = engine.precision.startswith("fp16")
        self.precision = (_precision.ScalingPrecision if scales else _precision.EnginePrecision)(engine)
        self._backward_sync_control = _AlwaysReducing()

    @contextlib.contextmanager
    def module_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with super().module_init_context(empty_init), self.engine.init():
            yield

    def module_to_device(self, module: torch.nn.Module) -> None:
        """`prepare` does so, a shard at a time."""

    def setup_module(self, module: torch.nn.Module) -> torch.nn.Module:
        return self.setup_module_and_optimizers(module, [])[0]

    def setup_module_and_optimizers(self, module: Any, optimizers: list[Any], scheduler: Any = None) -> Any:
        for optimizer in optimizers or [None]:
            self.engine.prepare(module, optimizer)
        _groups.count_each_batch_once(module, self._groups)
        if self._groups is not None:
            self._groups.share_random_state()
        return module.to(self.root_device), optimizers, scheduler

    def setup_optimizer(self, optimizer: Any) -> Any:
        return self.engine.prepare(torch.nn.Module(), optimizer)[1]  # its parameters are in modules that are set up

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().all_reduce(self._to_reduce(tensor, group, reduce_op), group, reduce_op)

    def clip_gradients_norm(
        self, module: Any, optimizer: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = True
    ) -> torch.Tensor:
        norm = self.engine.clip_grad_norm_(self.precision.main_params(optimizer), max_norm, norm_type)
        # In fp16 the engine skips such a step.
        if error_if_nonfinite and not self.engine.precision.startswith("fp16") and not norm.isfinite():
            raise ZcoreError(f"The norm of the gradients is {norm.item()}. To go on, pass error_if_nonfinite=False.")
        return norm

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: _Filters | None = None
    ) -> None:
        if not self._is_sharded:
            super().save_checkpoint(path, state, storage_options, filter)
            return
        filters = filter or {}
        names = _names_in(state)
        objects = {name: state[key] for key, name in names.items() if key not in filters}
        rest = {key: value for key, value in state.items() if names.get(key) not in objects}
        rest = self._convert_stateful_objects_in_state(rest, filters)
        _checkpoints.save(self.engine, path, objects, rest, storage_options)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not _checkpoints.is_sharded(path):
            return super().load_checkpoint(path, state, strict, weights_only)
        if not isinstance(state, dict) or not state:
            raise ZcoreError(f"{path} is sharded, so it loads only into objects: fabric.load(path, state).")
        rest, saved = _checkpoints.load_rest(self.engine, path, weights_only)
        names = {key: name for key, name in _names_in(state).items() if name in saved}
        if strict and (missing := [key for key in state if key not in names and key not in rest]):
            raise ZcoreError(f"{path} has no {' or '.join(map(repr, missing))}. To go on, pass strict=False.")
        if names:
            _checkpoints.load(self.engine, path, {name: state[key] for key, name in names.items()})
        for key in [key for key in state if key in rest]:
            if isinstance(state[key], torch.nn.Module):
                self.load_module_state_dict(state[key], rest.pop(key), strict)
            elif hasattr(state[key], "load_state_dict"):
                state[key].load_state_dict(rest.pop(key))
            else:
                state[key] = rest.pop(key)
        return rest


def _is_for_the_engine(value: object) -> bool:
    if isinstance(value, torch.nn.Module):
        return _checkpoints.can_be_sharded(value)
    return isinstance(value, torch.optim.Optimizer)


def _names_in(state: Mapping[str, Any]) -> dict[str, str]:
    """A name for each module and optimizer that can be a keyword of `engine.save`."""
    keys = [key for key, value in state.items() if _is_for_the_engine(value) and isinstance(key, str)]
    names = {key: re.sub(r"\W|^(?=\d|$|(path|self|lightning)$)", "_", key) for key in keys}
    return {key: name for key, name in names.items() if list(names.values()).count(name) == 1}


require_overridden(ZcoreFabricStrategy, DDPStrategy)
