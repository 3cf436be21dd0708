"""Fills a model from stored tensors."""

import collections
import contextlib
import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch

from zcore import LeftKeys, TrainingState, ZcoreError
from zcore._builtin.checkpoints import objects
from zcore._builtin.checkpoints.reader import Saved, whole
from zcore._builtin.checkpoints.tensorfile import name_of
from zcore._torch.instances import wraps_tensors


class ModelLoader:
    """Prepared weights are read shard by shard. All else goes through the model's own `load_state_dict`.

    With `streams`, parameters that are not prepared do not, so that one at a time is in memory.
    """

    def __init__(
        self, engine: TrainingState, model: Any, tables: Mapping[str, Any], refusal: str, streams: bool = False
    ) -> None:
        self._engine, self._model, self._tables, self._refusal, self._streams = engine, model, tables, refusal, streams
        self._weights: dict[torch.Tensor, Saved] = {}
        self._unprepared: dict[torch.Tensor, Saved] = {}
        self._copied: list[tuple[torch.Tensor, torch.Tensor]] = []  # what `load_state_dict` would not fill
        self._rest: Any = collections.OrderedDict()

    def check(self, strict: bool = True, advice: str = "") -> LeftKeys:
        """It changes nothing."""
        state, saved = self._model.state_dict(keep_vars=True), self._tables["state"]
        quantized = self._check_quantized(state)
        keys = {objects.plain_name(key): key for key in state}
        shared = {name: key for name, key in keys.items() if name in saved}
        # Files of safetensors have tied weights under one name only.
        filled = {id(state[key]) for key in shared.values() if isinstance(state[key], torch.nn.Parameter)}
        missing = [name for name, key in keys.items() if name not in saved and id(state[key]) not in filled]
        left = LeftKeys(missing, [name for name in saved if name not in keys])
        for where, extra in zip(("the checkpoint", "this one"), left if strict else (), strict=False):
            if extra:
                more = f" and {len(extra) - 1} more" * (len(extra) > 1)
                self._refuse(f"{where} lacks {min(extra)}{more}{'.' * bool(advice)}{advice}")
        if missing and not shared and self._engine.rank == 0:
            warnings.warn(f"{self._refusal}: no name is in both, so nothing is loaded.", stacklevel=2)
        vars(self._rest).update(getattr(state, "__dict__", {}))  # the modules' versions
        for name, key in shared.items():
            # A quantized weight's inner tensors have all that is not a constant of its format.
            if not (_is_inside(key, quantized) or (key in quantized and wraps_tensors(state[key]))):
                self._check_entry(key, state[key], saved[name])
        self._before = {key: state[key] for key in self._rest}
        for key, buffer in objects.other_buffers(self._model, state).items():
            stored = self._tables["other_buffers"].get(objects.plain_name(key))
            if not self._engine.has_values(buffer) and stored is not None and stored.shape == buffer.shape:
                self._copied.append((buffer, whole(stored)))
        return left

    def begin(self, undo: contextlib.ExitStack) -> None:
        self._engine.before_load(self._weights)
        undo.callback(self._model.load_state_dict, copy.deepcopy(self._before), strict=False)
        self._model.load_state_dict(self._rest, strict=False)

    def finish(self) -> None:
        """Collective."""
        for tensor, values in self._copied:
            tensor.copy_(values)
        self._engine.load_weights(self._weights)

    def fill_unprepared(self) -> None:
        """Collective too, for those that `engine.init()` has sharded."""
        with torch.no_grad():
            for parameter, stored in self._unprepared.items():
                parameter.copy_(stored.whole())

    def _check_entry(self, key: str, value: Any, stored: Any) -> None:
        name = objects.plain_name(key)
        if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
            if value.is_meta:
                raise ZcoreError(f"{name} is on the meta device. Call engine.prepare before engine.load.")
            if value.shape != stored.shape:
                self._refuse(f"{name} is {list(stored.shape)} there, and {list(value.shape)} here")
        own_name, is_parameter = self._engine.name_of(value), isinstance(value, torch.nn.Parameter)
        if own_name is None and not (self._streams and is_parameter):
            self._rest[key] = whole(stored)
            return
        if value.is_floating_point() and not (stored.dtype.is_floating_point or stored.dtype.is_complex):
            self._refuse(f"{name} is {name_of(stored.dtype)} there, and {name_of(value.dtype)} here")
        first = (self._unprepared if own_name is None else self._weights).setdefault(value, stored)
        if first.key != stored.key and not all(map(torch.equal, first.in_pieces(), stored.in_pieces())):
            self._refuse(f"{name} is tied to {own_name or first.key} here, but differs from it there")
        stored.check(self._engine.shard_of(value))

    def _check_quantized(self, state: Mapping[str, Any]) -> Collection[str]:
        """Returns the keys of such weights."""
        inner, saved = objects.inner_tensors(self._engine, state), self._tables.get("inner", {})
        for key, value in state.items():
            name = objects.plain_name(key)
            own, theirs = inner.get(key, {}), saved.get(name, {})
            if (own or theirs) and name in self._tables["state"]:
                here = _made_of(type(value).__name__ if wraps_tensors(value) else value, own)
                if (there := _made_of(self._tables["state"][name], theirs)) != here:
                    self._refuse(f"{name} is {there} there, and {here} here. Quantize it as it was")
            for part in own.keys() & theirs.keys():
                if self._engine.name_of(own[part]) is None:
                    self._copied.append((own[part], theirs[part].whole()))
                else:
                    theirs[part].check(self._engine.shard_of(own[part]))
                    self._weights[own[part]] = theirs[part]
        return inner.keys()

    def _refuse(self, difference: str) -> NoReturn:
        raise ZcoreError(f"{self._refusal}: {difference}.")


def _is_inside(key: str, parameters: Collection[str]) -> bool:
    return any(key[:end] in parameters for end, letter in enumerate(key) if letter == ".") if parameters else False


def _made_of(weight: Any, inner: Mapping[str, Any]) -> str:
    """A wrapper is given by the name of its class."""
    own = weight if isinstance(weight, str) else name_of(weight.dtype)
    parts = ", ".join(f"{name} {name_of(each.dtype)} {list(each.shape)}" for name, each in sorted(inner.items()))
    return f"{own} with {parts}" if parts else own
