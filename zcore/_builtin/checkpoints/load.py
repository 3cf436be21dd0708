"""`engine.load`: everything is checked first, then what can be undone is loaded, and the shards come last."""

import collections
import contextlib
import copy
import functools
import itertools
from collections.abc import Collection, Mapping
from typing import Any, NoReturn

import torch

from zcore import TrainingState, ZcoreError
from zcore._builtin.checkpoints import manifest, objects, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.reader import Checkpoint, Saved, whole
from zcore._builtin.checkpoints.tensorfile import name_of
from zcore._torch.instances import wraps_tensors


def load_objects(engine: TrainingState, path: object, given: Mapping[str, Any]) -> None:
    with engine.all_or_none("load"):
        kinds, checkpoint = objects.kinds_of(given), Checkpoint(objects.folder_at(path))
        for name, kind in kinds.items():
            if (saved := checkpoint.entry(name).get("kind")) != kind:
                raise ZcoreError(f'"{name}" in {checkpoint.folder} is of the kind "{saved}", not "{kind}".')
    facts = {"the objects": str(kinds), "the checkpoint": f"{checkpoint.identity:x}"}
    engine.agree("load", facts, "Every rank must load the same objects from the same checkpoint.")
    with engine.all_or_none("load"):
        checkpoint.verify([*kinds, manifest.ENGINE], engine.rank, engine.size)
    with engine.all_or_none("load"), manifest.reading(checkpoint.folder):
        loaders = [_LOADERS[kind](engine, checkpoint, name, given[name]) for name, kind in kinds.items()]
        own = _Loader(engine, checkpoint, manifest.ENGINE, {}).state
    with contextlib.ExitStack() as undo:
        with engine.all_or_none("load"):
            for loader in loaders:
                loader.begin(undo)
        undo.pop_all()

    def finish() -> None:
        for loader in loaders:
            loader.finish()

    engine.overwrite(finish)
    engine.agree("the end of load")  # a rank that goes on to save would remove the files
    engine.load_state_dict(own)
    if engine.rank < checkpoint.ranks:  # a new rank keeps its own, or it would repeat another's dropout
        objects.restore_random_state(engine.device, own["random"])


class _Loader:
    """For a dict, or anything that has `load_state_dict`."""

    noun = "object"

    def __init__(self, engine: TrainingState, checkpoint: Checkpoint, name: str, target: Any) -> None:
        self.engine, self.checkpoint, self.name, self.target = engine, checkpoint, name, target
        self.state = self.saved_by(engine.rank if engine.rank < checkpoint.ranks else 0)
        self.check()

    def saved_by(self, rank: int) -> Any:
        classes = Classes(self.target if isinstance(self.target, torch.optim.Optimizer) else None)
        return self.checkpoint.state(self.name, rank, classes, self.engine.device)

    def check(self) -> None:
        if isinstance(self.target, dict) and not isinstance(self.state, dict):
            self.refuse(f"it is a {type(self.state).__name__}, not a dict")
        saved_class, own = self.checkpoint.entry(self.name).get("class"), type(self.target).__name__
        if saved_class not in (None, own) and not isinstance(self.target, dict):
            self.refuse(f"it is {saved_class}, not {own}")

        def place(saved: Saved) -> torch.Tensor:
            return saved.whole().to("cpu" if saved.about["device"] == "cpu" else self.engine.device)

        self.state = tree.map_leaves(self.state, Saved, place)

    def begin(self, undo: contextlib.ExitStack) -> None:
        if isinstance(self.target, dict):
            undo.callback(_refill, self.target, dict(self.target))
            _refill(self.target, self.state)
        else:
            undo.callback(self.target.load_state_dict, copy.deepcopy(self.target.state_dict()))
            self.target.load_state_dict(self.state)

    def finish(self) -> None:
        """Collective."""

    def refuse(self, difference: str) -> NoReturn:
        raise ZcoreError(f'"{self.name}" in {self.checkpoint.folder} is another {self.noun}: {difference}.')


