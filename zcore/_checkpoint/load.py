"""`engine.load`: everything is checked first, then what can be undone is loaded, and the shards come last."""

import collections
import contextlib
import copy
import itertools
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from zcore._checkpoint import manifest, objects, tree
from zcore._checkpoint.classes import Classes
from zcore._checkpoint.reader import Checkpoint, Saved, whole
from zcore._errors import ZcoreError
from zcore._optim.kinds import Update
from zcore._optim.saved_state import load_whole
from zcore._runtime.gate import Phase
from zcore._runtime.runtime import Runtime
from zcore._runtime.units import Weight
from zcore._runtime.weights import ensure_master, state_store
from zcore._strategies.tiers import MemorySlot
from zcore._tensors.paged import paged
from zcore._tensors.store import Store


def load(runtime: Runtime, path: object, given: Mapping[str, Any]) -> None:
    party = runtime.party
    runtime.passes.end()
    with party.all_or_none("load"):
        kinds, checkpoint = objects.kinds_of(given), Checkpoint(objects.folder_at(path))
        for name, kind in kinds.items():
            if (saved := checkpoint.entry(name).get("kind")) != kind:
                raise ZcoreError(f'"{name}" in {checkpoint.folder} is of the kind "{saved}", not "{kind}".')
    facts = {"the objects": str(kinds), "the checkpoint": f"{checkpoint.identity:x}"}
    party.agree("load", facts, "Every rank must load the same objects from the same checkpoint.")
    with party.all_or_none("load"):
        checkpoint.verify([*kinds, manifest.ENGINE], party.rank, party.size)
    with party.all_or_none("load"), manifest.reading(checkpoint.folder):
        loaders = [_LOADERS[kind](runtime, checkpoint, name, given[name]) for name, kind in kinds.items()]
        own = _Loader(runtime, checkpoint, manifest.ENGINE, {})
    with contextlib.ExitStack() as undo:
        with party.all_or_none("load"):
            for loader in loaders:
                loader.begin(undo)
        undo.pop_all()
    runtime.gate.run("engine.load", Phase.BUSY, Phase.OPERATION, _finish, runtime, loaders)
    party.agree("the end of load")  # a rank that goes on to save would remove the files
    objects.restore_engine(runtime, own.state, is_own=party.rank < checkpoint.ranks)


def _finish(runtime: Runtime, loaders: list["_Loader"]) -> None:
    with runtime.together("load"), runtime.shelf.updating("engine.load"):
        for loader in loaders:
            loader.finish()


class _Loader:
    """For a dict, or anything that has `load_state_dict`."""

    noun = "object"

    def __init__(self, runtime: Runtime, checkpoint: Checkpoint, name: str, target: Any) -> None:
        self.runtime, self.checkpoint, self.name, self.target = runtime, checkpoint, name, target
        self.state = self.saved_by(runtime.party.rank if runtime.party.rank < checkpoint.ranks else 0)
        self.check()

    def saved_by(self, rank: int) -> Any:
        classes = Classes(self.target if isinstance(self.target, torch.optim.Optimizer) else None)
        return self.checkpoint.state(self.name, rank, classes, self.runtime.device)

    def check(self) -> None:
        if isinstance(self.target, dict) and not isinstance(self.state, dict):
            self.refuse(f"it is a {type(self.state).__name__}, not a dict")
        saved_class, own = self.checkpoint.entry(self.name).get("class"), type(self.target).__name__
        if saved_class not in (None, own) and not isinstance(self.target, dict):
            self.refuse(f"it is {saved_class}, not {own}")

        def place(saved: Saved) -> torch.Tensor:
            return saved.whole().to("cpu" if saved.about["device"] == "cpu" else self.runtime.device)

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
    noun = "model"

    def check(self) -> None:
        state, saved = self.target.state_dict(keep_vars=True), self.state["state"]
        keys = {objects.plain_name(key): key for key in state}
        for where, extra in (("the checkpoint", keys.keys() - saved.keys()), ("this one", saved.keys() - keys.keys())):
            if extra:
                self.refuse(f"{where} lacks {min(extra)}{f' and {len(extra) - 1} more' * (len(extra) > 1)}")
        self._weights: dict[Weight, Saved] = {}
        self._rest: Any = collections.OrderedDict()
        vars(self._rest).update(getattr(state, "__dict__", {}))  # the modules' versions
        for name, key in keys.items():
            value, stored = state[key], saved[name]
            if isinstance(value, torch.Tensor) and not name.endswith("_extra_state"):
                if value.is_meta:
                    raise ZcoreError(f"{name} is on the meta device. Call engine.prepare before engine.load.")
                if value.shape != stored.shape:
                    self.refuse(f"{name} is {list(stored.shape)} there, and {list(value.shape)} here")
            if (weight := objects.weight_of(self.runtime, value)) is None:
                self._rest[key] = whole(stored)
            elif self._weights.setdefault(weight, stored).key != stored.key and not _equal(
                self._weights[weight], stored
            ):
                self.refuse(f"{name} is tied to {weight.name} here, but differs from it there")
            else:
                _check_shard(stored, weight.data)
        self._before = {key: state[key] for key in self._rest}
        self._unfilled = []
        for key, buffer in objects.other_buffers(self.target, state).items():
            if objects.is_unfilled(self.runtime, buffer):
                stored = self.state["other_buffers"].get(objects.plain_name(key))
                if stored is not None and stored.shape == buffer.shape:
                    self._unfilled.append((buffer, whole(stored)))

    def begin(self, undo: contextlib.ExitStack) -> None:
        for weight in self._weights:
            weight.data.keep_copies()
            self.runtime.handed_out.forget(weight.data.exact)
        self.runtime.pager.clear()
        undo.callback(self.target.load_state_dict, copy.deepcopy(self._before), strict=False)
        self.target.load_state_dict(self._rest, strict=False)

    def finish(self) -> None:
        runtime = self.runtime
        for buffer, values in self._unfilled:
            buffer.copy_(values)
        for weight, saved in self._weights.items():
            data = weight.data
            if weight.parameter.requires_grad or saved.about.get("master"):
                ensure_master(weight)
            shard = _read_shard(saved, data.exact, in_place=True)
            for store in {data, data.exact}:
                store.cell.write(shard)
            data.fill()
            data.exact.unedited = None
            runtime.pager.forget(data.exact)
            del shard
        runtime.pager.refresh(weight.data for weight in self._weights)
        torch.autograd.graph.increment_version([weight.parameter for weight in self._weights])


