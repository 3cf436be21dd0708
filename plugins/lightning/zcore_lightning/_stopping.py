"""Has Lightning's Trainer save and exit when its job is pre-empted."""

import os
import signal
import threading
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.exceptions import SIGTERMException


def stop_on_request(trainer: Any) -> None:
    """Unless it saves no checkpoints, or Lightning is to requeue it under Slurm."""
    if trainer.checkpoint_callback is None or getattr(trainer.strategy.cluster_environment, "auto_requeue", False):
        return
    is_there = any(isinstance(callback, _SaveAndExit) for callback in trainer.callbacks)
    if not is_there and threading.current_thread() is threading.main_thread():
        trainer.callbacks.append(_SaveAndExit())


class _SaveAndExit(Callback):  # type: ignore[misc]
    """It takes the signals over from Lightning, which puts the earlier handlers back when `fit` ends."""

    def on_train_start(self, trainer: Any, module: Any) -> None:
        trainer.strategy.engine.stop_requested()

    def on_train_batch_end(self, trainer: Any, module: Any, *_: Any, **__: Any) -> None:
        if trainer.strategy.engine.stop_requested():
            saver = trainer.checkpoint_callback
            folder = getattr(saver, "dirpath", None) or trainer.default_root_dir
            name, suffix = getattr(saver, "CHECKPOINT_NAME_LAST", "last"), getattr(saver, "FILE_EXTENSION", ".ckpt")
            path = getattr(saver, "last_model_path", "") or os.path.join(folder, name + suffix)
            if os.path.islink(path):  # a save there would replace the checkpoint that it leads to
                _save_and_link(trainer, f"stopped{suffix}", Path(path))
            else:
                trainer.save_checkpoint(path)
            rank_zero_info(f"Stopped by a signal, and saved step {trainer.global_step} in {path}.")
            raise SIGTERMException(128 + signal.SIGTERM)


def _save_and_link(trainer: Any, name: str, link: Path) -> None:
    """The link leads to a whole checkpoint at every moment."""
    trainer.save_checkpoint(link.with_name(name))
    if trainer.is_global_zero:
        (new := link.with_name(f".{link.name}.new")).unlink(missing_ok=True)
        new.symlink_to(name)
        new.replace(link)
    trainer.strategy.barrier()