class _ModelLoader(_Loader):
    """Prepared weights are read shard by shard. All else goes through the model's own `load_state_dict`."""

    noun = "model"

    def check(self) -> None:
        state, saved = self.target.state_dict(keep_vars=True), self.state["state"]
        self._weights: dict[torch.Tensor, Saved] = {}
        self._copied: list[tuple[torch.Tensor, torch.Tensor]] = []  # what `load_state_dict` would not fill
        quantized = self._check_quantized(state)
        keys = {objects.plain_name(key): key for key in state}
        for where, extra in (("the checkpoint", keys.keys() - saved.keys()), ("this one", saved.keys() - keys.keys())):
            if extra:
                self.refuse(f"{where} lacks {min(extra)}{f' and {len(extra) - 1} more' * (len(extra) > 1)}")
        self._rest: Any = collections.OrderedDict()
        vars(self._rest).update(getattr(state, "__dict__", {}))  # the modules' versions
        for name, key in keys.items():
            value, stored = state[key], saved[name]
            if _is_inside(key, quantized) or (key in quantized and wraps_tensors(value)):
                continue  # its inner tensors have all that is not a constant of its format
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                if value.is_meta:
                    raise ZcoreError(f"{name} is on the meta device. Call engine.prepare before engine.load.")
                if value.shape != stored.shape:
                    self.refuse(f"{name} is {list(stored.shape)} there, and {list(value.shape)} here")
            if (own_name := self.engine.name_of(value)) is None:
                self._rest[key] = whole(stored)
                continue
            first = self._weights.setdefault(value, stored)
            if first.key != stored.key and not torch.equal(first.whole(), stored.whole()):
                self.refuse(f"{name} is tied to {own_name} here, but differs from it there")
            stored.check(self.engine.shard_of(value))
        self._before = {key: state[key] for key in self._rest}
        for key, buffer in objects.other_buffers(self.target, state).items():
            stored = self.state["other_buffers"].get(objects.plain_name(key))
            if not self.engine.has_values(buffer) and stored is not None and stored.shape == buffer.shape:
                self._copied.append((buffer, whole(stored)))

    def _check_quantized(self, state: Mapping[str, Any]) -> Collection[str]:
        """Returns the keys of such weights."""
        inner, saved = objects.inner_tensors(self.engine, state), self.state.get("inner", {})
        for key, value in state.items():
            name = objects.plain_name(key)
            own, theirs = inner.get(key, {}), saved.get(name, {})
            if (own or theirs) and name in self.state["state"]:
                here = _made_of(type(value).__name__ if wraps_tensors(value) else value, own)
                if (there := _made_of(self.state["state"][name], theirs)) != here:
                    self.refuse(f"{name} is {there} there, and {here} here. Quantize it as it was")
            for part in own.keys() & theirs.keys():
                if self.engine.name_of(own[part]) is None:
                    self._copied.append((own[part], theirs[part].whole()))
                else:
                    theirs[part].check(self.engine.shard_of(own[part]))
                    self._weights[own[part]] = theirs[part]
        return inner.keys()

    def begin(self, undo: contextlib.ExitStack) -> None:
        self.engine.before_load(self._weights)
        undo.callback(self.target.load_state_dict, copy.deepcopy(self._before), strict=False)
        self.target.load_state_dict(self._rest, strict=False)

    def finish(self) -> None:
        for tensor, values in self._copied:
            tensor.copy_(values)
        self.engine.load_weights(self._weights)


class _OptimizerLoader(_Loader):
    """Either optimizer, the saved or the present one, may have its state divided over the ranks."""

    noun = "optimizer"

    def check(self) -> None:
        self._require_same_parameters()
        self._divided = divided = self.engine.divided(self.target)
        packed, owners = self.state["state"], self.checkpoint.entry(self.name).get("owners")
        groups = packed["param_groups"] if owners or divided else []  # a wrapper's own state_dict may have none
        numbers = [number for group in groups for number in group["params"]]
        state_of_rank = functools.cache(lambda rank: self.saved_by(rank)["state"]["state"])
        states = {}
        for index, (number, parameter) in enumerate(zip(numbers, objects.parameters_in(self.target), strict=False)):
            own = packed["state"].pop(number, None)
            if divided is not None and not divided.holds(parameter):
                continue
            if owners and owners[index] is not None:
                own = state_of_rank(owners[index]).get(number)
            if own is not None:
                states[number] = {key: self._value_for(parameter, value) for key, value in own.items()}
        self.state = whole(packed)
        if states:
            self.state["state"] |= states

    def begin(self, undo: contextlib.ExitStack) -> None:
        optimizer = self.target
        if self._divided is None:
            super().begin(undo)
        else:
            undo.callback(vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups)
            self._divided.begin_load(self.state)

    def finish(self) -> None:
        if self._divided is not None:
            self._divided.finish_load()

    def _require_same_parameters(self) -> None:
        saved, own = self.state["parameters"], objects.describe_groups(self.engine, self.target)
        if self.state["class"] != type(self.target).__name__:
            self.refuse(f"it is {self.state['class']}, not {type(self.target).__name__}")
        if (theirs := [*map(len, saved)]) != (ours := [*map(len, own)]):
            self.refuse(f"its groups have {theirs} parameters, not {ours}")
        for there, here in zip(itertools.chain(*saved), itertools.chain(*own), strict=True):
            if there[1] != here[1] or (there[0] and here[0] and there[0] != here[0]):
                self.refuse(f"it has {there[0] or 'a tensor'} {there[1]} where this has {here[0] or 'one'} {here[1]}")

    def _value_for(self, parameter: torch.Tensor, value: object) -> object:
        if self._divided is not None and isinstance(value, Saved):
            return self._divided.stand_in(parameter, value)
        return whole(value)


_LOADERS = {"state": _Loader, "model": _ModelLoader, "optimizer": _OptimizerLoader}


def _is_inside(key: str, parameters: Collection[str]) -> bool:
    return any(key[:end] in parameters for end, letter in enumerate(key) if letter == ".") if parameters else False


def _made_of(weight: Any, inner: Mapping[str, Any]) -> str:
    """A wrapper is given by the name of its class."""
    own = weight if isinstance(weight, str) else name_of(weight.dtype)
    parts = ", ".join(f"{name} {name_of(each.dtype)} {list(each.shape)}" for name, each in sorted(inner.items()))
    return f"{own} with {parts}" if parts else own


def _refill(target: dict[Any, Any], content: Mapping[Any, Any]) -> None:
    target.clear()
    target.update(content)
