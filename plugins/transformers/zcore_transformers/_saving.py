"""How a Trainer saves and resumes on an engine, whatever its own class has overridden.

A Trainer's classes come in the order `ShardedSaving`, the library's or the script's own, `StockSaving`, transformers'.
The first saves and loads the shards, so no override can leave them out. An override then runs. If it calls `super()`,
it reaches `StockSaving`, which leaves out of transformers' work what the engine has done.
"""

import contextlib
import random
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy
import torch
import transformers
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_NAME

from zcore import Engine, ZcoreError
from zcore_transformers import _folders, _whole_model
from zcore_transformers._stopping import stopping_on_request

_PREFIX = "checkpoint-"
_ORDINARY = "ordinary"
"""An empty object in a checkpoint that has the stock Trainer's model files too."""
_MODEL_FILES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, ADAPTER_SAFE_WEIGHTS_NAME
_USE_MODEL_FILES = {"save_model", "_save", "_load_from_checkpoint", "_load_best_model"}


class StockSaving(transformers.Trainer):  # type: ignore[misc]
    """It comes just before transformers' Trainer."""

    engine: Engine
    _skips_model = _skips_optimizer = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        output = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _folders.last_finished(output)
        if self.args.save_strategy != "no":
            _folders.require_replaceable(output, resume_from_checkpoint)
        with stopping_on_request(self):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._skips_model:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save and self.processing_class is not None:
            self.processing_class.save_pretrained(output_dir)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model, file_size = self.model, None
        if state_dict is None and self.args.should_save:
            if hasattr(model, "peft_config"):
                state_dict = _whole_model.adapter_state(model)
            elif isinstance(model, transformers.PreTrainedModel):
                file_size = _whole_model.file_size_for(self.engine, model)
        super()._save(output_dir, state_dict if file_size is None else {})
        if file_size is not None:
            _whole_model.save_file_by_file(model, Path(output_dir or self.args.output_dir), file_size)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._skips_optimizer:  # an override has kept the engine from saving
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if _is_for_transformers(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (saved := _folders.saved_objects(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        elif "optimizer" in saved:
            self._load_optimizer_shards(checkpoint)

    def _load_optimizer_shards(self, checkpoint: str) -> None:
        self.engine.load(checkpoint, optimizer=self.optimizer, scheduler=self.lr_scheduler)
        self._owes_optimizer = False

    def _load_best_model(self) -> None:
        if _is_for_transformers(self.state.best_model_checkpoint):
            super()._load_best_model()


class ShardedSaving(StockSaving):
    """It comes before any other library's Trainer. Arguments go on as given, since an override may have its own."""

    _checkpointing = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__mro__[cls.__mro__.index(StockSaving) + 1] is not transformers.Trainer:
            order = [base for base in cls.__mro__[1:] if base is not StockSaving]
            order.insert(order.index(transformers.Trainer), StockSaving)
            cls.__bases__ = tuple(order)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        if self._checkpointing:
            objects: dict[str, Any] = {"model": self.model}
            if _uses_model_files(type(self)):
                objects[_ORDINARY] = {}
            if not self.args.save_only_model:
                objects |= {"optimizer": self.optimizer, "scheduler": self.lr_scheduler} | self._loose_parameters()
            self._save_shards(Path(args[0] if args else kwargs["output_dir"]), objects)
            is_wanted = _ORDINARY in objects or hasattr(self.model, "peft_config") or self.args.push_to_hub
            self._skips_model, self._skips_optimizer = not is_wanted, True
        super().save_model(*args, **kwargs)

    def _save_shards(self, folder: Path, objects: dict[str, Any]) -> None:
        """As a series, which stores frozen weights once. The Trainer itself removes old checkpoints."""
        step = self.state.global_step
        known = self.__dict__.setdefault("_series", {})
        if folder.parent not in known:
            with contextlib.suppress(ZcoreError):  # a plugin's format may keep no series
                known[folder.parent] = self.engine.checkpoints(folder.parent, keep=None, prefix=_PREFIX)
        if folder.parent in known and folder.name == f"{_PREFIX}{step}":  # an override may choose another name
            known[folder.parent].save(step, **objects)
        else:
            self.engine.save(folder, **objects)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._checkpointing = True
        stock, self.state.__class__ = type(self.state), _folders.DurableState
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._checkpointing = self._skips_model = self._skips_optimizer = False
            self.state.__class__ = stock

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # trainer_state.json comes next, and marks the folder as finished

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        """Shards can be loaded only once the model is prepared, which is with the optimizer."""
        if _folders.saved_objects(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (saved := _folders.saved_objects(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        self._owes_optimizer = "optimizer" in saved
        self.engine.load(checkpoint, model=self.model, **self._loose_parameters() if self._owes_optimizer else {})
        if _ORDINARY in saved:
            super()._load_from_checkpoint(checkpoint)
        super()._load_optimizer_and_scheduler(checkpoint)
        if self._owes_optimizer:
            warnings.warn(
                f"The _load_optimizer_and_scheduler of {type(self).__name__} does not call super(), and cannot read "
                "shards. So zcore has loaded the optimizer and the scheduler after it.",
                stacklevel=2,
            )
            self._load_optimizer_shards(checkpoint)

    def _load_best_model(self) -> None:
        if (saved := _folders.saved_objects(self.state.best_model_checkpoint)) is not None:
            with _keeping_random_state(self.engine.device):
                self.engine.load(self.state.best_model_checkpoint, model=self.model)
        if saved is None or _ORDINARY in saved:
            super()._load_best_model()

    def _loose_parameters(self) -> dict[str, Any]:
        loose = self.accelerator._sharding.loose
        return {"parameters": loose} if len(loose) else {}


def _uses_model_files(cls: type) -> bool:
    """Whether an override may write or read them by itself."""
    others = [base for base in cls.__mro__[: cls.__mro__.index(StockSaving)] if base is not ShardedSaving]
    return any(not _USE_MODEL_FILES.isdisjoint(vars(other)) for other in others)


def _is_for_transformers(folder: str) -> bool:
    """Whether its model is to be read from ordinary files. An override may have put other weights in those."""
    if (saved := _folders.saved_objects(folder)) is None:
        return True
    return _ORDINARY in saved and any(Path(folder, name).exists() for name in _MODEL_FILES)


@contextlib.contextmanager
def _keeping_random_state(device: torch.device) -> Iterator[None]:
    """`engine.load` brings back the checkpoint's."""
    pythons, numpys = random.getstate(), numpy.random.get_state()
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        yield
    random.setstate(pythons)
    numpy.random.set_state(numpys)
