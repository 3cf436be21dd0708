"""`TrainingArguments(deepspeed=...)` as a source of settings."""

import functools
import json
import os
import types
from typing import Any

import zcore
from zcore_transformers import _ambient


def settings_in(config: Any) -> dict[str, Any]:
    """transformers takes a path, a dict or JSON text."""
    if isinstance(config, str | os.PathLike) and not os.fspath(config).lstrip().startswith("{"):
        return dict(_read(os.fspath(config), None))
    return dict(_read("deepspeed.json", config if isinstance(config, str) else json.dumps(config)))


@functools.cache
def _read(path: str, text: str | None) -> dict[str, Any]:
    """Once, so that the keys that are not needed are listed once."""
    return zcore.load_settings(path, text)


def is_handled(arguments: Any) -> bool:
    """Whether DeepSpeed itself has been kept out of these arguments."""
    return isinstance(getattr(arguments, "deepspeed_plugin", None), types.SimpleNamespace | None)


@functools.cache
def keep_deepspeed_out(arguments_class: Any) -> None:
    """From now on, making the arguments neither imports DeepSpeed nor changes how models are loaded."""
    stock = arguments_class.__post_init__

    @functools.wraps(stock)
    def post_init(self: Any) -> None:
        config, self.deepspeed = self.deepspeed, None
        try:
            stock(self)
        finally:
            self.deepspeed = config
        if config:
            # zcore's Trainer removes this. A stock one passes it on, and is then told that DeepSpeed is missing.
            self.deepspeed_plugin = types.SimpleNamespace(zero_stage=None)
            if _ambient.session is not None:
                _ambient.session.add_settings(settings_in(config))

    arguments_class.__post_init__ = post_init
