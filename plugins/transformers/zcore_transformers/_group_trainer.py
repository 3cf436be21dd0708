"""The methods of a Trainer that count ranks without asking its Accelerator. See the note in _groups.py."""

import inspect
import sys
from typing import Any

import torch
import transformers
from accelerate import utils

from zcore import Engine, ZcoreError
from zcore_transformers import _private
from zcore_transformers._saving import ShardedSaving

_ADVICE = 'Launch without the topologies "context" and "tensor".'


class GroupTrainer(ShardedSaving):
    """It changes nothing where each rank has a batch of its own."""

    current_flos: float

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        """Samplers and the seeds of workers go by `args.world_size` and `args.process_index`."""
        with self.accelerator._groups_as_processes():
            return super().get_train_dataloader(*args, **kwargs)

    def _get_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._groups_as_processes():
            return super()._get_dataloader(*args, **kwargs)

    def get_total_train_batch_size(self, *args: Any, **kwargs: Any) -> Any:
        with self.accelerator._groups_as_processes():
            return super().get_total_train_batch_size(*args, **kwargs)

    def store_flos(self) -> None:
        self.current_flos /= self.engine.world_size // self.engine.data_size
        super().store_flos()

    def _load_rng_state(self, *args: Any, **kwargs: Any) -> None:
        """The ranks of a group may have had batches of their own when they saved it."""
        super()._load_rng_state(*args, **kwargs)
        if self.accelerator._groups is not None:
            self.accelerator._groups.share_random_state()


def refuse_online_trainer(cls: type, engine: Engine) -> None:
    """TRL's trainers that generate, such as GRPO's, compare rewards over all ranks, past their Accelerator."""
    if engine.data_size == engine.world_size:
        return
    for base in cls.__mro__:
        names = vars(sys.modules[base.__module__]) if base.__module__.startswith("trl.") else {}
        if any(names.get(name) is getattr(utils, name) for name in ("gather", "gather_object")):
            raise ZcoreError(
                f"{base.__name__} does not go with ranks that share a batch: it deals out and gathers samples over "
                f"all {engine.world_size} ranks, which have only {engine.data_size} distinct batches. {_ADVICE}"
            )


def refuse_gathering_loss(trainer: Any) -> None:
    """Those of sentence-transformers would take a sample's own repeats for its negatives."""
    loss = getattr(trainer, "loss", None)
    losses = [
        each for each in (loss.values() if isinstance(loss, dict) else [loss]) if isinstance(each, torch.nn.Module)
    ]
    gathers = any(getattr(module, "gather_across_devices", False) for each in losses for module in each.modules())
    if gathers and trainer.engine.data_size < trainer.engine.world_size:
        raise ZcoreError(f"A loss with gather_across_devices=True does not go with ranks that share a batch. {_ADVICE}")


_OVERRIDDEN = [name for name, value in vars(GroupTrainer).items() if inspect.isfunction(value)]
_private.require("transformers", transformers.Trainer, *_OVERRIDDEN)
