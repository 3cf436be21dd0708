"""Each library is changed when the script imports it, so that what the script puts in the environment first counts."""

import contextlib
import functools
import sys
from typing import Any

from wrapt import register_post_import_hook

from zcore_transformers import _deepspeed
from zcore_transformers._run.session import Session

_for_good = contextlib.ExitStack()


def install(session: Session) -> None:
    register_post_import_hook(functools.partial(_patch_torch, session), "torch")
    register_post_import_hook(_patch_accelerate, "accelerate")
    register_post_import_hook(functools.partial(_patch_loading, session), "transformers.modeling_utils")
    register_post_import_hook(_patch_arguments, "transformers.training_args")
    register_post_import_hook(_patch_trainer, "transformers.trainer")


def _patch_torch(session: Session, torch: Any) -> None:
    stock = torch.distributed.barrier

    @functools.wraps(stock)
    def barrier(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group in (None, torch.distributed.group.WORLD):
            session.roll_call.reach_milestone()
        return stock(group, *args, **kwargs)

    session.roll_call.connect(torch.distributed)
    torch.distributed.barrier = barrier


def _patch_accelerate(accelerate: Any) -> None:
    stock = accelerate.PartialState.__init__

    @functools.wraps(stock)
    def init(self: Any, cpu: bool = False, **kwargs: Any) -> None:
        """Unless Accelerate is told that they are on the CPU, each of such ranks takes itself to be alone."""
        stock(self, cpu or not sys.modules["torch"].accelerator.is_available(), **kwargs)

    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        from zcore_transformers._accelerator import accelerator_class

        return object.__new__(accelerator_class(cls))

    accelerate.PartialState.__init__ = init
    accelerate.Accelerator.__new__ = staticmethod(new)
    for name in ("gather", "gather_object", "reduce"):
        setattr(accelerate.utils, name, _over_groups(getattr(accelerate.utils, name)))


def _over_groups(stock: Any) -> Any:
    """Where ranks share a batch, a function of `accelerate.utils` counts it once, as the Accelerator's methods do."""

    @functools.wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        from zcore_transformers._groups import latest

        return (stock if latest is None else getattr(latest, stock.__name__))(*args, **kwargs)

    return function


def _patch_loading(session: Session, modeling_utils: Any) -> None:
    from zcore_transformers._streaming import streaming

    _for_good.enter_context(streaming(modeling_utils.PreTrainedModel, session.engine_for_loading))


def _patch_arguments(training_args: Any) -> None:
    _deepspeed.keep_deepspeed_out(training_args.TrainingArguments)


def _patch_trainer(trainer: Any) -> None:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        from zcore_transformers._trainer import trainer_class

        return object.__new__(trainer_class(cls))

    trainer.Trainer.__new__ = staticmethod(new)
