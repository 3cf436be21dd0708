"""Binds optimizers to an engine: those that are passed to `prepare`, and any other at its first step."""

import functools
import itertools
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from zcore._kernel.checkpoints import CheckpointFormat
from zcore._kernel.errors import ZcoreError
from zcore._runtime.libraries import missing_plugin
from zcore._runtime.messages import Warnings
from zcore._runtime.optimizer.binding import Binding
from zcore._runtime.optimizer.kinds import Update, declared_update
from zcore._runtime.optimizer.members import Members
from zcore._runtime.optimizer.updater import Updater
from zcore._runtime.storage.units import Inventory, Weight
from zcore._runtime.tensor.paged import weight_of
from zcore._torch.optimizers import ensure_hook_tables
from zcore._torch.patches import before_every_step

_engines: "weakref.WeakSet[Optimizers]" = weakref.WeakSet()


class Optimizers:
    """The optimizers of one engine. It does not keep them alive."""

    def __init__(
        self,
        inventory: Inventory,
        updaters: Mapping[Update, Callable[[Members], Updater]],
        make_binding: Callable[[Members, Updater, Callable[[], None]], Binding],
        check: Callable[[torch.optim.Optimizer], None],
        checkpoints: CheckpointFormat,
        warnings: Warnings,
        rank: int,
    ) -> None:
        self._inventory, self._updaters, self._make_binding = inventory, updaters, make_binding
        self._check, self._checkpoints, self._warnings, self._rank = check, checkpoints, warnings, rank
        self._bindings: weakref.WeakSet[Binding] = weakref.WeakSet()
        self._numbers = itertools.count()
        _engines.add(self)
        before_every_step(_intercept)

    def bind(self, optimizer: torch.optim.Optimizer) -> Binding:
        binding = vars(optimizer).get("_zcore_binding") or self._new_binding(optimizer)
        if binding not in self._bindings:
            raise ZcoreError("This optimizer belongs to another engine. Make a new one.")
        return binding

    def owns(self, weight: Weight) -> bool:
        return self._inventory.owns(weight.unit)

    def forget(self, weights: Collection[Weight], why: str) -> None:
        """Drop the state of weights that have been released."""
        for binding in self._bindings:
            binding.forget(weights, why)

    def _new_binding(self, optimizer: torch.optim.Optimizer) -> Binding:
        self._check(optimizer)
        ensure_hook_tables(optimizer)
        declared = declared_update(optimizer)
        if declared is None and self._rank == 0:
            home = missing_plugin("optimizers", optimizer)
            advice = f" Or install {home}, which may know it." if home else ""
            warnings.warn(
                f"{type(optimizer).__name__} may look across tensors, so it runs whole on every rank: its state is "
                'not divided, and its step is slow. If it does not, set its zcore_update to "elementwise" or '
                f'"per_tensor". Setting "whole" silences this.{advice}',
                stacklevel=4,
            )
        members = Members(optimizer, next(self._numbers), self._inventory, self._warnings.once)
        updater = self._updaters[declared or Update.WHOLE](members)
        binding = self._make_binding(members, updater, functools.partial(self._check_saving, members))
        self._bindings.add(binding)
        binding.install()
        return binding

    def _check_saving(self, members: Members) -> None:
        optimizer, name = members.optimizer, type(members.optimizer).__name__
        codec = self._checkpoints.codec(optimizer)
        try:
            codec.encode(list(optimizer.param_groups), f"{name}/param_groups")
            codec.encode(list(optimizer.state.values()), f"{name}/state")
        except ZcoreError as error:
            self._warnings.once((members.name, "saving"), f"engine.save will refuse this optimizer: {error}")


@torch.compiler.disable
def _intercept(optimizer: torch.optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Catches a step that does not go through a binding: the first of an optimizer made after prepare, say."""
    binding = _binding_of(optimizer)
    return None if binding is None else binding.intercept(args, kwargs)


def _binding_of(optimizer: torch.optim.Optimizer) -> Binding | None:
    if (binding := vars(optimizer).get("_zcore_binding")) is not None:
        return binding if binding.members.optimizer is optimizer else None
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    weight = next(filter(None, map(weight_of, parameters)), None)
    return None if weight is None else next(engine for engine in _engines if engine.owns(weight)).bind(optimizer)
