"""transformers' Trainer, over an engine."""

import copy
import json
import os
from pathlib import Path
from typing import Any

import torch
import transformers

from zcore import Engine, ZcoreError, local_path
from zcore_transformers._accelerator import EngineAccelerator

_INSTEAD = {
    "fp16": 'zcore.launch(precision="fp16")',
    "deepspeed": "the engine's settings",
    "fsdp": "the engine's settings",
    "fp16_full_eval": "the engine's precision",
    "bf16_full_eval": "the engine's precision",
    "save_on_each_node": "a folder that all ranks share",
    "auto_find_batch_size": "`zcore plan`",
}


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the engine, first or as `engine=`, and otherwise the arguments of transformers' Trainer."""

    def __init__(self, *args: Any, engine: Engine | None = None, **kwargs: Any) -> None:
        if engine is None and args and isinstance(args[0], Engine):
            engine, args = args[0], args[1:]
        if not isinstance(engine, Engine):
            raise ZcoreError("Trainer needs the engine: Trainer(model, args, engine=zcore.launch(...)).")
        self.engine, self._checkpointing = engine, False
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
        super().create_accelerator_and_postprocess()
        EngineAccelerator.take_over(self.accelerator, engine)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        output = Path(self.args.output_dir)
        folders = {step: path for path in output.glob("checkpoint-*") if (step := _step_of(path))}
        if resume_from_checkpoint is True:  # a job that was killed may have left its last folder unfinished
            if not (finished := [step for step, path in folders.items() if _is_finished(path)]):
                raise ZcoreError(f"output_dir {output} has no finished checkpoint. Leave out resume_from_checkpoint.")
            resume_from_checkpoint = str(folders[max(finished)])
        start = _step_of(Path(resume_from_checkpoint)) if resume_from_checkpoint else 0
        for step, path in folders.items() if self.args.save_strategy != "no" else ():
            if step > start and _saved_objects(str(path)) is None and any(path.iterdir()):
                raise ZcoreError(f"{path} is not zcore's, so a save would not replace it. Give another output_dir.")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        """Each trial of a search, and each call of `train`, starts a new model. The engine would keep the last."""
        last: Any = getattr(self, "model", None)
        model = super().call_model_init(*args, **kwargs)
        if getattr(last, "_is_accelerate_prepared", False) and model is not last:
            if not set(last.parameters()).isdisjoint(model.parameters()):
                self.engine.prepare(model)  # so that the release leaves what they share, such as a frozen base
            self.engine.release(last)
            last._is_accelerate_prepared = False
            self.accelerator.free_memory()
        return model

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        if not self._checkpointing:
            super().save_model(output_dir, _internal_call)
            return
        assert output_dir is not None
        training = {} if self.args.save_only_model else {"optimizer": self.optimizer, "scheduler": self.lr_scheduler}
        self.engine.save(output_dir, model=self.model, **training)
        if hasattr(self.model, "peft_config") or self.args.push_to_hub:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save and self.processing_class is not None:
            self.processing_class.save_pretrained(output_dir)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if state_dict is None and self.args.should_save and hasattr(self.model, "peft_config"):
            state_dict = _adapter_state(self.model)
        super()._save(output_dir, state_dict)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._checkpointing = True
        stock, self.state.__class__ = type(self.state), _DurableState
        try:
            super()._save_checkpoint(*args, **kwargs)
        finally:
            self._checkpointing, self.state.__class__ = False, stock

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """They are in the engine's checkpoint."""

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # trainer_state.json comes next, and marks the folder as finished

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if _saved_objects(resume_from_checkpoint) is None:
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or (saved := _saved_objects(checkpoint)) is None:
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            training = {"optimizer": self.optimizer, "scheduler": self.lr_scheduler} if "optimizer" in saved else {}
            self.engine.load(checkpoint, model=self.model, **training)

    def _load_best_model(self) -> None:
        if _saved_objects(self.state.best_model_checkpoint) is None:
            super()._load_best_model()
        else:
            self.engine.load(self.state.best_model_checkpoint, model=self.model)

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """`prepare` does so, a shard at a time."""


def _step_of(folder: Path) -> int:
    return int(step) if (step := folder.name.removeprefix("checkpoint-")).isdigit() else 0


class _DurableState(transformers.TrainerState):  # type: ignore[misc]
    """Its file marks a checkpoint as finished, and older ones are deleted next. So it must be on the disk by then."""

    def save_to_json(self, json_path: str) -> None:
        super().save_to_json(json_path)
        for each in (json_path, os.path.dirname(json_path)):
            os.fsync(descriptor := os.open(each, os.O_RDONLY))
            os.close(descriptor)


def _is_finished(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / "trainer_state.json").read_bytes()))
    except (OSError, ValueError):
        return False


def _saved_objects(folder: str) -> list[str] | None:
    """None for a checkpoint of the stock Trainer's."""
    try:
        return list(json.loads(Path(folder, "manifest.json").read_bytes())["objects"])
    except FileNotFoundError:
        return [] if any(Path(folder).glob("zcore-*")) else None
    except (OSError, ValueError, LookupError, TypeError):
        return []  # the engine's load says what is wrong


def _adapter_state(model: Any) -> dict[str, torch.Tensor]:
    """peft picks from a state dict. The frozen model may not fit, so only what peft may want is made whole."""
    embeddings = [getattr(model, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    wanted = {parameter for module in embeddings if module is not None for parameter in module.parameters()}
    return {
        key: copy.deepcopy(value).detach().cpu()
        for key, value in model.state_dict(keep_vars=True).items()
        if value.requires_grad or value in wanted or not model.peft_config.keys().isdisjoint(key.split("."))
    }
