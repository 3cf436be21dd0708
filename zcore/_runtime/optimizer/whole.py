"""Any other optimizer runs whole on every rank, over the paged tensors. Each of its writes is a meeting."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from zcore._kernel.errors import ZcoreError
from zcore._kernel.observer import Events
from zcore._runtime.control.gate import Gate, access, mutation, operation
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import is_interrupt
from zcore._runtime.optimizer.agreement import StepAgreement
from zcore._runtime.optimizer.members import Member, Members
from zcore._runtime.optimizer.updater import Call, Closure, Updater
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.meshes import Meshes
from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import repoint
from zcore._runtime.training.gradients import Gradients
from zcore._torch.optimizers import bare_step
from zcore._torch.tensors import tree_map_only


class WholeUpdater(Updater):
    """While its code runs, low-precision parameters show their fp32 masters, so that its state is fp32 too."""

    def __init__(
        self,
        members: Members,
        gate: Gate,
        sync: Sync,
        agreement: StepAgreement,
        passes: Passes,
        stores: StoreFactory,
        meshes: Meshes,
        gradients: Gradients,
        events: Events,
    ) -> None:
        super().__init__(members)
        self._gate, self._sync, self._agreement, self._passes = gate, sync, agreement, passes
        self._stores, self._meshes, self._gradients, self._events = stores, meshes, gradients, events

    def step(self, call: Call) -> Any:
        optimizer, closure = self._optimizer, call.closure
        if closure is not None and self._agreement.overflow.is_possible:
            raise ZcoreError(
                f'{type(optimizer).__name__} with a closure cannot skip an overflow. Use precision="bf16".'
            )
        if (stepping := self._begin()) is None:
            return None
        own_losses: dict[int, tuple[Any, Any]] = {}  # by the id of each mean, which is kept alive beside it
        weights = [weight for weight in self._low_precision() if weight.data.master is not None]

        def with_working_weights() -> Any:
            assert closure is not None
            self._show(weights, exact=False)
            try:
                return self._averaged(closure, own_losses)
            finally:
                self._show(weights, exact=True)

        leading = () if closure is None else (with_working_weights,)
        own_step = functools.partial(bare_step(optimizer), optimizer, *leading, *call.args, **call.kwargs)
        try:
            with self._events.during("update", type(optimizer).__name__):
                result = self._gate.run_in_many_calls("optimizer.step()", self._showing_exact, weights, own_step)
        except BaseException as error:
            if closure is None and is_interrupt(error):  # in a closure it is most likely in a pass, which is survived
                self._sync.abandon("optimizer.step()", error)
            raise
        torch.autograd.graph.increment_version([member.parameter for member in stepping])
        return own_losses.get(id(result), (None, result))[1]

    def redirect(self, call: Call) -> tuple[torch.optim.Optimizer, Closure | None]:
        """It runs as it is."""
        if self._low_precision():  # from a hook, masters cannot be put in place safely
            self._refuse_a_direct_step()
        self._members.all(strict=True)
        return self._optimizer, None if call.closure is None else functools.partial(self._averaged, call.closure, {})

    def divide(self, members: Sequence[Member]) -> None:
        """Every rank keeps all of it, on the device."""
        for member in members:
            own, device = self._optimizer.state.get(member.parameter, {}), member.weight.data.device
            own.update(tree_map_only(torch.Tensor, lambda t: t.to(device) if t.dim() else t, own))  # noqa: B023

    def load(self, state_dict: dict[str, Any]) -> None:
        optimizer = self._optimizer
        self._showing_exact(self._low_precision(), lambda: type(optimizer).load_state_dict(optimizer, state_dict))

    def _low_precision(self) -> list[Weight]:
        """The weights whose parameters do not have the exact dtype."""
        weights = [member.weight for member in self._members.all()]
        return [weight for weight in weights if weight.parameter.dtype != weight.exact_dtype]

    @operation("optimizer.step()")
    @mutation("optimizer.step()")
    def _begin(self) -> list[Member] | None:
        with self._agreement.meeting(self._members) as stepping:
            for member in self._members.all() if stepping is not None else ():
                if member.parameter.requires_grad:
                    self._stores.ensure_master(member.weight)
        return stepping

    def _showing_exact(self, weights: Sequence[Weight], work: Callable[[], Any]) -> Any:
        def showing() -> Any:
            try:  # with no `finally`, so that an interrupt in putting them back is followed by another try
                self._show(weights, exact=True)
                result = work()
                self._show(weights, exact=False)
                return result
            except BaseException:
                self._show(weights, exact=False)
                raise

        return self._passes.bystanders.without(showing) if weights else work()  # they would meet fp32 weights

    @access("optimizer.step()")
    def _show(self, weights: Sequence[Weight], exact: bool) -> None:
        """Make the parameters their masters, or their working values again. With no master, only the dtype is there."""
        for weight in weights:
            data = weight.data
            master = data.master or Source(data.layout, weight.exact_dtype, data.device)
            repoint(weight.parameter, master if exact else data)

    def _averaged(self, closure: Closure, own_losses: dict[int, tuple[Any, Any]]) -> Any:
        """A line search must see the loss that belongs to the mean gradient, or the ranks would part ways."""
        with self._events.during("compute", "the closure"):
            loss = closure()
        if not isinstance(loss, torch.Tensor | float):
            return loss
        self._gradients.settle()
        mean = torch.as_tensor(loss).detach().to(self._passes.device, copy=True)
        with self._sync.change(f"the closure of {self._members.name}"):
            dist.all_reduce(mean, group=self._meshes.everyone)
        mean = mean / self._sync.size
        own_losses[id(mean)] = mean, loss
        return mean
