"""Has other people's calls of `from_pretrained` stream into shards."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch

from zcore import Engine
from zcore_transformers import _pretrained

_log = logging.getLogger("zcore")


@contextlib.contextmanager
def streaming(base: Any, engine_for: Callable[[str], Engine | None]) -> Iterator[None]:
    """`base` is PreTrainedModel. `engine_for` is given a name for each load, and gives None for an ordinary one."""
    stock = vars(base)["from_pretrained"]

    @functools.wraps(stock.__func__)
    def from_pretrained(cls: type, *args: Any, **options: Any) -> Any:
        name = args[0] if args else options.get("pretrained_model_name_or_path")
        kept = {key: value for key, value in options.items() if key != "device_map"}  # the engine places the weights
        can_stream = not _pretrained.is_streaming() and _pretrained.clash_in(kept) is None
        engine = engine_for(f"{cls.__name__} from {name}") if can_stream else None
        if engine is None:
            return stock.__func__(cls, *args, **options)
        with _pretrained.into_shards(engine):
            model = stock.__func__(cls, *args, **_pretrained.quantizing_on(engine.device, kept))
        _WholeUnlessPrepared(engine, model, wants_device=options.get("device_map") not in (None, "cpu"))
        return model

    base.from_pretrained = classmethod(from_pretrained)
    try:
        yield
    finally:
        base.from_pretrained = stock


class _WholeUnlessPrepared:
    """A script may never prepare a model, such as a frozen text encoder. Its first call then makes it an ordinary one.

    Otherwise each of its calls would fetch all of its weights from the other ranks.
    """

    def __init__(self, engine: Engine, model: torch.nn.Module, wants_device: bool) -> None:
        self._engine, self._model, self._wants_device = engine, model, wants_device
        self._handles = [module.register_forward_pre_hook(self, prepend=True) for module in model.modules()]

    @torch.compiler.disable
    def __call__(self, module: torch.nn.Module, args: Any) -> None:
        handles, self._handles = self._handles, []
        for handle in handles:
            handle.remove()
        if handles and self._engine.undo_init(self._model):
            name = type(self._model).__name__
            _log.info("%s was called before any prepare, so it is now whole on this rank.", name)
            if self._wants_device:
                self._model.to(self._engine.device)

    def __reduce__(self) -> Any:
        """A copy of the model is whole already. Its hook is a call that does nothing."""
        return functools.partial, (_nothing,)


def _nothing(module: torch.nn.Module, args: Any) -> None:
    pass
