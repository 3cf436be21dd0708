"""Divides the sequence where it enters a model. From there on, whatever is computed from it is divided too."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from zcore import Team, ZcoreError
from zcore_context._hooks import Arguments, AroundForward
from zcore_context._mixing import MixingGuard

_TOKENS = ("input_ids", "inputs_embeds")  # as transformers names them


def entries_of(model: nn.Module, inputs: Sequence[str]) -> Collection[nn.Module]:
    """The text models of transformers inside a model, any of which a trainer may call. Or else the model itself."""
    return ([] if inputs else [module for module in model.modules() if _takes_text(module)]) or [model]


def _takes_text(module: nn.Module) -> bool:
    return getattr(type(module), "main_input_name", None) == "input_ids"


class Entry(AroundForward):
    """Masks, positions and labels stay whole: they are small, and each rank takes what it needs of them."""

    def __init__(self, team: Team, guard: MixingGuard, dim: int, inputs: Sequence[str]) -> None:
        self._team, self._guard, self._dim, self._inputs = team, guard, dim, inputs

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if kwargs.get("past_key_values") is not None:  # generation adds a token at a time to a whole cache
            return None
        positional = dict(zip(_names(module, len(args)), args, strict=True))
        given = positional | kwargs
        if _takes_text(module) and not self._inputs:
            given |= {name: self._divide(given[name], 1, name) for name in _TOKENS if given.get(name) is not None}
        else:
            given = self._with_divided_inputs(given, type(module).__name__)
        self._guard.enter(module)
        return tuple(given[name] for name in positional), {name: given[name] for name in kwargs}

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        self._guard.leave(module)

    def _with_divided_inputs(self, given: dict[str, Any], model: str) -> dict[str, Any]:
        """A batch may also come as one dict."""
        tables = {name: value for name, value in given.items() if isinstance(value, dict)}
        everything = {name: value for table in (given, *tables.values()) for name, value in table.items()}
        tensors = [name for name, value in everything.items() if isinstance(value, torch.Tensor)]
        names = [name for name in self._inputs if name in tensors] if self._inputs else tensors[:1]
        if not names:
            wanted = f"no tensor named {' or '.join(self._inputs)}" if self._inputs else "no tensor"
            raise ZcoreError(
                f'topology "context": {model} was given {wanted}, so there is no sequence to divide. '
                f"Its arguments: {', '.join(map(str, everything)) or 'none'}."
            )
        divided = {name: self._divide(everything[name], self._dim, name) for name in names}

        def replaced(table: Mapping[str, Any]) -> dict[str, Any]:
            return {**table, **{name: divided[name] for name in names if table.get(name) is everything[name]}}

        return replaced(given) | {name: replaced(table) for name, table in tables.items() if divided.keys() & table}

    def _divide(self, tensor: torch.Tensor, dim: int, name: str) -> torch.Tensor:
        if not -tensor.ndim <= dim < tensor.ndim:
            raise ZcoreError(
                f'topology "context": the input {name} has the shape {list(tensor.shape)}, so its sequence cannot be '
                f"in dim={dim}. Name the right dimension with dim, or the right argument with inputs."
            )
        return tensor if self._team.cut_of(tensor) else self._team.divide(tensor, dim)


def _names(module: nn.Module, count: int) -> list[str]:
    """Of a module's first so many arguments."""
    parameters = inspect.signature(type(module).forward).parameters.values() if count else ()
    known = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][1:]
    return [*known, *(f"number {place}" for place in range(len(known), count))][:count]
