"""transformers' Trainer, and any class that is derived from it, over an engine."""

import functools
import importlib.util
import inspect
import warnings
from typing import Any

import transformers

import zcore
from zcore import Engine, ZcoreError, local_path
from zcore_transformers import _ambient, _deepspeed, _private, _schedules, _trl
from zcore_transformers._accelerate_yaml import USE_A_TOPOLOGY
from zcore_transformers._accelerator import TrainersAccelerator
from zcore_transformers._group_trainer import GroupTrainer, refuse_gathering_loss, refuse_online_trainer
from zcore_transformers._saving import ShardedSaving, StockSaving
from zcore_transformers._streaming import streaming

_INSTEAD = {
    "fsdp": "the engine's settings",
    "parallelism_config": USE_A_TOPOLOGY,
    "fp16_full_eval": "the engine's precision",
    "bf16_full_eval": "the engine's precision",
    "save_on_each_node": "a folder that all ranks share",
    "auto_find_batch_size": "`zcore plan`",
}
_NO_ENGINE = "Trainer needs the engine: Trainer(model, args, engine=zcore.launch(...))."


class Trainer(GroupTrainer):
    """Takes the engine, first or as `engine=`, and otherwise the arguments of transformers' Trainer."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_order_of_bases(cls)

    def __init__(self, *args: Any, engine: Engine | None = None, **kwargs: Any) -> None:
        if engine is None and args and isinstance(args[0], Engine):
            engine, args = args[0], args[1:]
        given = (each for each in (*args, *kwargs.values()) if isinstance(each, transformers.TrainingArguments))
        self.engine = _choose_engine(engine, next(given, None))
        refuse_online_trainer(type(self), self.engine)
        with streaming(transformers.PreTrainedModel, lambda name: self.engine):
            super().__init__(*args, **kwargs)
        refuse_gathering_loss(self)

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
            engine.data_size,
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
        given = {} if optimizer is None else {"optimizer": optimizer}
        if recipe := self.engine.take_recipe().scheduler:
            if self.lr_scheduler is not None and not self._created_lr_scheduler:  # type: ignore[has-type]
                raise ZcoreError("The settings have a scheduler, and the Trainer was given one too. Keep one.")
            optimizer = optimizer or self.optimizer
            self.lr_scheduler = _schedules.make_scheduler(recipe, optimizer, self.args, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps=num_training_steps, **given)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with _trl.tiles_that_fit(self.engine):
            return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self.accelerator._models:  # such as a reference, which the stock loop would take for the trainer's own
            _prepare_for_evaluation(self)
        with _trl.tiles_that_fit(self.engine):
            return super().evaluation_loop(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """TRL's DPO and KTO trainers call it as they are built. With no reference model, it runs the model itself."""
        if getattr(self, "ref_model", None) is None:
            _prepare_for_evaluation(self)
        with _trl.tiles_that_fit(self.engine):
            return super()._precompute_ref_logps(*args, **kwargs)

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


def _prepare_for_evaluation(trainer: Trainer) -> None:
    """Before `train`, its model is neither sharded nor on the device."""
    if not trainer.accelerator._sharding.has(trainer.model):
        trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)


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


_METHODS = {**vars(StockSaving), **vars(ShardedSaving), **vars(Trainer)}
_OWN = "__init__", "_loose_parameters", "_load_optimizer_shards", "_save_shards"
_OF_TRL = ("_precompute_ref_logps",)
_OVERRIDDEN = [name for name, value in _METHODS.items() if inspect.isfunction(value) and name not in _OWN + _OF_TRL]
_private.require("transformers", transformers.Trainer, *_OVERRIDDEN)
if importlib.util.find_spec("deepspeed") is None:  # so only arguments that could not be made at all are changed
    _deepspeed.keep_deepspeed_out(transformers.TrainingArguments)