class _OptimizerLoader(_Loader):
    noun = "optimizer"

    def check(self) -> None:
        optimizer, state = self.target, self.state
        if state["class"] != type(optimizer).__name__:
            self.refuse(f"it is {state['class']}, not {type(optimizer).__name__}")
        groups = objects.describe_groups(optimizer)
        if (theirs := [*map(len, state["parameters"])]) != (ours := [*map(len, groups)]):
            self.refuse(f"its groups have {theirs} parameters, not {ours}")
        for there, here in zip(itertools.chain(*state["parameters"]), itertools.chain(*groups), strict=True):
            if there[1] != here[1] or (there[0] and here[0] and there[0] != here[0]):
                self.refuse(f"it has {there[0] or 'a tensor'} {there[1]} where this has {here[0] or 'one'} {here[1]}")
        self._binding = binding = objects.divided_binding(self.runtime, optimizer)
        self.state = packed = state["state"]
        owners, trees = self.checkpoint.entry(self.name).get("owners"), dict[int, Any]()
        if binding is not None and binding.update is Update.PER_TENSOR:
            binding.owners.divide(binding.members())
        numbers = (
            [number for group in packed["param_groups"] for number in group["params"]] if owners or binding else []
        )
        states = {}
        for index, (number, parameter) in enumerate(zip(numbers, objects.parameters_of(optimizer), strict=False)):
            weight, own = objects.weight_of(self.runtime, parameter), packed["state"].pop(number, None)
            if binding and weight and binding.update is Update.PER_TENSOR and not binding.owners.is_mine(weight):
                continue
            if owners and (owner := owners[index]) is not None:
                trees[owner] = trees.get(owner) or self.saved_by(owner)["state"]["state"]
                own = trees[owner].get(number)
            if own is not None:
                states[number] = {key: self._later(weight, value) or whole(value) for key, value in own.items()}
        self.state = whole(packed)
        if states:
            self.state["state"] |= states

    def _later(self, weight: Weight | None, value: object) -> "_Later | None":
        if self._binding is None or weight is None or not isinstance(value, Saved):
            return None
        if self._binding.update is Update.PER_TENSOR:
            value.check()
            return _Later(value) if value.shape else None
        if value.shape != weight.data.layout.shape or not (value.shape or "spread" in value.about):
            return None
        _check_shard(value, weight.data)
        return _Later(value)

    def begin(self, undo: contextlib.ExitStack) -> None:
        optimizer = self.target
        if self._binding is None:
            super().begin(undo)
        else:
            undo.callback(vars(optimizer).update, state=optimizer.state, param_groups=optimizer.param_groups)
            load_whole(self._binding, self.state)

    def finish(self) -> None:
        binding = self._binding
        for member in binding.members() if binding else ():
            assert binding is not None
            weight, state = member.weight, self.target.state.get(member.parameter, {})
            for key, saved in [(key, value.saved) for key, value in state.items() if isinstance(value, _Later)]:
                if binding.update is Update.PER_TENSOR:
                    state[key] = saved.whole()
                else:
                    shard = _read_shard(saved, weight.data)
                    shard = shard.to(weight.exact_dtype) if shard.is_floating_point() else shard
                    state[key] = paged(state_store(weight, f"{key} of {weight.name}", shard))
                    del shard
            binding.divide([member])


class _Later:
    """Stands for a large tensor while torch loads an optimizer's state, and passes through that untouched."""

    def __init__(self, saved: Saved) -> None:
        self.saved = saved


_LOADERS = {"state": _Loader, "model": _ModelLoader, "optimizer": _OptimizerLoader}


def _refill(target: dict[Any, Any], content: Mapping[Any, Any]) -> None:
    target.clear()
    target.update(content)


def _equal(one: Saved, other: Saved) -> bool:
    return torch.equal(one.whole(), other.whole())


def _check_shard(saved: Saved, like: Store) -> None:
    saved.check(like.held_by(like.holders.index) if saved.layout.agrees_with(like.layout) else None)


def _read_shard(saved: Saved, like: Store, in_place: bool = False) -> torch.Tensor:
    """What this rank holds of a tensor, when it is cut as a store is."""
    held, slot = like.held_by(like.holders.index), like.cell.slot
    direct = in_place and isinstance(slot, MemorySlot) and slot.tensor.is_cpu and like.dtype == saved.dtype
    shard = like.cell.read() if direct else torch.empty(like.shard_numel, dtype=saved.dtype, device="cpu")
    values, padding = shard[: held.stop - held.start], shard[held.stop - held.start :]
    if saved.layout.agrees_with(like.layout):
        saved.read(held.start, values)
    else:
        values.copy_(like.layout.flatten(saved.whole())[held])
    padding.zero_()
    return shard
