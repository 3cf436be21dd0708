"""transformers' Trainer, and any class that is derived from it, over an engine."""

import functools
import importlib.util
import inspect
import warnings
from pathlib import Path
from typing import Any

import transformers

import zcore
from zcore import Engine, ZcoreError, local_path
from zcore_transformers import _ambient, _deepspeed, _folders, _private, _schedules, _trl, _whole_model
from zcore_transformers._accelerator import TrainersAccelerator
from zcore_transformers._streaming import streaming

_INSTEAD = {
    "fsdp": "the engine's settings",
    "fp16_full_eval": "the engine's precision",
    "bf16_full_eval": "the engine's precision",
    "save_on_each_node": "a folder that all ranks share",
    "auto_find_batch_size": "`zcore plan`",
}
_NO_ENGINE = "Trainer needs the engine: Trainer(model, args, engine=zcore.launch(...))."


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the engine, first or as `engine=`, and otherwise the arguments of transformers' Trainer."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_order_of_bases(cls)

    def __init__(self, *args: Any, engine: Engine | None = None, **kwargs: Any) -> None:
        if engine is None and args and isinstance(args[0], Engine):
            engine, args = args[0], args[1:]
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, transformers.TrainingArguments))
        self.engine, self._checkpointing = _choose_engine(engine, next(given, None)), False
        with streaming(transformers.PreTrainedModel, lambda name: self.engine):
            super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        args, engine = self.args, self.engine
        for name, instead in _INSTEAD.items():
            if getattr(args, name, None):
                raise ZcoreError(f"TrainingArguments({name}=...) does not go with zcore. Use {instead}.")
        if (args.world_size, args.device.type) != (engine.world_size, engine.device.type):
            raise ZcoreError(
                f"The TrainingArguments have {args.world_size} x {args.device.type}, and the engine has "
                f"{engine.world_size} x {engine.device.type}. On the CPU, give them use_cpu=True."
            )
        local_path("output_dir", args.output_dir)
        args._n_gpu = min(args.n_gpu, 1)  # a rank has one device, so there is no DataParallel
        with _ambient.lending(engine):
            super().create_accelerator_and_postprocess()
        TrainersAccelerator.take_over(self.accelerator, engine)
        engine.take_recipe().require(
            "the Trainer",
            engine.world_size,
            clipping=args.max_grad_norm or 0,
            accumulation=args.gradient_accumulation_steps,
            batch_size=args.per_device_train_batch_size,
            follows_scheduler=True,
        )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and (recipe := self.engine.take_recipe().optimizer):  # type: ignore[has-type]
            self.optimizer = _schedules.make_optimizer(recipe, self.model.parameters(), self.args)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if recipe := self.engine.take_recipe().scheduler:
            if self.lr_scheduler is not None and not self._created_lr_scheduler:  # type: ignore[has-type]
                raise ZcoreError("The settings have a scheduler, and the Trainer was given one too. Keep one.")
            optimizer = optimizer or self.optimizer
            self.lr_scheduler = _schedules.make_scheduler(recipe, optimizer, self.args, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        output = Path(self.args.output_dir)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = _folders.last_finished(output)
        if self.args.save_strategy != "no":
            _folders.require_replaceable(output, resume_from_checkpoint)
        with _trl.tiles_that_fit(self.engine):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with _trl.tiles_that_fit(self.engine):
            return super().evaluation_loop(*args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """Each trial of a search, and each call of `train`, starts a new model. The engine would keep the last."""
        last: Any = getattr(self, "model", None)
        model = super().call_model_init(*args, **kwargs)
        if getattr(last, "_is_accelerate_prepared", False) and model is not last:
            if not set(last.parameters()).isdisjoint(model.parameters()):
                self.engine.prepare(model)  # so that the release leaves what they share, such as a frozen base
            self.accelerator._sharding.release(last)
            last._is_accelerate_prepared = False
            self.accelerator.free_memory()
        return model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._checkpointing:
            super().save_model(output_dir, _internal_call)
            return
        assert output_dir is not None
        self.engine.save(output_dir, **self._objects(with_training=not self.args.save_only_model))
        if hasattr(self.model, "peft_config") or self.args.push_to_hub:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save and self.processing_class is not None:
            self.processing_class.save_pretrained(output_dir)

    def _objects(self, with_training: bool) -> dict[str, Any]:
        """Those of a checkpoint."""
        loose = self.accelerator._sharding.loose
        training = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        training |= {"parameters": loose} if len(loose) else {}
        return {"model": self.model} | (training if with_training else {})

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

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._checkpointing = True
        stock, self.state.__class__ = type(self.state), _folders.DurableState
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._checkpointing, self.state.__class__ = False, stock

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """They are in the engine's checkpoint."""

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # trainer_state.json comes next, and marks the folder as finished

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        if _folders.saved_objects(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (saved := _folders.saved_objects(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self.engine.load(checkpoint, **self._objects(with_training="optimizer" in saved))

    def _load_best_model(self) -> None:
        if _folders.saved_objects(self.state.best_model_checkpoint) is None:
            super()._load_best_model()
        else:
            self.engine.load(self.state.best_model_checkpoint, model=self.model)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """`prepare` does so, a shard at a time."""


@functools.cache
def trainer_class(cls: Any) -> Any:
    """The form of any Trainer class, such as TRL's SFTTrainer, that takes `engine=` and trains on it."""
    if not (isinstance(cls, type) and issubclass(cls, transformers.Trainer)):
        raise ZcoreError(f"trainer_class takes transformers' Trainer or a class that is derived from it, not {cls!r}.")
    if issubclass(cls, Trainer):
        return cls
    if cls is transformers.Trainer:
        return Trainer
    return type(cls.__name__, (Trainer, cls), {"__module__": cls.__module__, "__doc__": cls.__doc__})


def _choose_engine(engine: Engine | None, arguments: Any) -> Engine:
    if config := getattr(arguments, "deepspeed", None):
        if engine is not None or not _deepspeed.is_handled(arguments):
            raise ZcoreError(
                "TrainingArguments(deepspeed=...) does not go with zcore here: "
                f"{'the engine has its settings already' if engine else 'DeepSpeed itself has taken it'}. "
                "Give the file to zcore.launch instead, or start the script with `zcore run`."
            )
        arguments.deepspeed_plugin = None
        if _ambient.session is None:
            device = {"device": "cpu"} if arguments.device.type == "cpu" else {}
            return zcore.launch(**_deepspeed.settings_in(config) | device)
        _ambient.session.add_settings(_deepspeed.settings_in(config))
    engine = _ambient.engine() if engine is None else engine
    if not isinstance(engine, Engine):
        raise ZcoreError(_NO_ENGINE)
    return engine


def _check_order_of_bases(cls: type) -> None:
    """Another Trainer that comes first is given `engine=`, and its own ways of saving and resuming would win."""
    order = cls.__mro__
    for base in order[: order.index(Trainer)]:
        if issubclass(base, transformers.Trainer) and not issubclass(base, Trainer):
            advice = (
                f"In {cls.__name__}, {base.__name__} comes before zcore's Trainer, which must come first. Write "
                f"class {cls.__name__}(zcore_transformers.Trainer, {base.__name__}), or trainer_class({base.__name__})."
            )
            kinds = {parameter.kind for parameter in inspect.signature(base.__init__).parameters.values()}
            if kinds.isdisjoint([inspect.Parameter.VAR_KEYWORD, inspect.Parameter.VAR_POSITIONAL]) and (
                base.__init__ is not transformers.Trainer.__init__
            ):
                raise ZcoreError(advice)
            if not vars(base).keys().isdisjoint(_OVERRIDDEN):
                warnings.warn(f"{advice} As it is, a run may resume without its weights.", stacklevel=3)


_OVERRIDDEN = [name for name, value in vars(Trainer).items() if inspect.isfunction(value)]
_OVERRIDDEN = [name for name in _OVERRIDDEN if name not in ("__init__", "_objects")]
_private.require("transformers", transformers.Trainer, *_OVERRIDDEN)
if importlib.util.find_spec("deepspeed") is None:  # so only arguments that could not be made at all are changed
    _deepspeed.keep_deepspeed_out(transformers.TrainingArguments)
