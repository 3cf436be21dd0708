"""Gradients as autograd gives them and the user reads them.

Note: settling
Backward leaves a gradient in pieces: some of it reduced, some of it still whole on the ranks that computed it. The
ranks may also have run different numbers of backwards. So the first use of any gradient *settles* them all: it holds a
meeting, which waits until every rank has finished its backwards, and then completes the sums in the shards.
`settle` asks for the meeting, and its answer runs `collect`. They are apart because a rank may have to collect when
only another rank has asked.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.control.gate import Gate, access, mutation
from zcore._runtime.control.peers import Peers
from zcore._runtime.exchange.passes import Passes
from zcore._runtime.exchange.reduction import Reduction
from zcore._runtime.exchange.sync import Sync
from zcore._runtime.messages import reentry
from zcore._runtime.storage.stores import Contents
from zcore._runtime.storage.units import Weight
from zcore._runtime.tensor.paged import PagedTensor, paged_beside, plain, take_local_gradient
from zcore._runtime.training.finite import check_for_overflow
from zcore._runtime.training.loss_scale import LossScale
from zcore._torch.autograd import backward_number, in_backward
from zcore._torch.dynamo import uncompiled
from zcore._torch.tensors import as_subclass
from zcore._torch.tidying import Purpose, reading_gradients

SAME_GRADIENTS = "Every rank must clear and assign the same gradients, and use the same optimizer settings."


class _AboutToBeDropped(torch.Tensor):
    """Tells `zero_grad()` that there is a gradient. Making a paged tensor of each would be most of its time."""

    @classmethod
    def __torch_function__(cls, *call: Any, **options: Any) -> NoReturn:
        raise reentry("a read of a gradient", "zero_grad()")


_SOME_GRADIENT = as_subclass(_AboutToBeDropped, torch.empty(0, device="cpu"))


@uncompiled
def on_gradient(parameter: PagedTensor) -> None:
    """Autograd's hook on each prepared parameter."""
    if (weight := parameter._zcore_weight) is not None:
        parameter._zcore_backing.add_gradient(weight)


@attrs.define(eq=False)
class Gradients:
    """Passes each gradient on to be reduced, and settles them before any is used."""

    _gate: Gate
    _peers: Peers
    _sync: Sync
    _passes: Passes
    _reduction: Reduction
    _loss_scale: LossScale
    any_since_step: bool = attrs.field(default=False, init=False)
    """Whether any rank's backward has been settled since the last step of any optimizer."""
    _backward: int = attrs.field(default=-1, init=False)
    """The last one that a gradient came from."""
    _seen_missing: set[Weight] | None = attrs.field(default=None, init=False)
    """Those that were read as None or zeros since this rank last asked the others."""

    @mutation("a backward pass")
    def add_gradient(self, weight: Weight, gradient: torch.Tensor | None = None) -> None:
        """By default the one in autograd's own `.grad`, which no caller then keeps alive during its reduction."""
        if gradient is None and (gradient := take_local_gradient(weight.parameter)) is None:
            return
        peers = self._peers
        peers.health.check()
        self._loss_scale.require_scaled_backward()
        if gradient.requires_grad:
            raise ZcoreError(
                f"backward(create_graph=True) cannot keep a graph in the sharded gradient of {weight.name}. "
                "Use torch.autograd.grad(..., create_graph=True), which can."
            )
        current = self._passes.for_gradients()
        if self._backward != (number := backward_number()):
            self._backward = number
            self._reduction.backwards += 1
            if current is None:
                peers.wait_for_queued()  # as the meeting at the start of a pass would have
        self._hold(weight, gradient)
        is_held = gradient.shape == weight.data.part.layout.shape
        del gradient
        if current is not None and is_held:
            current.gradient_arrived(weight)
        if self._reduction.is_crowded():
            with peers.lock, peers.health.joint_work("the gradients", transient=True):
                self._reduction.take_deliveries()

    @mutation("a backward pass")
    def add_rows(self, weight: Weight, rows: torch.Tensor) -> None:
        """A sparse term, ahead of the dense one."""
        self._loss_scale.require_scaled_backward()
        self._reduction.hold_rows(weight, rows.to(weight.exact_dtype))

    def adopt(self, weight: Weight, gradient: torch.Tensor) -> None:
        """One that the parameter had before it was prepared."""
        self._hold(weight, gradient.detach().to(weight.data.device, weight.exact_dtype) * self._loss_scale.value)

    @access("a read of a gradient")
    def settle(self, weight: Weight | None = None) -> None:
        """Wait until every rank's backwards so far are in the shards.

        An interrupt just before the engine's hook leaves a gradient with autograd. That of `weight` is taken first.
        """
        if weight is not None and not in_backward():
            left = take_local_gradient(weight.parameter)
            if left is not None:
                self._hold(weight, left)
        if self._reduction.unsettled:
            self._sync.meet_about_gradients(lambda: self._reduction.unsettled)

    def collect(self, touched: str, anyone_holds: bool, only_copying: bool) -> None:
        """Do this rank's part of settling. `Responder.attend` calls it, with the answer of the meeting.

        A deputy thread is `only_copying`: a kernel's launch could wait for the collective that blocks its rank.
        """
        weights = self._reduction.collect(touched, anyone_holds)
        self.any_since_step |= bool(weights)
        for weight in weights if self._loss_scale.enabled else ():
            check_for_overflow(weight, on_host=only_copying)  # now, before clipping can hide one

    @access("a read of a gradient")
    def get(self, weight: Weight) -> torch.Tensor | None:
        self.settle(weight)
        if weight.grad is not None and weight.grad_tensor is None:
            weight.grad_tensor = paged_beside(weight, weight.grad)
        return weight.grad_tensor

    def read_gradient(self, weight: Weight) -> torch.Tensor | None:
        """`parameter.grad`.

        A rank with no batch has no gradient of its own to settle, so it must ask whether the others have any. It asks
        once for each sweep over the parameters. Clearing or moving a gradient that is not there never asks, because
        that would wait for the other ranks' next one.
        """
        purpose = reading_gradients.purpose
        if purpose is Purpose.DROP:
            self.settle(weight)
            return None if weight.grad is None else _SOME_GRADIENT
        is_missing = weight.grad is None or weight.grad.contents is Contents.ZEROED
        if is_missing and purpose is Purpose.USE and self._may_be_elsewhere():
            if self._seen_missing is None or weight in self._seen_missing:
                self._seen_missing, self._reduction.unsettled = set(), True
            self._seen_missing.add(weight)
        return self.get(weight)

    def stepped(self) -> None:
        self.any_since_step, self._seen_missing = False, None

    def _may_be_elsewhere(self) -> bool:
        return not (self._reduction.unsettled or self.any_since_step or self._passes.running())

    def _hold(self, weight: Weight, gradient: torch.Tensor) -> None:
        self._reduction.hold(weight, plain(gradient) if isinstance(gradient, PagedTensor) else gradient)


def require_unspoiled(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.spoiled and weight.has_spoiled_gradient():
            raise ZcoreError(f"An interrupt has spoiled the gradient of {weight.name}. Call zero_grad(), and go on.")


def gradient_facts(weights: Sequence[Weight]) -> dict[str, str]:
    """Equal on ranks that have kept, cleared and replaced the same gradients."""
    keys = [weight.grad.key for weight in weights if weight.grad is not None]
    return {"which gradients there are": f"{len(keys)} of {len(weights)}, set {zlib.crc32(str(keys).encode()):x}"}
