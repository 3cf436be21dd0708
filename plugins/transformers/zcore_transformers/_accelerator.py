"""Accelerate's Accelerator, which leaves sharding, backward and clipping to an engine."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer

from zcore import Engine, ZcoreError, local_path
from zcore_transformers import _ambient, _deepspeed, _groups, _private, _state
from zcore_transformers._accelerate_yaml import USE_A_TOPOLOGY
from zcore_transformers._group_accelerator import GroupAccelerator
from zcore_transformers._optimizer import EngineOptimizer
from zcore_transformers._sharding import Sharding

_PRECISIONS = {"no": "fp32", "bf16": "bf16-mixed", "fp16": "fp16-mixed"}
_RIVALS = ("deepspeed_plugin", "deepspeed_plugins", "fsdp_plugin", "megatron_lm_plugin")


class Accelerator(GroupAccelerator):
    """Takes `engine=`, and otherwise the arguments of Accelerate's. Under `zcore run` the engine may be left out."""

    def __init__(self, *args: Any, engine: Engine | None = None, **kwargs: Any) -> None:
        if engine is None and _ambient.session is not None and kwargs.get("deepspeed_plugin") is not None:
            config = dict(kwargs.pop("deepspeed_plugin").deepspeed_config)
            config.pop("steps_per_print", None)  # Accelerate makes it infinite, which is not JSON
            _ambient.session.add_settings(_deepspeed.settings_in(config))
        for name in _RIVALS:
            if kwargs.get(name) is not None:
                raise ZcoreError(f"Accelerator({name}=...) does not go with zcore. Use the engine's settings.")
        if kwargs.get("parallelism_config") is not None:
            raise ZcoreError(f"Accelerator(parallelism_config=...) does not go with zcore. Use {USE_A_TOPOLOGY}.")
        if not isinstance(engine, Engine) and (engine is not None or _ambient.session is None):
            raise ZcoreError("Accelerator needs the engine: Accelerator(engine=zcore.launch(...)).")
        if engine is not None and engine.device.type == "cpu":
            kwargs["cpu"] = True  # without it, each CPU rank takes itself to be alone
        super().__init__(*args, **kwargs)
        self._attach(engine or _ambient.engine())

    def _attach(self, engine: Any) -> None:
        lists = "_models", "_optimizers", "_save_model_state_pre_hook", "_load_model_state_pre_hook"
        _private.require("accelerate", self, *lists)
        kind, asked = self.distributed_type.value, self.state.mixed_precision
        if self.parallelism_config:
            raise ZcoreError(
                f"Accelerate has a parallelism_config, which does not go with zcore. Use {USE_A_TOPOLOGY}."
            )
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise ZcoreError(f"Accelerate is set up for {kind}, which does not go with zcore. Start with `zcore run`.")
        if (self.state.num_processes, self.device.type) != (engine.world_size, engine.device.type):
            raise ZcoreError(
                f"Accelerate has {self.state.num_processes} x {self.device.type}, and the engine has "
                f"{engine.world_size} x {engine.device.type}. On the CPU, give it cpu=True."
            )
        if asked not in _PRECISIONS:
            raise ZcoreError(f'mixed_precision="{asked}" does not go with zcore. Use {", ".join(_PRECISIONS)}.')
        engine.prefer_precision(_PRECISIONS[asked])
        self.engine: Engine = engine
        self.scaler, self.native_amp = None, asked != "no" and asked == self.mixed_precision
        self._sharding, self._is_saving = Sharding(engine), False
        self._groups = _groups.latest = _groups.Groups(engine) if engine.data_size < engine.world_size else None

    @property
    def mixed_precision(self) -> str:
        """The engine's, which is the script's unless the settings state another."""
        if "engine" not in vars(self):
            return super().mixed_precision
        return "no" if self.engine.precision == "fp32" else self.engine.precision.removesuffix("-mixed")

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        for each in args:
            if isinstance(each, torch.optim.Optimizer):
                self._sharding.expect(_unwrapped(each))
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(self, model: Any, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        self._take_scripts_loop()
        # This gives autocast and compilation, and no DDP. It comes first so that a copy of the model is a plain one.
        prepared = super().prepare_model(model, device_placement=False, evaluation_mode=True)
        self._sharding.add(model)
        return prepared

    def _take_scripts_loop(self) -> None:
        self.engine.allow_private_writes()  # scripts try out their moving average on the main process
        recipe, steps = self.engine.take_recipe(), self.gradient_accumulation_steps
        clipping = recipe.gradient_clipping or 0  # the prepared optimizer does it
        recipe.require("the script", self.engine.data_size, clipping=clipping, accumulation=steps)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        self._sharding.expect(_unwrapped(optimizer))
        if not isinstance(optimizer, EngineOptimizer):
            optimizer = EngineOptimizer(_unwrapped(optimizer), self.engine, self._sharding)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self.engine.backward(loss / self.gradient_accumulation_steps, **options)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """The engine's gradients are always unscaled."""

    def clip_grad_norm_(self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2) -> Any:
        stated = self.engine.take_recipe().gradient_clipping
        if stated is not None and max_norm not in (stated, math.inf):
            raise ZcoreError(
                f"The settings have gradient_clipping={stated:g}, but the script clips to {max_norm:g}. "
                "Make them equal, or remove the key from the settings."
            )
        self._sharding.complete()
        return self.engine.clip_grad_norm_(parameters, max_norm, norm_type)

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> Any:
        if self.num_processes > 1 and not (self.even_batches if even_batches is None else even_batches):
            raise ZcoreError("join_uneven_inputs does not go with zcore: every rank must step. Use even_batches=True.")
        return contextlib.nullcontext()

    def get_state_dict(self, model: Any, unwrap: bool = True) -> Any:
        return _state.UnreadWeights(model) if self._is_saving and not unwrap else super().get_state_dict(model, unwrap)

    def save_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Only a process that writes makes the model whole."""
        if self.is_local_main_process if self.project_configuration.save_on_each_node else self.is_main_process:
            super().save_model(model, *args, **kwargs)

    def save_state(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        """If every rank calls it, each saves its shards. If the main process alone does, that saves all, whole."""
        if self.project_configuration.save_on_each_node:
            raise ZcoreError("save_on_each_node does not go with zcore. Use a folder that all ranks share.")
        output_dir = output_dir and local_path("output_dir", output_dir)
        optimizers, indices = list(self._optimizers), []
        if is_sharded := self.engine.all_ranks_reach(f"save_state to {Path(output_dir or '').name}"):
            self._sharding.complete()

        def begin(models: list[Any], weights: list[Any], folder: str) -> None:
            if self.is_main_process:
                _state.begin(folder)

        def take_over(models: list[Any], weights: list[Any], folder: str) -> None:
            if is_sharded:
                indices.extend(_state.take_from_accelerate(models, weights))
                self._optimizers.clear()
            _state.read(weights)

        with self.register_save_state_pre_hook(begin) as first, self._last_hook("save", take_over):
            self._save_model_state_pre_hook.move_to_end(first.id, last=False)
            self._is_saving = True
            folder = super().save_state(output_dir, *args, **kwargs)
        if is_sharded:
            models = {index: self._models[index] for index in indices}
            _state.save(self.engine, folder, _state.named(models, optimizers, self._sharding.loose))
        if self.is_main_process:
            _state.finish(self.engine, folder, is_sharded)
        if is_sharded:
            self.wait_for_everyone()
        return folder

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Every rank calls it. It also reads a folder that Accelerate has written without zcore."""

        def take_over(models: list[Any], folder: str) -> None:
            left = {index: model for index, model in enumerate(self._models) if model in models}
            objects = _state.named(left, self._optimizers, self._sharding.loose)
            loaded = [objects[name] for name in _state.load(self.engine, folder, objects)]
            models[:] = [model for model in models if model not in loaded]
            self._optimizers[:] = [each for each in self._optimizers if each.optimizer not in loaded]

        self._sharding.complete()
        with self._last_hook("load", take_over):
            super().load_state(input_dir, *args, **kwargs)

    @contextlib.contextmanager
    def _last_hook(self, method: str, hook: Callable[..., None]) -> Iterator[None]:
        """It runs after the user's, and may hide optimizers from the rest of Accelerate's method."""
        optimizers = list(self._optimizers)
        try:
            with getattr(self, f"register_{method}_state_pre_hook")(hook):
                yield
        finally:
            self._optimizers[:], self._is_saving = optimizers, False


class TrainersAccelerator(Accelerator):
    """A Trainer decides itself when to step and clip, so its optimizer needs no wrapper."""

    _skipped_before = 0

    @classmethod
    def take_over(cls, accelerator: Any, engine: Engine) -> None:
        """In place, because the Trainer has bound its methods already."""
        accelerator.__class__ = cls
        accelerator._attach(engine)

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        prepared = super().prepare(*args, device_placement=device_placement)
        self._sharding.complete()
        return prepared

    def _take_scripts_loop(self) -> None:
        """The loop is the Trainer's, which has checked the recipe."""

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return optimizer

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        self._skipped_before = self.engine.skipped_steps
        super().backward(loss, **options)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return self.engine.skipped_steps > self._skipped_before


@functools.cache
def accelerator_class(cls: type) -> type:
    """The form of Accelerate's class, or of a script's own subclass of it, that trains on an engine."""
    if issubclass(cls, Accelerator):
        return cls
    return Accelerator if cls is accelerate.Accelerator else type(cls.__name__, (Accelerator, cls), {})


def _unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer
