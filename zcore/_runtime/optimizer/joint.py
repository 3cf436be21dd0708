"""What the two kinds of optimizer have in common whose state is divided over the ranks."""

import abc
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from zcore._kernel.checkpoints import StoredTensor
from zcore._runtime.control.gate import Gate, mutation, operation
from zcore._runtime.control.observers import Observers
from zcore._runtime.exchange.edits import Edit, ShardEditor
from zcore._runtime.exchange.publication import Publication
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.optimizer.agreement import StepAgreement
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.scaler import scaler_report
from zcore._runtime.optimizer.stand_ins import PartialSteps
from zcore._runtime.optimizer.updater import Call, Closure, Updater
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import weight_of
from zcore._torch.optimizers import has_step_pre_hooks

Apply = Callable[[Edit], None]
"""Changes the shards."""


@attrs.define(eq=False)
class JointUpdate:
    """Runs an update between the meeting before it and the gathers after it."""

    _gate: Gate
    _sync: Sync
    _agreement: StepAgreement
    _publication: Publication
    _editor: ShardEditor
    _observers: Observers
    _may_fail_alone: bool
    """Whether there is a tier, such as a disk, that may fail on one rank only."""

    @operation("optimizer.step()")
    @mutation("optimizer.step()")
    def run(self, members: Members, plan: Callable[[Sequence[Member]], Apply]) -> None:
        with (
            scaler_report(members.optimizer) as report,
            self._agreement.meeting(members, report) as stepping,
            self._observers.during("update", type(members.optimizer).__name__),
        ):
            apply = plan(stepping) if stepping else None
            with self._publication.updating("optimizer.step()"), self._editor.editing() as edit:
                if apply is not None:
                    apply(edit)
                if self._may_fail_alone:
                    self._sync.agree(f"the update of {members.name}")
        torch.autograd.graph.increment_version([member.parameter for member in stepping or ()])


class _Unread:
    """Stands for a stored tensor while torch loads an optimizer's state, and passes through that untouched."""

    def __init__(self, stored: StoredTensor) -> None:
        self.stored = stored


class DividedUpdater(Updater):
    """The optimizer's own code runs on stand-ins. The public methods below `load` are `zcore.DividedOptimizer`'s."""

    def __init__(self, members: Members, joint: JointUpdate) -> None:
        super().__init__(members)
        self._joint = joint

    @abc.abstractmethod
    def _plan(self, partial: PartialSteps, stepping: Sequence[Member]) -> Apply:
        """Get ready to update these parameters. Sharded tensors can still be read here, but not once it is applied."""

    @abc.abstractmethod
    def _reads_later(self, weight: Weight, stored: StoredTensor) -> bool:
        """Whether a tensor of a checkpoint is large state, to be read only at `finish_load`. If so, it is checked."""

    @abc.abstractmethod
    def _read(self, weight: Weight, key: str, stored: StoredTensor) -> torch.Tensor:
        """The value in the optimizer's state for such a tensor."""

    def step(self, call: Call) -> Any:
        with torch.enable_grad():
            loss = None if call.closure is None else call.closure()
        args = (None, *call.args) if call.closure and call.args else call.args
        self._joint.run(
            self._members, lambda stepping: self._plan(PartialSteps(self._optimizer, args, call.kwargs), stepping)
        )
        return loss

    def redirect(self, call: Call) -> tuple[torch.optim.Optimizer, Closure | None]:
        """The step is taken now, and the call is left with nothing to do."""
        if has_step_pre_hooks(self._optimizer):  # they would come after the step
            self._refuse_a_direct_step()
        loss = self.step(call)
        return _without_parameters(self._optimizer), None if call.closure is None else lambda: loss

    def load(self, state_dict: dict[str, Any]) -> None:
        """torch casts the state to each parameter's dtype and device, so it is shown empty exact ones on the host."""
        optimizer = self._optimizer
        blanks = {m.parameter: torch.empty(0, dtype=m.weight.exact_dtype, device="cpu") for m in self._members.all()}
        lists = [(group["params"], group["params"][:]) for group in optimizer.param_groups]

        def put_back() -> None:
            for current, original in lists:
                current[:] = original

        try:  # with no `finally`, whose own lines an interrupt could skip
            for current, original in lists:
                current[:] = [blanks.get(parameter, parameter) for parameter in original]
            type(optimizer).load_state_dict(optimizer, state_dict)
            put_back()
        except BaseException:
            put_back()
            raise
        parameters = {blank: parameter for parameter, blank in blanks.items()}
        optimizer.state = defaultdict(dict, {parameters.get(key, key): own for key, own in optimizer.state.items()})

    def owners(self) -> list[int | None] | None:
        return None

    def holds(self, parameter: torch.Tensor) -> bool:
        return True

    def stand_in(self, parameter: torch.Tensor, stored: StoredTensor) -> object:
        weight = weight_of(parameter)
        return _Unread(stored) if weight is not None and self._reads_later(weight, stored) else stored.whole()

    def finish_load(self) -> None:
        for member in self._members.all():
            state = self._optimizer.state.get(member.parameter, {})
            for key in [key for key, value in state.items() if isinstance(value, _Unread)]:
                state[key] = self._read(member.weight, key, state[key].stored)
            self.divide([member])


def _without_parameters(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    idle = object.__new__(type(optimizer))
    groups: list[Any] = [group | {"params": []} for group in optimizer.param_groups]
    vars(idle).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    return idle
