"""Stands in for one optimizer's `step`, `state_dict` and `load_state_dict`."""

import types
from collections.abc import Callable, Collection
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, Phase
from zcore._runtime.control.observers import Observers
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.model.state_dict import StateDicts
from zcore._runtime.optimizer.members import Members
from zcore._runtime.optimizer.snapshots import own_copy_on_host, snapshot
from zcore._runtime.optimizer.updater import Call, Updater
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import plain, weight_of
from zcore._runtime.training.handed_out import HandedOut
from zcore._torch.instances import wraps_tensors
from zcore._torch.layout import checksum
from zcore._torch.optimizers import SCHEDULER_MARK, with_step_hooks
from zcore._torch.tensors import is_copy_on_write, tree_leaves

_LOADED = {"param_groups", "state"}
_STATELESS_STEPS = 32  # after which an optimizer is taken to keep no state, since fp16 skips no more than that at first


@attrs.define(eq=False)
class Binding:
    """State dicts have plain PyTorch's form. The updater does all that depends on the optimizer's kind."""

    members: Members
    updater: Updater
    _gate: Gate
    _sync: Sync
    _publication: Publication
    _handed_out: HandedOut
    _state_dicts: StateDicts
    _observers: Observers
    _check_saving: Callable[[], None]
    """Warns if a save would refuse the optimizer."""
    _stepping: bool = attrs.field(default=False, init=False)
    _shows_shards: bool = attrs.field(default=False, init=False)
    _unchecked_steps: int = attrs.field(default=_STATELESS_STEPS, init=False)
    _why_state_is_gone: str | None = attrs.field(default=None, init=False)

    def install(self) -> None:
        with self._sync.indivisible(f"the preparation of {self.members.name}"):
            self._take_over()

    def _take_over(self) -> None:
        optimizer = self.members.optimizer
        hooked = with_step_hooks(lambda *args, **kwargs: self._step(Call.of(args, kwargs)))

        def step(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self._while_stepping(hooked, optimizer, *args, **kwargs)

        earlier = vars(optimizer).get("step")
        if hasattr(earlier, SCHEDULER_MARK):
            setattr(step, SCHEDULER_MARK, True)
        if earlier is None or hasattr(earlier, SCHEDULER_MARK):  # any other wrapper's call reaches `intercept`
            vars(optimizer)["step"] = types.MethodType(torch.compiler.disable(step), optimizer)
        vars(optimizer).update(_zcore_binding=self, load_state_dict=self._load_state_dict)
        optimizer.register_state_dict_post_hook(self._complete_state_dict, prepend=True)
        if type(optimizer).state_dict is not torch.optim.Optimizer.state_dict:
            vars(optimizer)["state_dict"] = self._wrappers_state_dict

    def intercept(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The class's own `step` has been called. Returns its new arguments, as a hook before a step does."""
        if self._stepping:
            return None
        call = Call.of(args[1:], kwargs)
        optimizer, closure = self._while_stepping(self.updater.redirect, call)
        self._stepped()
        return (optimizer, *([] if closure is None else [closure]), *call.args), call.kwargs

    def divide(self) -> None:
        """Divide any state that is whole. Collective."""
        members = self.members
        indices = tuple(member.weight.index for member in members.all())
        facts = {"its class": type(members.optimizer).__name__} | self.updater.state_facts()
        facts["its parameters"] = f"{len(indices)}, set {hash(indices) & 0xFFFFFFFF:x}"
        with self._sync.change(f"the state of {members.name}", facts, "Build it alike on every rank."):
            self.updater.divide(members.all())

    def state_dict(self) -> dict[str, Any]:
        """As this rank has it: with paged tensors, and without what other ranks own."""
        self._shows_shards = True
        try:
            return self.members.optimizer.state_dict()
        finally:
            self._shows_shards = False

    def forget(self, weights: Collection[Weight], why: str) -> None:
        """Drop these weights' state. If that leaves none, `state_dict()` is an error that says why."""
        state, members = self.members.optimizer.state, self.members.all()
        gone = [member for member in members if member.weight in weights]
        if any(state.get(member.parameter) or member.weight.owner is not None for member in gone):
            self._why_state_is_gone = why
        if len(gone) == len(members):
            state.clear()  # LBFGS and the like keep theirs under one parameter, or none
        for weight in weights:
            self.updater.forget(weight)

    def begin_load(self, state_dict: dict[str, Any]) -> None:
        self._handed_out.accept(self)
        self.updater.load(state_dict)

    def _while_stepping(self, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        before, self._stepping = self._stepping, True
        try:
            return work(*args, **kwargs)
        finally:
            self._stepping = before

    def _step(self, call: Call) -> Any:
        result = self.updater.step(call)
        if self._unchecked_steps:  # until the first step that leaves any state, and not at a checkpoint hours in
            self._unchecked_steps = 0 if self.members.optimizer.state else self._unchecked_steps - 1
            self._check_saving()
        self._stepped()
        return result

    def _stepped(self) -> None:
        self._sync.stepped()
        self._observers.tell("stepped", self.members.optimizer)
        self._observers.raise_failure()

    def _complete_state_dict(self, optimizer: torch.optim.Optimizer, packed: dict[str, Any]) -> None:
        """Turn what torch packed into whole host tensors, with what other ranks hold."""
        self._publication.require_at_rest("state_dict()")
        self._handed_out.check(self)
        if self._shows_shards:
            return
        numbers = (number for group in packed["param_groups"] for number in group["params"])
        for number, weight in zip(numbers, map(weight_of, self.members.parameters()), strict=True):
            if weight is not None and (state := self.updater.state_elsewhere(weight)):
                packed["state"][number] = state
        if self._why_state_is_gone is not None and not any(packed["state"].values()):
            raise ZcoreError(self._why_state_is_gone)
        self._state_dicts.require_room(tree_leaves(packed["state"]))
        packed["state"] = snapshot(dict(packed["state"]), optimizer, self._hand_out)

    def _wrappers_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """A class with a `state_dict` of its own may return state that no hook has seen."""
        optimizer = self.members.optimizer
        packed = type(optimizer).state_dict(optimizer, *args, **kwargs)
        return packed if self._shows_shards else snapshot(packed, optimizer, self._hand_out)

    def _hand_out(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_copy_on_write(tensor):  # it has just been handed out
            return tensor
        copied = own_copy_on_host(tensor)
        self._handed_out.add(self, f"state of {self.members.name}", copied)
        return copied

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        # It is an operation, since a wrapper's hooks may write to weights, and may be part of another, such as a load.
        self._gate.run("load_state_dict()", Phase.OPERATION, Phase.OPERATION, self._load, state_dict)

    def _load(self, state_dict: dict[str, Any]) -> None:
        optimizer, subject = self.members.optimizer, f"load_state_dict of {self.members.name}"
        before = {name: value for name, value in vars(optimizer).items() if name in _LOADED}
        try:
            with self._sync.all_or_none(subject):
                self.begin_load(self.updater.own_copy(state_dict))
                self.updater.check_loaded()
            self._sync.agree(subject, _facts(state_dict), "Load the same state on every rank.")
        except BaseException:
            vars(optimizer).update(before)
            raise
        with self._sync.change(subject):
            self.updater.divide(self.members.all())


def _facts(state_dict: dict[str, Any]) -> dict[str, int]:
    tensors = [leaf for leaf in tree_leaves(state_dict) if isinstance(leaf, torch.Tensor)]
    digest = sum(checksum(plain(tensor).to_dense()) for tensor in tensors if not wraps_tensors(tensor))
    return {"the number of tensors": len(tensors), "the state's checksum": digest}
