"""What stands behind a paged tensor: shards on the ranks, or a recipe for a copy."""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs
import torch
import torch.distributed as dist

from zcore import _torch_private as private
from zcore._errors import CLOSED, RELEASED, UNFILLED, ZcoreError
from zcore._ranks.groups import Groups
from zcore._runtime.gate import access
from zcore._strategies.tiers import HOST, MemorySlot, Slot
from zcore._strategies.topology import Mesh
from zcore._tensors.layout import Layout
from zcore._tensors.lending import lend_memory
from zcore._tensors.sharded import ShardedTensor

if TYPE_CHECKING:
    from zcore._runtime.pager import Residence
    from zcore._runtime.runtime import Runtime
    from zcore._runtime.units import Unit


@attrs.frozen(eq=False)
class Holders:
    """A mesh as this rank sees it."""

    mesh: Mesh
    row: tuple[int, ...]
    index: int
    """This rank's place in its row."""
    _groups: Groups  # a reference to a process group itself would keep its sockets open after close()
    _part: "Holders | None" = None

    @property
    def part(self) -> "Holders":
        """The holders of this rank's part, who gather and reduce it."""
        return self._part or self

    @property
    def group(self) -> dist.ProcessGroup:
        return self._groups.of(self.row)

    @property
    def replicas(self) -> dist.ProcessGroup | None:
        """The ranks that hold the same shard, if there are others."""
        return self._groups.of([row[self.index] for row in self.mesh.rows]) if len(self.mesh.rows) > 1 else None

    def shard_size(self, numel: int) -> int:
        return -(-numel // len(self.row))

    def held_by(self, index: int, numel: int) -> slice:
        """The elements that a rank of the row holds, without its padding. Each part is padded on its own."""
        part, place = divmod(index, len(self.part.row))
        length, size = numel // self.mesh.parts, self.shard_size(numel)
        return slice(part * length + min(place * size, length), part * length + min((place + 1) * size, length))

    def own_part(self, numel: int) -> slice:
        part, length = self.index // len(self.part.row), numel // self.mesh.parts
        return slice(part * length, (part + 1) * length)


@attrs.define(eq=False)
class Cell(Slot):
    """This rank's shard, in whichever tier it now is. It outlives its store while another rank may ask for it."""

    slot: Slot | None
    factor: float | torch.Tensor = 1.0
    """The values are the slot's times this. Averaging, unscaling and clipping a gradient so cost no pass."""
    tier: str = "host"
    nbytes: int = 0
    dtype: torch.dtype | None = None
    released: bool = False

    def open(self) -> Slot:
        if self.slot is None:
            raise ZcoreError(RELEASED if self.released else CLOSED)
        return self.slot

    def release(self) -> None:
        self.slot, self.released = None, True

    def read(self) -> torch.Tensor:
        """Without the factor."""
        return (self.slot or self.open()).read()

    def resolve(self) -> Slot:
        return self.open().resolve()

    def is_scaled(self) -> bool:
        return type(self.factor) is not float or self.factor != 1

    def values(self) -> torch.Tensor:
        shard = self.read()
        return shard * self._factor_on(shard.device) if self.is_scaled() else shard

    def look(self) -> torch.Tensor:
        """The values on the host, only to be read. The device only copies, and no upload of them is waited for."""
        slot = self.open()
        shard = (slot.look() if isinstance(slot, MemorySlot) else slot.read()).cpu()
        return shard * self._factor_on(HOST) if self.is_scaled() else shard

    def apply_factor(self) -> None:
        if self.is_scaled():
            shard = self.read()
            self.write(shard.mul_(self._factor_on(shard.device)))

    def write(self, values: torch.Tensor) -> None:
        self.open().write(values)
        self.factor = 1.0

    def add(self, shard: torch.Tensor, factor: float) -> None:
        if shard.is_cpu and isinstance(self.slot, MemorySlot) and not self.slot.tensor.is_cpu:
            on_host = Cell(MemorySlot(self.read().cpu()), self.factor)  # a delivery, for which the device only copies
            on_host.add(shard, factor)
            self.open().write(on_host.read())
            self.factor = on_host.factor
            return
        if isinstance(self.factor, torch.Tensor) or self.factor != factor:
            self.apply_factor()
        slot, alpha = self.open(), factor / float(self.factor)
        if not (isinstance(slot, MemorySlot) and slot.start_adding(shard, alpha)):
            total = slot.read()
            slot.write(total.add_(shard.to(total.device), alpha=alpha))

    def _factor_on(self, device: torch.device) -> float | torch.Tensor:
        return self.factor.to(device) if isinstance(self.factor, torch.Tensor) else self.factor


class Source(abc.ABC):
    """The flat memory that a paged tensor and its views share. It is real only while it is resident."""

    copies: "weakref.WeakSet[Copy] | None" = None
    packed: "Copy | None" = None  # for an RNN's last weight: all of them in one buffer, until one leaves or changes
    _hollow: torch.Tensor | None = None
    _storage: torch.UntypedStorage | None = None  # the hollow tensor's
    _take_back: Callable[[], None] | None = None

    def __init__(self, runtime: "Runtime", layout: Layout, dtype: torch.dtype, device: torch.device) -> None:
        self.runtime, self.layout, self.dtype, self.device = runtime, layout, dtype, device
        self.numel = layout.shape.numel()
        self.whole: torch.Tensor | None = None

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """The whole values, flat."""

    @abc.abstractmethod
    def hand_out(self) -> None:
        """Become resident, for code that may read the memory without going through an operator."""

    def hollow(self, cls: type[torch.Tensor]) -> torch.Tensor:
        """A tensor with this layout over the storage that all of the source's tensors share."""
        if self._hollow is None:
            self._hollow = private.hollow_tensor(cls, self.numel, self.dtype, self.device)
            self._storage = self._hollow.untyped_storage() if self.numel else None
            self._lend()
        with private.no_torch_dispatch():
            return self.layout.view(self._hollow)

    def show(self, whole: torch.Tensor) -> None:
        if self.whole is not None:
            self.hide()
        self.whole = whole
        self._lend()

    def hide(self) -> None:
        take_back, self._take_back = self._take_back, None  # first, since a second call would lend the memory again
        if take_back is not None:
            take_back()
        self.whole = self.packed = None
        for copy in self.copies or ():
            copy.hide()

    def keep_copies(self) -> None:
        """Make copies of this source real, because it is about to change."""
        self.packed = None
        for copy in list(self.copies or ()):
            copy.make_real()

    def _lend(self) -> None:
        if self._storage is not None and self.whole is not None:
            self._take_back = lend_memory(self._storage, self.whole)


class Store(Source, ShardedTensor):
    """A tensor that is sharded over ranks for as long as it lives."""

    key: str | None = None  # its name on all ranks, once it is on the shelf
    unit: "Unit | None" = None
    residence: "Residence | None" = None
    master: "Store | None" = None
    working: "Callable[[], Store | None]" = staticmethod(lambda: None)  # for a master: the store that follows it
    unedited: Cell | None = None  # for a master: its shard as the last step left it, once it is edited
    is_gradient = False
    zeroed = False  # for a gradient: cleared in place, with nothing added since
    prepared = True  # until then, rank 0's writes win
    unfilled = False  # built on the meta device, and not loaded or overwritten since
    _part: "Part | None" = None
    _is_sharded = True

    def __init__(
        self,
        runtime: "Runtime",
        name: str,
        layout: Layout,
        dtype: torch.dtype,
        device: torch.device,
        holders: Holders,
        cell: Cell,
    ) -> None:
        super().__init__(runtime, layout, dtype, device)
        self.name, self.holders, self.cell, self._origin_shape = name, holders, cell, layout.shape

    def __del__(self) -> None:
        if self.key is not None:
            self.runtime.shelf.drop(self.key)

    @property
    def payload(self) -> torch.Tensor:
        return self.cell.values()

    @property
    def exact(self) -> "Store":
        return self.master or self

    @property
    def part(self) -> "Store":
        """What a pass gathers of a weight: all of it, unless its mesh has parts."""
        return self._part or self

    @property
    def shard_numel(self) -> int:
        return self.holders.shard_size(self.numel)

    def held_by(self, index: int) -> slice:
        return self.holders.held_by(index, self.numel)

    def require_filled(self) -> None:
        if self.unfilled:
            raise ZcoreError(f"{self.name} {UNFILLED}")

    def fill(self, unfilled: bool = False) -> None:
        working = self.working() or self
        working.unfilled = working.part.unfilled = working.exact.unfilled = unfilled

    def join(self, unit: "Unit") -> None:
        """Become a weight's values, once it is on the shelf."""
        if self._part is None and self.holders.part is not self.holders:
            self._part = Part(self)
        self.unit = self.part.unit = unit

    def keep_copies(self) -> None:
        if self.copies:
            super().keep_copies()
        if self._part is not None:
            self._part.keep_copies()

    def read(self) -> torch.Tensor:
        return self.runtime.pager.read(self)

    def hand_out(self) -> None:
        self.runtime.pager.hand_out(self)

    def set_master(self, master: "Store") -> None:
        self.master, master.working = master, weakref.ref(self)


class Part(Store):
    """A run of a weight's first dimension. It shows the weight's own shards, on the ranks that hold that run."""

    def __init__(self, whole: Store) -> None:
        first, *rest = whole.layout.shape
        layout = Layout(torch.Size([first // whole.holders.mesh.parts, *rest]), whole.layout.strides)
        super().__init__(whole.runtime, whole.name, layout, whole.dtype, whole.device, whole.holders.part, whole.cell)
        self.key = whole.key

    def __del__(self) -> None:
        """The key is the weight's to drop."""


class Parked(Source):
    """A whole tensor of this rank's own, in a tier. Once it is used it stays resident, so edits are kept."""

    def __init__(self, runtime: "Runtime", like: torch.Tensor, cell: Cell) -> None:
        super().__init__(runtime, Layout.of(like), like.dtype, like.device)
        self.cell = cell

    def peek(self) -> torch.Tensor:
        return self.cell.read().to(self.device) if self.whole is None else self.whole

    def read(self) -> torch.Tensor:
        if (whole := self.whole) is None:
            with private.unobserved():
                self.show(whole := self.peek())
        return whole

    def hand_out(self) -> None:
        self.read()


class Copy(Source):
    """Made from weights, as a cast is. Autograd may keep it for backward, so it is resident only while they are."""

    def __init__(
        self, origins: Sequence[Source], make: Callable[[], torch.Tensor], layout: Layout, dtype: torch.dtype
    ) -> None:
        """`make` gives the values in fresh flat memory."""
        super().__init__(origins[0].runtime, layout, dtype, origins[0].device)
        self.origins, self._make, self.gate = list(origins), make, self.runtime.gate
        for origin in self.origins:
            if origin.copies is None:
                origin.copies = weakref.WeakSet()
            origin.copies.add(self)

    @access("a read of a weight")
    def read(self) -> torch.Tensor:
        if (whole := self.whole) is None:
            self.show(whole := self._make())
        return whole

    def hide(self) -> None:
        super().hide()
        if self.origins and self.origins[-1].packed is self:
            self.origins[-1].packed = None

    def hand_out(self) -> None:
        for origin in self.origins:
            origin.hand_out()
        self.read()

    def make_real(self) -> None:
        if self.origins:
            whole = self.read()
            self._make = lambda: whole
        while self.origins:
            copies = self.origins.pop().copies
            assert copies is not None
            copies.discard(self)


class SharedCopy(Copy):
    """An exact copy, which reads its origin's own memory until either of them is about to change."""

    def __init__(self, origin: Source) -> None:
        super().__init__([origin], origin.read, origin.layout, origin.dtype)
        self.read()

    def make_real(self) -> None:
        if self.origins:
            with private.unobserved():
                self.show(self.read().clone())
        super().make_real()
