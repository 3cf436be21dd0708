"""Takes whole gradients to shards of their mean over the ranks, by reduce-scatters or by the served path.

Note: reducing
Autograd gives each gradient to `hold`. When a unit's are due, the schedule calls `start_reduce`, whose wait adds this
rank's shard of the sum to the weight's gradient store. One that the schedule has no place for goes by `deliver`,
straight to its owners, who add it in `take_deliveries`. Once the ranks have met, `collect` finishes what is left of
both, and gives each weight its `grad`. Nothing is divided on the way: the shard's `factor` makes the sum a mean.
"""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import attrs
import torch
import torch.distributed as dist

from zcore._kernel.limits import LIMITS
from zcore._kernel.settings import DTYPES
from zcore._kernel.sharded import ShardedTensor, in_transit
from zcore._kernel.sharding import ShardingStrategy, Wait
from zcore._kernel.tiers import HOST
from zcore._runtime.control.meetings import Request
from zcore._runtime.control.observers import UNSEEN, Observers
from zcore._runtime.exchange.anticipation import Anticipation
from zcore._runtime.exchange.residency import Residency
from zcore._runtime.exchange.served import ServedPath
from zcore._runtime.storage.factory import StoreFactory
from zcore._runtime.storage.pool import Pool
from zcore._runtime.storage.slots import ShardSlot, moved
from zcore._runtime.storage.stores import Contents
from zcore._runtime.storage.units import Inventory, Unit, Weight
from zcore._torch.autograd import in_backward
from zcore._torch.modes import unobserved
from zcore._torch.tensors import densified, memory_is_shared


@attrs.define(eq=False)
class _Transfer:
    """One reduce-scatter of a unit's gradients."""

    unit: Unit
    tensors: dict[Weight, ShardedTensor]
    """Those that have yet to be added to their weights' gradients."""
    reduced: Wait | None
    """The strategy's, until it has been called."""


