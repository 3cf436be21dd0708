"""Takes gradients from autograd to shards of their mean over the ranks."""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._errors import ZcoreError
from zcore._ranks.meetings import Kind, Request
from zcore._runtime.gate import access, change
from zcore._runtime.units import Unit, Weight
from zcore._settings import DTYPES
from zcore._strategies.sharding import Wait
from zcore._strategies.tiers import HOST, moved
from zcore._tensors.paged import PagedTensor, paged, plain, take_local_gradient
from zcore._tensors.sharded import ShardedTensor
from zcore._tensors.store import Store

if TYPE_CHECKING:
    from zcore._runtime.runtime import Runtime

GRADIENT_ADVICE = "Every rank must clear and assign the same gradients, and use the same optimizer settings."


@private.uncompiled
def on_gradient(parameter: PagedTensor) -> None:
    weight = parameter._zcore_weight
    if weight is not None and (gradient := take_local_gradient(parameter)) is not None:
        weight.data.runtime.gradients.arrive(weight, gradient)


class Gradients:
    def __init__(self, runtime: "Runtime") -> None:
        self._runtime = runtime
        self.gate = runtime.gate
        self._travel_dtype = DTYPES[runtime.settings.reduce_dtype]
        self._touched: set[int] = set()
        self._holding: set[Weight] = set()  # those with an unreduced gradient
        self._unsettled = False
        self._any_since_step = self._ever_interrupted = False
        self._backward = -1  # at stage 1, the last one that a gradient came from
        self._seen_missing: set[Weight] | None = None  # read as None or zeros since this rank last asked the others
        on_device = runtime.device.type != "cpu"
        self._written = torch.Event(runtime.device) if on_device else None
        self._stream = torch.Stream(runtime.device) if on_device else None

    @change("a backward pass")
    def arrive(self, weight: Weight, gradient: torch.Tensor) -> None:
        runtime = self._runtime
        runtime.party.check()
        runtime.loss_scale.require_scaled_backward()
        if gradient.requires_grad:
            raise ZcoreError(
                f"backward(create_graph=True) cannot keep a graph in the sharded gradient of {weight.name}. "
                "Use torch.autograd.grad(..., create_graph=True), which can."
            )
        current = runtime.passes.current() if runtime.settings.stage > 1 else None
        if current is None and self._backward != private.backward_number():
            self._backward = private.backward_number()
            runtime.party.wait_for_queued()  # as the meeting at the start of a backward does at the other stages
        self.hold(weight, gradient)
        if current is not None and gradient.shape == weight.data.part.layout.shape:
            # Rows are added in place only once autograd has let go of the gradient.
            current.gradient_arrived(weight, may_wait=weight.rows is not None)
        if runtime.shelf.is_crowded():  # deliveries wait on the host, whatever tier their gradients belong in
            with runtime.party.lock, runtime.joint_work("the gradients", transient=True):
                self._take_deliveries()

    def hold(self, weight: Weight, gradient: torch.Tensor) -> None:
        """Add a gradient to what this rank has yet to send. One that covers other ranks' parts is sent at once."""
        gradient, data = plain(gradient) if isinstance(gradient, PagedTensor) else gradient, weight.data
        self._unsettled = True
        self._touched.add(weight.index)
        with private.unobserved():
            gradient, layout = gradient if gradient.layout is torch.strided else gradient.to_dense(), data.part.layout
            if gradient.shape != layout.shape:
                self._runtime.shelf.deliver(weight.index, data, data.layout.flatten(gradient))
                return
            flat = layout.flatten(gradient)
            if weight.unreduced is not None:  # autograd has not made sure that a part's gradient is its alone
                flat = weight.unreduced.to(weight.exact_dtype, copy=data.part is not data).add_(flat)
        weight.unreduced = flat
        self._holding.add(weight)
        self._mark_written()

    @change("a backward pass")
    def hold_rows(self, weight: Weight, rows: torch.Tensor) -> None:
        """Likewise for a sparse gradient, which is added when the rest is sent."""
        self._touched.add(weight.index)
        self._unsettled = True
        weight.rows = rows if weight.rows is None else weight.rows + rows
        self._holding.add(weight)

    def start_reduce(self, weights: Sequence[Weight]) -> Wait:
        """Reduce some of a unit's gradients, with zeros for any that this rank lacks. Collective."""
        runtime, holders = self._runtime, weights[0].unit.holders.part
        self._unsettled = True
        tensors = [ShardedTensor(self._take_unreduced(weight, runtime.device)) for weight in weights]
        reduced = runtime.sharding.start_reduce(tensors, holders.group, runtime.allocator(weights[0].unit))

        def wait() -> None:
            reduced()
            for weight, tensor in zip(weights, tensors, strict=True):
                if holders.replicas is not None:
                    dist.all_reduce(tensor.payload, group=holders.replicas)
                self._accumulate(weight, tensor.payload)
            self._mark_written()

        return wait

    def deliver(self, weight: Weight) -> None:
        """Send a gradient to its owners by the served path."""
        with private.unobserved():
            self._runtime.shelf.deliver(weight.index, weight.data.part, self._take_unreduced(weight, HOST))

    def deliver_all(self) -> None:
        for weight in sorted(self._holding, key=lambda weight: weight.index):
            self.deliver(weight)

    @access("a read of a gradient")
    def get(self, weight: Weight) -> torch.Tensor | None:
        self.settle(weight)
        if weight.grad is not None and weight.grad_tensor is None:
            weight.grad_tensor = paged(weight.grad)
        return weight.grad_tensor

    def look(self, weight: Weight) -> torch.Tensor | None:
        """`get`, for the user. A rank with no batch has to ask whether others have gradients: once for each sweep."""
        missing = weight.grad is None or weight.grad.zeroed
        if missing and not (self._unsettled or self._any_since_step or self._runtime.passes.running()):
            if self._seen_missing is None or weight in self._seen_missing:
                self._seen_missing, self._unsettled = set(), True
            self._seen_missing.add(weight)
        return self.get(weight)

    def stepped(self) -> None:
        self._any_since_step, self._seen_missing = False, None

    @contextlib.contextmanager
    def aside(self, wanted: bool) -> Iterator[None]:
        """Work on a stream of its own, since the main one may be held up by a collective of the user's."""
        if not wanted or self._stream is None or self._written is None:
            yield
            return
        with self._runtime.shelf.working_on(self._stream):
            self._stream.wait_event(self._written)
            yield
            self._stream.record_event().synchronize()  # unlike a stream's own method, this lets other threads run

    @access("a read of a gradient")
    def settle(self, weight: Weight | None = None) -> None:
        """Wait until every rank's backwards so far are in the shards.

        An interrupt just before the engine's hook leaves a gradient with autograd. That of `weight` is taken first.
        """
        party = self._runtime.party
        if weight is not None and not private.in_backward():
            left = take_local_gradient(weight.parameter)
            if left is not None:
                self.hold(weight, left)
        if self._unsettled:
            self._runtime.passes.end()
            party.wait_for_queued()
            with party.lock:
                if self._unsettled:  # a stand-in may just have done it
                    party.meet(Request(kind=Kind.GRADIENTS, subject="the gradients"))

    def before_read(self, store: Store) -> None:
        self.settle()
        if self._ever_interrupted:
            self.require_unspoiled([weight for weight in self._runtime.weights if weight.grad is store])

    def stand_in(self) -> None:
        """Settle on behalf of the leading thread, which is blocked and may hold the gate."""
        self._runtime.party.meet(Request(kind=Kind.GRADIENTS, subject="the gradients", passive=True))

    def recount(self) -> None:
        """After an interrupt, trust the weights' own records over the lists of them."""
        weights, self._ever_interrupted = self._runtime.weights, True
        self._holding = {weight for weight in weights if weight.unreduced is not None or weight.rows is not None}
        self._touched |= {weight.index for weight in weights if weight.pending is not None or weight in self._holding}
        self._unsettled |= bool(self._touched)

    def require_unspoiled(self, weights: Sequence[Weight]) -> None:
        if (weight := next(filter(_is_spoiled, weights), None)) is not None:
            raise ZcoreError(f"An interrupt has spoiled the gradient of {weight.name}. Call zero_grad(), and go on.")

    def describe(self, request: Request) -> None:
        request.touched = f"{sum(1 << index for index in self._touched):x}"
        request.holding = bool(self._holding)

    def attend(self, touched: str, anyone_holds: bool, only_copying: bool) -> None:
        """Do this rank's part of settling, for the weights that have had a gradient on any rank.

        A thread that stands in for the main one does it `only_copying`: see the note on that in shelf.py.
        """
        runtime, mask = self._runtime, int(touched, 16)
        weights = [weight for weight in runtime.weights if mask >> weight.index & 1]
        before = [_is_spoiled(weight) for weight in weights]
        for weight in weights:
            weight.spoiled = True  # until they are in their shards
            if weight.grad is not None:
                weight.grad.zeroed = False
        if anyone_holds:
            self._reduce_all(weights)
        self._take_deliveries()
        for weight in weights:
            if (weight.grad or weight.pending) is None:
                self._accumulate(weight, torch.zeros(weight.data.shard_numel, dtype=weight.exact_dtype, device="cpu"))
            if weight.grad is None:
                assert weight.pending is not None
                weight.grad = runtime.shelf.add(weight.pending)
            if runtime.loss_scale.enabled:
                # Now, before clipping by value can hide an overflow.
                weight.finite = _is_finite(weight.grad, on_host=only_copying)
        for weight in runtime.weights:
            weight.pending = None
        for weight, spoiled in zip(weights, before, strict=True):
            weight.spoiled = spoiled
        self._any_since_step |= bool(weights)
        self._touched.clear()
        self._unsettled = False

    def take_finite(self, weight: Weight) -> torch.Tensor:
        """Whether this rank's shard of a gradient has been free of overflow."""
        assert weight.grad is not None
        finite, weight.finite = weight.finite, None
        return _is_finite(weight.grad) if finite is None else finite

    def new_store(self, weight: Weight, shard: torch.Tensor, factor: float = 1.0) -> Store:
        runtime, data = self._runtime, weight.data
        shard = shard if shard.dtype is weight.exact_dtype else shard.to(weight.exact_dtype)
        cell = runtime.mover.put(weight.unit, "gradients", shard, factor)
        store = Store(runtime, f"{weight.name}.grad", data.layout, weight.exact_dtype, data.device, data.holders, cell)
        store.is_gradient = True
        return store

    @change("clip_grad_norm_")
    def clip(self, weights: Sequence[Weight], max_norm: float, norm_type: float) -> torch.Tensor:
        runtime = self._runtime
        self.settle()
        self.require_unspoiled(weights)
        facts = {"max_norm": max_norm, "norm_type": norm_type}
        with runtime.together("clip_grad_norm_", lambda: facts | self.facts(weights), GRADIENT_ADVICE):
            norm = self._norm([weight.grad for weight in weights if weight.grad is not None], norm_type)
            coefficient = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for weight in weights:
                self.multiply(weight, coefficient)
        return norm

    def multiply(self, weight: Weight, factor: float | torch.Tensor) -> None:
        """Scale a weight's gradient, if it has one, with no pass over memory. All ranks do so together."""
        if (store := weight.grad) is not None:
            self._runtime.pager.forget(store)
            store.cell.factor = factor * store.cell.factor

    def facts(self, weights: Sequence[Weight]) -> dict[str, str]:
        """Tells whether all ranks have kept, cleared and replaced the same gradients."""
        keys = [weight.grad.key for weight in weights if weight.grad is not None]
        return {"which gradients there are": f"{len(keys)} of {len(weights)}, set {zlib.crc32(str(keys).encode()):x}"}

    def _norm(self, stores: Sequence[Store], order: float) -> torch.Tensor:
        runtime = self._runtime
        terms = [torch.zeros((), dtype=torch.float32, device=runtime.device)]
        for store in stores:
            shard = store.cell.read()
            if len(shard):
                dtype = torch.promote_types(shard.dtype, torch.float32)
                norm = torch.linalg.vector_norm(shard, order, dtype=dtype).to(runtime.device) * store.cell.factor
                terms.append(norm if order == math.inf else norm**order / len(store.holders.mesh.rows))
        everyone = runtime.groups.of(range(runtime.party.size))
        if order != math.inf:
            total = torch.stack(terms).sum()
            dist.all_reduce(total, group=everyone)
            return total ** (1 / order)
        largest = torch.stack(terms).max()
        both = torch.stack([largest, largest.isnan().to(largest.dtype)])  # MAX may drop a NaN
        dist.all_reduce(both, dist.ReduceOp.MAX, group=everyone)
        return torch.where(both[1] > 0, math.nan, both[0])

    def _take_deliveries(self) -> None:
        deliveries = self._runtime.shelf.take_deliveries()
        for weight in [weight for weight in self._runtime.weights if weight.index in deliveries] if deliveries else ():
            part = deliveries.pop(weight.index)
            padding = weight.data.shard_numel - len(part)
            self._accumulate(weight, torch.cat([part, part.new_zeros(padding)]) if padding else part)
        self._mark_written()

    def _reduce_all(self, weights: Sequence[Weight]) -> None:
        by_unit: dict[Unit, list[Weight]] = {}
        for weight in weights:
            by_unit.setdefault(weight.unit, []).append(weight)
        earlier: Wait = lambda: None  # noqa: E731
        for members in by_unit.values():
            wait = self.start_reduce(members)
            earlier()
            earlier = wait
        earlier()

    def _mark_written(self) -> None:
        if self._written is not None:
            self._written.record(torch.accelerator.current_stream(self._runtime.device))

    def _take_unreduced(self, weight: Weight, device: torch.device) -> torch.Tensor:
        flat, rows, weight.unreduced, weight.rows = weight.unreduced, weight.rows, None, None
        self._holding.discard(weight)
        data, flat = weight.data.part, None if flat is None else moved(flat, device)
        dtype = self._travel_dtype if data.dtype in DTYPES.values() else data.dtype
        if flat is not None and rows is not None:
            flat = flat.detach()  # without the base that a view keeps, so that any other user of its memory shows
        if flat is None or flat.dtype != dtype or (rows is not None and private.memory_is_shared(flat)):
            buffer = self._runtime.allocator(weight.unit)(data.numel, dtype, device)
            flat = buffer.zero_() if flat is None else buffer.copy_(flat)
        if rows is not None:
            data.layout.view(flat).add_(rows.to(dtype))
        return flat

    def _accumulate(self, weight: Weight, shard: torch.Tensor) -> None:
        runtime = self._runtime
        factor = 1 / (runtime.party.size * runtime.loss_scale.value)
        store = weight.grad or weight.pending
        if store is None:
            weight.pending = self.new_store(weight, shard, factor)
        else:
            runtime.pager.forget(store)
            spoiled = _is_spoiled(weight)
            weight.spoiled, store.zeroed = True, False
            store.cell.add(shard, factor)
            weight.spoiled = spoiled


def _is_spoiled(weight: Weight) -> bool:
    return weight.spoiled and not (weight.grad is not None and weight.grad.zeroed)


def _is_finite(store: Store, on_host: bool = False) -> torch.Tensor:
    shard = store.cell.read()
    return (shard.cpu() if on_host else shard).isfinite().all().to(store.device)
