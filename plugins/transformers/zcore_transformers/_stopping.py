"""Has a Trainer save and exit when its job is pre-empted."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import transformers

_SIGNALS = signal.SIGTERM, signal.SIGUSR1


@contextlib.contextmanager
def stopping_on_request(trainer: Any) -> Iterator[None]:
    """For the time of `train`. A Trainer that saves no checkpoints is left to die of the signal."""
    args = trainer.args
    saves = args.save_strategy != "no" or getattr(args, "enable_jit_checkpoint", False)
    if not saves or threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    trainer.engine.stop_requested()
    trainer.add_callback(callback := _SaveAndExit(trainer))
    try:
        yield
    finally:
        trainer.remove_callback(callback)
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


class _SaveAndExit(transformers.TrainerCallback):  # type: ignore[misc]
    """It exits as a process that the signal had ended would, so that no script takes the training for finished."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._is_stopping = trainer, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._trainer.engine.stop_requested() and not control.should_training_stop:
            self._is_stopping = control.should_save = True
            control.should_evaluate = False  # there may be only seconds left

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._is_stopping:
            self._trainer.accelerator.wait_for_everyone()
            if state.is_world_process_zero:
                print(f"Stopped by a signal, and saved step {state.global_step} in {args.output_dir}.", file=sys.stderr)
            sys.exit(128 + signal.SIGTERM)