class Reduction:
    """Holds this rank's gradients until they are sent, and adds up what arrives. See `Weight` for where they lie."""

    def __init__(
        self,
        inventory: Inventory,
        stores: StoreFactory,
        residency: Residency,
        served: ServedPath,
        anticipation: Anticipation,
        sharding: ShardingStrategy,
        pool: Pool,
        device: torch.device,
        travel_dtype: torch.dtype,
        divisor: Callable[[], float],
        observers: Observers,
    ) -> None:
        """`divisor` gives what turns a sum over the ranks into the true gradient."""
        self._inventory, self._stores, self._residency, self._served = inventory, stores, residency, served
        self._anticipation, self._sharding, self._pool, self._device = anticipation, sharding, pool, device
        self._travel_dtype, self._divisor, self._observers = travel_dtype, divisor, observers
        self.unsettled = False
        """Whether the ranks must meet before a gradient is read."""
        self.backwards = 0
        """Those that this rank has run since that meeting."""
        self.written = None if device.type == "cpu" else torch.Event(device)
        """Follows the device's latest work on gradients."""
        self._touched: set[int] = set()  # the weights that have had a gradient here since that meeting
        self._holding: set[Weight] = set()  # those with an unreduced gradient
        self._is_in_flux = False  # whether `hold` or `collect` is at work, and an eviction must leave those alone
        self._transfers: dict[_Transfer, None] = {}  # until each is waited for
        self._across_replicas: tuple[_Transfer, Wait] | None = None

    def hold(self, weight: Weight, gradient: torch.Tensor) -> None:
        """Add a gradient to what this rank has yet to send. One that covers other ranks' parts is sent at once."""
        data = weight.data
        self.unsettled = True
        self._touched.add(weight.index)
        with unobserved():
            gradient, layout = densified(gradient), data.part.layout
            if gradient.shape != layout.shape:
                self._served.deliver(weight.index, data, data.layout.flatten(gradient))
                return
            flat = layout.flatten(gradient)
            if weight.unreduced is not None:  # autograd has not made sure that a part's gradient is its alone
                with self._in_flux():
                    flat = weight.unreduced.to(weight.exact_dtype, copy=weight.has_parts).add_(flat)
        weight.unreduced = flat
        self._holding.add(weight)
        self._mark_written()

    def hold_rows(self, weight: Weight, rows: torch.Tensor) -> None:
        """Likewise for a sparse gradient, which is added when the rest is sent."""
        self._touched.add(weight.index)
        self.unsettled = True
        weight.rows = rows if weight.rows is None else weight.rows + rows
        self._holding.add(weight)

    def start_reduce(self, weights: Sequence[Weight]) -> Wait:
        """Reduce some of a unit's gradients, with zeros for any that this rank lacks. Collective."""
        unit = weights[0].unit
        self.unsettled = True
        with self._observers.during("reduce", unit.name):
            tensors = [self._ready_to_send(weight) for weight in weights]
            reduced = self._sharding.start_reduce(tensors, unit.mesh.part.group, unit.allocator(self._pool))
        transfer = _Transfer(unit, dict(zip(weights, tensors, strict=True)), reduced)
        self._transfers[transfer] = None
        return functools.partial(self._wait_for, transfer)

    def hurry(self) -> bool:
        """Give up the memory of the reductions that are under way. Returns whether there was any to give.

        The whole gradients always go. The shards stay if they have yet to be summed over replicas, which all ranks
        start at one place, or if there is no room to add them.
        """
        before = [(each.reduced, len(each.tensors)) for each in self._transfers]
        for transfer in self._transfers:
            with self._observers.during("reduce", transfer.unit.name):
                self._await_shards(transfer)
                if transfer.unit.mesh.part.replicas is None:
                    with contextlib.suppress(torch.OutOfMemoryError):
                        self._add_shards(transfer)
        return before != [(each.reduced, len(each.tensors)) for each in self._transfers]

    def finish(self) -> None:
        """Complete the sum over replicas that is under way. Until now it has overlapped the next unit's backward."""
        under_way, self._across_replicas = self._across_replicas, None
        if under_way is not None:
            transfer, summed = under_way
            with self._observers.during("reduce", transfer.unit.name):
                summed()
                self._add_shards(transfer)

    def deliver(self, weight: Weight) -> None:
        """Send a gradient to its owners by the served path."""
        with unobserved():
            self._served.deliver(weight.index, weight.data.part, self._take_unreduced(weight, HOST))

    def deliver_all(self) -> None:
        for weight in sorted(self._holding, key=lambda weight: weight.index):
            self.deliver(weight)

    def deliver_held(self, unit: Unit) -> bool:
        """Give up the room of a unit's whole gradients, in the middle of any operator. Returns whether it had any."""
        held = [] if self._is_in_flux else [weight for weight in unit.weights if weight in self._holding]
        for weight in held:
            self.deliver(weight)
        return bool(held)

    def is_crowded(self) -> bool:
        return self._served.is_crowded()

    def take_deliveries(self) -> None:
        """Add what other ranks have sent by the served path to the shards."""
        deliveries = self._served.take_deliveries()
        for weight in [each for each in self._inventory.weights if each.index in deliveries] if deliveries else ():
            piece = deliveries.pop(weight.index)
            padding = weight.data.shard_numel - len(piece)
            self._accumulate(weight, torch.cat([piece, piece.new_zeros(padding)]) if padding else piece)
        self._mark_written()

    def describe(self, request: Request) -> None:
        request.touched = f"{sum(1 << index for index in self._touched):x}"
        request.backwards, request.holding = self.backwards, bool(self._holding)

    def collect(self, touched: str, anyone_holds: bool) -> list[Weight]:
        """After a meeting about gradients: complete those that any rank has touched, and return their weights."""
        mask = int(touched, 16)
        weights = [weight for weight in self._inventory.weights if mask >> weight.index & 1]
        before = [weight.has_spoiled_gradient() for weight in weights]
        for weight in weights:
            weight.spoiled = True  # until they are in their shards
            if weight.grad is not None:
                weight.grad.contents = Contents.VALUES
        if anyone_holds:
            with self._in_flux():
                self._reduce_all(weights)
        self.take_deliveries()
        for weight in weights:
            if (weight.grad or weight.pending) is None:
                self._accumulate(weight, torch.zeros(weight.data.shard_numel, dtype=weight.exact_dtype, device="cpu"))
            if weight.grad is None:
                assert weight.pending is not None
                weight.grad = self._stores.enrol(weight.pending)
        for weight in self._inventory.weights:
            weight.pending = None
        for weight, spoiled in zip(weights, before, strict=True):
            weight.spoiled = spoiled
        self._touched.clear()
        self.unsettled, self.backwards = False, 0
        return weights

    def recover(self) -> None:
        """After an interrupt, trust the weights' own records over the lists of them."""
        weights = self._inventory.weights
        self._holding = {weight for weight in weights if weight.unreduced is not None or weight.rows is not None}
        self._touched |= {weight.index for weight in weights if weight.pending is not None or weight in self._holding}
        self.unsettled |= bool(self._touched)
        self._is_in_flux = False
        self._transfers.clear()

    @contextlib.contextmanager
    def _in_flux(self) -> Iterator[None]:
        self._is_in_flux = True
        try:
            yield
        finally:
            self._is_in_flux = False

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
        self.finish()

    def _wait_for(self, transfer: _Transfer) -> None:
        del self._transfers[transfer]
        unit, observers = transfer.unit, self._observers
        with observers.during("reduce", unit.name):
            self._await_shards(transfer)
            if (replicas := unit.mesh.part.replicas) is None:
                self._add_shards(transfer)
                return
            tensors = transfer.tensors.values()
            observers.moved("replicas", sum(tensor.payload.nbytes for tensor in tensors), unit.name)
            summed = _start_sum(tensors, replicas)
        self.finish()
        self._across_replicas = transfer, summed
        if not unit.placement.prefetch:
            self.finish()

    def _await_shards(self, transfer: _Transfer) -> None:
        reduced, transfer.reduced = transfer.reduced, None
        if reduced is not None:
            reduced()
            size = sum(tensor.payload.nbytes for tensor in transfer.tensors.values())
            self._observers.moved("reduce", size * (len(transfer.unit.mesh.part.row) - 1), transfer.unit.name)

    def _add_shards(self, transfer: _Transfer) -> None:
        """If it runs out of memory, it can be called again for the rest."""
        unit, tensors, weights = transfer.unit, transfer.tensors, list(transfer.tensors)
        with UNSEEN if unit.tiers["gradients"] == "device" else self._observers.during("transfer", unit.name):
            for weight in weights:
                self._accumulate(weight, tensors[weight].payload)
                del tensors[weight]
        self._mark_written()
        if in_backward():
            self._anticipation.note_sums(weights)

    def _mark_written(self) -> None:
        if self.written is not None:
            self.written.record(torch.accelerator.current_stream(self._device))

    def _ready_to_send(self, weight: Weight) -> ShardedTensor:
        """A large gradient that only this rank has may become the shard as it is, as it becomes `.grad` in torch."""
        flat = self._take_unreduced(weight, self._device)
        if flat.nbytes < LIMITS.bucketed_bytes or len(weight.unit.mesh.part.row) > 1:
            return in_transit(flat, flat.numel(), is_sharded=False)
        flat = flat.detach()  # or its own base would count as another user
        tensor = in_transit(flat, flat.numel(), is_sharded=False)
        fills_its_memory = type(flat) is torch.Tensor and flat.nbytes == flat.untyped_storage().nbytes()
        tensor.is_disposable = fills_its_memory and not memory_is_shared(flat)
        return tensor

    def _take_unreduced(self, weight: Weight, device: torch.device) -> torch.Tensor:
        """This rank's whole gradient, flat and in the dtype that it travels in. Zeros if there is none."""
        flat, rows, weight.unreduced, weight.rows = weight.unreduced, weight.rows, None, None
        self._holding.discard(weight)
        data, flat = weight.data.part, None if flat is None else moved(flat, device)
        dtype = self._travel_dtype if data.dtype in DTYPES.values() else data.dtype
        if flat is not None and rows is not None:
            flat = flat.detach()  # without the base that a view keeps, so that any other user of its memory shows
        if flat is None or flat.dtype != dtype or (rows is not None and memory_is_shared(flat)):
            buffer = weight.unit.allocator(self._pool)(data.numel, dtype, device)
            flat = buffer.zero_() if flat is None else buffer.copy_(flat)
        if rows is not None:
            data.layout.view(flat).add_(rows.to(dtype))
        return flat

    def _count_copies(self, total: ShardSlot, shard: torch.Tensor, name: str) -> None:
        """A total in memory on the other side comes over, is added to and goes back. An added tier's is read here."""
        if self._device != HOST and shard.is_cpu == (total.tier == "device"):
            self._observers.moved("to host", total.nbytes, name)
            self._observers.moved("to device", total.nbytes * (total.tier in ("device", "host")), name)

    def _accumulate(self, weight: Weight, shard: torch.Tensor) -> None:
        factor, store = 1 / self._divisor(), weight.grad or weight.pending
        if store is None:
            weight.pending = self._stores.pending_gradient(weight, shard, factor)
        else:
            self._anticipation.stop_if_reading(weight)
            self._residency.forget(store)
            spoiled = weight.has_spoiled_gradient()
            store.additions = 0 if store.contents is Contents.ZEROED else store.additions + 1
            weight.spoiled, store.contents = True, Contents.VALUES
            self._count_copies(store.shard, shard, weight.name)
            try:
                store.shard.add(shard, factor)
            except torch.OutOfMemoryError:  # which comes before anything is added
                weight.spoiled = spoiled
                raise
            weight.spoiled = spoiled


def _start_sum(tensors: Collection[ShardedTensor], group: dist.ProcessGroup) -> Wait:
    """One all-reduce for each dtype, on the backend's own stream. Each payload becomes a part of its buffer."""
    works = []
    for dtype in dict.fromkeys(tensor.payload.dtype for tensor in tensors):
        members = [tensor for tensor in tensors if tensor.payload.dtype is dtype]
        flat = torch.cat([tensor.payload for tensor in members])
        works.append(dist.all_reduce(flat, group=group, async_op=True))
        for tensor, part in zip(members, flat.split_with_sizes([len(each.payload) for each in members]), strict=True):
            tensor.set_shard(part)

    def wait() -> None:
        for work in works:
            work.wait()

    return wait
