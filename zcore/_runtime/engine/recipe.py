"""The setting `recipe`: what a settings file says about the training loop, which is not the engine's to run."""

import math
from collections.abc import Mapping
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.tables import number

_ALIKE = "Make them equal, or remove the key from the settings."


def _has_a_type(recipe: object, field: "attrs.Attribute[Any]", value: Any) -> None:
    if value is not None and not (isinstance(value, Mapping) and isinstance(value.get("type"), str)):
        raise ValueError(f'{field.name}={value!r} is not valid. Give a table with "type" and its parameters.')


@attrs.frozen(kw_only=True)
class Recipe:
    """Its keys are DeepSpeed's. None leaves a value to the script."""

    gradient_clipping: float | None = number(None, least=0)
    gradient_accumulation_steps: int | None = number(None, least=1, whole=True)
    train_micro_batch_size_per_gpu: int | None = number(None, least=1, whole=True)
    train_batch_size: int | None = number(None, least=1, whole=True)
    optimizer: Mapping[str, Any] | None = attrs.field(default=None, validator=_has_a_type)
    """The "type", which is a class of torch.optim, and some of its arguments."""
    scheduler: Mapping[str, Any] | None = attrs.field(default=None, validator=_has_a_type)
    """The "type", which is one of DeepSpeed's, and some of its arguments."""

    def require(
        self,
        loop: str,
        ranks: int,
        *,
        clipping: float,
        accumulation: int,
        batch_size: int | None = None,
        follows_scheduler: bool = False,
    ) -> None:
        """Raise unless a loop does what the recipe says. `loop` names it, and `batch_size` is that of one rank."""
        batch_size = batch_size or self.train_micro_batch_size_per_gpu
        done = {
            "gradient_clipping": clipping,
            "gradient_accumulation_steps": accumulation,
            "train_micro_batch_size_per_gpu": batch_size,
            "train_batch_size": batch_size and batch_size * accumulation * ranks,
        }
        for key, value in done.items():
            stated = getattr(self, key)
            if stated is not None and value is not None and stated != value:
                raise ZcoreError(f"The settings have {key}={stated:g}, but {loop} has {value:g}. {_ALIKE}")
        if self.scheduler is not None and not follows_scheduler:
            raise ZcoreError(
                f"The settings have the scheduler {self.scheduler['type']}, but {loop} sets the learning rate itself. "
                "Remove the key scheduler from the settings."
            )


@attrs.define(eq=False)
class RecipeKeeper:
    """Sees to it that no key of the recipe is dropped: a front end takes it on, or else the engine refuses it."""

    _recipe: Recipe
    _ranks: int
    _is_taken: bool = attrs.field(default=False, init=False)

    def take(self) -> Recipe:
        self._is_taken = True
        return self._recipe

    def check_loop(self) -> None:
        """The engine cannot see whether the user's own loop clips or accumulates."""
        if self._is_taken:
            return
        try:
            self._recipe.require("a loop of your own", self._ranks, clipping=0, accumulation=1)
        except ZcoreError as error:
            raise ZcoreError(
                f"{error} The engine does not run the loop: one that follows the key calls engine.take_recipe() first."
            ) from None

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        options = dict(self._recipe.optimizer or {})
        if not options:
            return
        kind, name = options.pop("type"), type(optimizer).__name__
        if name != kind:
            raise ZcoreError(f"The settings have the optimizer {kind}, but the script has {name}. {_ALIKE}")
        for group in optimizer.param_groups:
            actual = group | {"lr": group.get("initial_lr", group.get("lr"))}  # a scheduler may have changed it
            for key, stated in options.items():
                if not _is_close(stated, actual.get(key)):
                    raise ZcoreError(
                        f"The settings give the optimizer {key}={stated!r}, but the script's has {actual.get(key)!r}. "
                        f"{_ALIKE}"
                    )


def _is_close(stated: Any, actual: Any) -> bool:
    if isinstance(stated, list | tuple) and isinstance(actual, list | tuple):
        return len(stated) == len(actual) and all(map(_is_close, stated, actual))
    if isinstance(stated, int | float) and isinstance(actual, int | float | torch.Tensor):
        return math.isclose(stated, actual, rel_tol=1e-6)
    return bool(stated == actual)
