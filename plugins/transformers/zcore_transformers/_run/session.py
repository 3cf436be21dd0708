"""The engine of a script that knows nothing of zcore."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

import zcore
from zcore_transformers._run.roll_call import RollCall

_DEFAULTS = {"timeout": 1800}  # which is what such a script has for its process group
_PATIENCE_AT_THE_START = 120.0  # seconds
_PATIENCE_IN_TRAINING = 5.0

_log = logging.getLogger("zcore")


class Session:
    """It launches an engine when one is first needed, and another if the script names more settings after that.

    That happens where a model is loaded before `TrainingArguments(deepspeed=...)` is made.
    """

    def __init__(self, stated: Mapping[str, Any]) -> None:
        """`stated` has the settings of the command line, which win over the script's."""
        self._stated, self._added = stated, dict[str, Any]()
        self._engines: list[zcore.Engine] = []
        self._launched_with: dict[str, Any] | None = None
        self._has_prepared = False
        self.roll_call = RollCall()

    def add_settings(self, settings: Mapping[str, Any]) -> None:
        if settings == self._added:
            return
        self._added = dict(settings)
        overruled = [name for name, value in settings.items() if self._stated.get(name, value) != value]
        if "recipe" in overruled:
            raise zcore.ZcoreError("Both --settings and the script's DeepSpeed config have a recipe. Keep one of them.")
        if overruled and _is_first():
            _log.warning("--settings overrules the script's DeepSpeed config on %s.", ", ".join(overruled))

    def engine(self) -> "zcore.Engine":
        settings: dict[str, Any] = _DEFAULTS | _scripts_device() | self._added | dict(self._stated)
        if settings != self._launched_with:
            self._engines.append(zcore.launch(**settings))
            self._launched_with = settings
        return self._engines[-1]

    def engine_for_loading(self, what: str) -> "zcore.Engine | None":
        """Streaming takes all ranks. A script may load a model on one alone, or on one after the other."""
        if self.roll_call.all_come_to(what, _PATIENCE_IN_TRAINING if self._has_prepared else _PATIENCE_AT_THE_START):
            return self.engine()
        _log.warning(
            "Rank %s loads %s whole, because not all ranks load it at the same time.", os.environ["RANK"], what
        )
        return None

    def preparing(self) -> None:
        self._has_prepared = True
        self.roll_call.reach_milestone()

    def prepared(self) -> None:
        """An earlier engine frees the shards that a later one has taken over, once its ranks meet."""
        for earlier in self._engines[:-1]:
            with earlier.init():
                pass

    def finish(self, script: str) -> None:
        self.roll_call.leave()
        if not self._has_prepared and _is_first():
            print(
                f"zcore run: {script} ended without preparing a model through Accelerate or a Trainer of "
                "transformers', so zcore run and its --settings had no effect. A loop of your own calls zcore.launch "
                "and engine.prepare, and Lightning takes zcore_lightning.ZcoreStrategy. Start either with torchrun.",
                file=sys.stderr,
            )


def _scripts_device() -> dict[str, str]:
    """It may have asked for the CPU on a machine that has an accelerator."""
    import torch
    from accelerate import state

    on_the_cpu = state.PartialState._shared_state.get("device") == torch.device("cpu")
    return {"device": "cpu"} if on_the_cpu and torch.accelerator.is_available() else {}


def _is_first() -> bool:
    return os.environ.get("RANK", "0") == "0"
