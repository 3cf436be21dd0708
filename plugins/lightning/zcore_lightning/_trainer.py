"""The strategy for Lightning's Trainer."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import DDPStrategy

from zcore import Engine, ZcoreError
from zcore_lightning import _checkpoints, _groups, _precision, _stopping
from zcore_lightning._base import EngineStrategy, require_overridden


class _Home(NamedTuple):
    """The engine that a module is sharded in, and what it was launched with."""

    engine: Engine
    settings: object


_homes: "weakref.WeakKeyDictionary[torch.nn.Module, _Home]" = weakref.WeakKeyDictionary()
_synchronized: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()
"""Modules whose BatchNorm layers have been replaced."""


class ZcoreStrategy(EngineStrategy, DDPStrategy):  # type: ignore[misc]
    """Takes the arguments of `zcore.launch`. With `sharded_checkpoints=False` it saves Lightning's ordinary files."""

    precision_plugin: Any
    _resuming_from: Any = None
    _loaded_keys: frozenset[str] = frozenset()
    """Those that the engine has loaded already, before any hook saw the checkpoint."""

    def setup_environment(self) -> None:
        super().setup_environment()
        settings, home = (self._path, self._settings), _homes.get(self.lightning_module)
        if self._engine is None and home is not None and home.settings == settings:
            self._engine = home.engine  # a second Trainer, such as one that tests what the first has fitted
        _homes[self.lightning_module] = _Home(engine := self._launch(), settings)
        _precision.choose(engine, self.precision_plugin)
        self.precision_plugin = _precision.TrainerPrecision(engine)

    @contextlib.contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        with self.engine.init():
            yield

    def setup(self, trainer: Any) -> None:
        self.accelerator.setup(trainer)
        self._before_prepare(trainer)
        optimizers = []
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
            optimizers = self.optimizers
            _stopping.stop_on_request(trainer)
        for optimizer in optimizers or [None]:
            self.engine.prepare(self.lightning_module, optimizer)
        self.model_to_device()
        _groups.count_each_batch_once(self.lightning_module, self._groups)

    def _before_prepare(self, trainer: Any) -> None:
        """A module that is loaded from a sharded checkpoint is prepared twice: for that, and with its optimizers."""
        module, recipe = self.lightning_module, self.engine.take_recipe()
        if trainer.state.fn == "fit":
            by_norm = trainer.gradient_clip_algorithm in (None, "norm")
            clipping, accumulation = by_norm and trainer.gradient_clip_val, trainer.accumulate_grad_batches
            recipe.require("the Trainer", self.engine.data_size, clipping=clipping or 0, accumulation=accumulation)
            if self._layer_sync and module not in _synchronized:
                self._layer_sync.apply(module)
                _synchronized.add(module)

    def model_to_device(self) -> None:
        """The weights are there by now. This tells the module its device, and moves the state of its metrics."""
        self.lightning_module.to(self.root_device)

    def teardown(self) -> None:
        """The module stays sharded, where Lightning would move it to the CPU."""
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # Ranks that share a batch

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        return super().reduce(self._to_reduce(tensor, group, reduce_op), group, reduce_op)

    def on_train_start(self) -> None:
        if self._groups is not None:  # a hook may have seeded each rank in its own way
            self._groups.share_random_state()

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        """Predictions are kept, and one rank alone may look at them."""
        predictions = super().predict_step(*args, **kwargs)
        return predictions if self._groups is None else _groups.plain(predictions)

    # Saving

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """For a sharded checkpoint it has the parameters themselves, which take no memory."""
        module = self.lightning_module
        is_sharded = self._is_sharded and _checkpoints.can_be_sharded(module)
        return module.state_dict(keep_vars=True) if is_sharded else module.state_dict()

    def optimizer_state(self, optimizer: Any) -> dict[str, Any]:
        return {} if self._is_sharded else super().optimizer_state(optimizer)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self._is_sharded:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        objects = self._optimizers_by_name() if "optimizer_states" in checkpoint else {}
        # What a hook has changed is saved as it has left it, and so whole.
        if self.broadcast(self._is_the_modules_own(checkpoint.get("state_dict", {}))):
            objects["model"] = self.lightning_module
            checkpoint = {key: value for key, value in checkpoint.items() if key != "state_dict"}
        _checkpoints.save(self.engine, filepath, objects, checkpoint, storage_options)

    # Loading

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        self._resuming_from = checkpoint_path if _checkpoints.is_sharded(checkpoint_path) else None
        self._loaded_keys = frozenset()
        if self._resuming_from is None:
            return super().load_checkpoint(checkpoint_path, weights_only)
        checkpoint, saved = _checkpoints.load_rest(self.engine, checkpoint_path, weights_only)
        if "model" in saved:
            module = self.lightning_module
            self._before_prepare(module.trainer)
            self.engine.prepare(module)
            _checkpoints.load(self.engine, checkpoint_path, {"model": module})
            checkpoint["state_dict"] = module.state_dict(keep_vars=True)
            self._loaded_keys = frozenset(checkpoint["state_dict"])
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if dropped := self._loaded_keys - checkpoint["state_dict"].keys():
            raise ZcoreError(
                f"on_load_checkpoint has removed {min(dropped)}, but a sharded checkpoint is loaded before it runs. "
                "Save with sharded_checkpoints=False, or remove such keys in on_save_checkpoint."
            )
        if not (self._loaded_keys and self._is_the_modules_own(checkpoint["state_dict"])):
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if self._resuming_from is None:
            for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)
        elif self.optimizers:
            _checkpoints.load(self.engine, self._resuming_from, self._optimizers_by_name())

    def _optimizers_by_name(self) -> dict[str, Any]:
        return {f"optimizer_{index}": optimizer for index, optimizer in enumerate(self.optimizers)}

    def _is_the_modules_own(self, state: Mapping[str, Any]) -> bool:
        """Extra state is made anew at each call, so only parameters and buffers can be compared."""
        module = self.lightning_module
        if not _checkpoints.can_be_sharded(module):
            return False
        own = module.state_dict(keep_vars=True)
        compared = [key for key in own if not key.endswith("_extra_state")]
        return own.keys() == state.keys() and all(state[key] is own[key] for key in compared)


require_overridden(ZcoreStrategy, DDPStrategy, "_before_prepare", "_optimizers_by_name", "_is_the_modules_own")
