"""What the ranks settle before any optimizer's update: the gradients, the placement, and whether to skip the step."""

import contextlib
import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from zcore._runtime.exchange.edits import ShardEditor
from zcore._runtime.exchange.history import History
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.optimizer.kinds import states_per_weight
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.scaler import NO_SCALER, ScalerReport
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.slots import factor_key
from zcore._runtime.storage.stores import Store
from zcore._runtime.storage.units import Weight
from zcore._runtime.storage.wrapping import NO_STATE
from zcore._runtime.tensor.paged import whole_store
from zcore._runtime.training.finite import take_overflowed
from zcore._runtime.training.gradients import SAME_GRADIENTS, Gradients, gradient_facts, require_unspoiled
from zcore._runtime.training.handed_out import HandedOut
from zcore._runtime.training.loss_scale import LossScale
from zcore._runtime.training.placer import Placer
from zcore._torch.tensors import tree_leaves


@attrs.define(eq=False)
class Overflow:
    """Under fp16, the ranks decide together whether a gradient has overflowed, and adjust the loss scale.

    Optimizers that step in turn after one backward are a *round*, which moves the scale once.
    """

    _sync: Sync
    _loss_scale: LossScale
    _gradients: Gradients
    _round: dict[int, bool] = attrs.field(factory=dict, init=False)
    """For each optimizer that has stepped in this round, whether it met an overflow."""

    @property
    def is_possible(self) -> bool:
        return self._loss_scale.enabled

    def has_happened(self, subject: str, optimizer: int, weights: Sequence[Weight]) -> bool:
        self._sync.agree(subject)  # after it, no rank adds gradients
        mine = (take_overflowed(weights) or _clipped_by_nan(weights))[:1]
        culprits = [name for names in self._sync.agree(subject, value=mine or None) or () for name in names or ()]
        if self._gradients.any_since_step or optimizer in self._round:
            self._round.clear()
        if culprits:
            if not any(self._round.values()):
                if self._round:
                    self._loss_scale.undo_growing()
                self._loss_scale.back_off(culprits[0])
            self._loss_scale.skip(culprits[0], announce=self._sync.rank == 0)
        elif not self._round:
            self._loss_scale.grow()
        self._round[optimizer] = bool(culprits)
        return bool(culprits)


def _clipped_by_nan(weights: Sequence[Weight]) -> list[str]:
    """A name for each pending factor that is not finite, as after an overflow in another optimizer's gradients."""
    factors = {weight.name: weight.grad.shard.factor for weight in weights if weight.grad is not None}
    names = {factor_key(factor): name for name, factor in factors.items()}
    return [name for name in names.values() if not math.isfinite(factors[name])]


@attrs.define(eq=False)
class StepAgreement:
    """Every kind of optimizer starts its step with `meeting`."""

    _sync: Sync
    _passes: Passes
    _history: History
    _residency: Residency
    _editor: ShardEditor
    _stores: StoreFactory
    _gradients: Gradients
    _handed_out: HandedOut
    _placer: Placer
    overflow: Overflow

    @contextlib.contextmanager
    def meeting(self, members: Members, report: ScalerReport = NO_SCALER) -> Iterator[list[Member] | None]:
        """Gives the parameters that have a gradient, inside a joint change. Or None, if the step is to be skipped."""
        present = members.all(strict=True)
        weights, subject = [member.weight for member in present], f"the step of {members.name}"
        self._settle(weights)
        if self._sync.rank == 0:
            members.warn_of_lost_updates(weights)
        facts = _option_facts(members.optimizer) | report.facts()
        if self._placer.watcher is not None:
            states = states_per_weight(members.optimizer)
            for member in present:
                member.weight.states = states.get(member.parameter, NO_STATE)
            self._placer.before_step(subject)
        if self.overflow.is_possible and self.overflow.has_happened(subject, members.index, weights):
            yield None
        else:
            with (
                self._placer.interceptor.resting(),  # no mode may leave for good inside joint work
                self._sync.change(subject, lambda: facts | gradient_facts(weights), SAME_GRADIENTS, rewrites=True),
            ):
                stepping = [member for member in present if member.weight.grad is not None and not report.overflowed]
                self._editor.keep_for_a_save(_stores_of(members.optimizer, stepping))
                if report.scale != 1:
                    self._editor.scale(filter(None, (member.weight.grad for member in stepping)), 1 / report.scale)
                for member in stepping:
                    self._stores.ensure_master(member.weight)
                    member.weight.data.forget_edits()
                yield stepping
        self._history.note_step(members.index)
        self._gradients.stepped()

    def _settle(self, weights: Sequence[Weight]) -> None:
        self._passes.take_the_lead(wanted=True)
        self._placer.activations.before_step()
        self._handed_out.check_all()
        for weight in weights:
            self._editor.keep_copies(weight.data)
        self._gradients.settle()
        require_unspoiled(weights)
        self._residency.clear()


def _stores_of(optimizer: torch.optim.Optimizer, stepping: Sequence[Member]) -> Iterator[Store]:
    """Those that a step changes."""
    for member in stepping:
        yield member.weight.data
        yield from filter(None, map(whole_store, tree_leaves(optimizer.state.get(member.parameter, {}))))


def _option_facts(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    return {
        f"{key} of group {index}": repr(comparable)
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if key != "params" and (comparable := _comparable(value)) is not None
    }


def _comparable(option: object) -> object:
    """An option as numbers that print alike when they are equal. None if it has none, or they are on the device."""
    if isinstance(option, torch.Tensor):
        return _comparable(option.item()) if option.is_cpu and option.numel() == 1 else None
    if isinstance(option, tuple | list):
        return list(map(_comparable, option))
    if not isinstance(option, numbers.Real):
        return None
    return int(float(option)) if float(option).is_integer() else float(option)
