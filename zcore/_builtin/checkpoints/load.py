"""`engine.load`: everything is checked first, then what can be undone is loaded, and the shards come last."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from zcore import TrainingState, ZcoreError
from zcore._builtin.checkpoints import manifest, objects, tree
from zcore._builtin.checkpoints.classes import Classes
from zcore._builtin.checkpoints.load_model import ModelLoader
from zcore._builtin.checkpoints.reader import Checkpoint, Saved, whole


def load_objects(engine: TrainingState, path: object, given: Mapping[str, Any]) -> None:
    """`path` may be a checkpoint that is open already."""
    with engine.all_or_none("load"):
        kinds = objects.kinds_of(given)
        checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(objects.folder_at(engine, path))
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

    def finish() -> None:
        undo.pop_all()  # only now, since from here on a failure stops the engine
        for loader in loaders:
            loader.finish()

    with contextlib.ExitStack() as undo:
        with engine.all_or_none("load"):
            for loader in loaders:
                loader.begin(undo)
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
    """For a module."""

    def check(self) -> None:
        refusal = f'"{self.name}" in {self.checkpoint.folder} is another model'
        self._loader = ModelLoader(self.engine, self.target, self.state, refusal)
        self._loader.check()

    def begin(self, undo: contextlib.ExitStack) -> None:
        self._loader.begin(undo)

    def finish(self) -> None:
        self._loader.finish()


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


def _refill(target: dict[Any, Any], content: Mapping[Any, Any]) -> None:
    target.clear()
    target.update(content)
