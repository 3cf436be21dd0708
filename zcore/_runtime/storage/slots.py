"""Slots in the memory of the host or the device, and the slot that follows a shard from tier to tier."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence

import attrs
import torch
from torch.utils.weak import WeakIdKeyDictionary

from zcore._kernel.errors import ZcoreError
from zcore._kernel.tiers import HOST, Slot, SlotInfo, Tier
from zcore._runtime.messages import CLOSED, RELEASED
from zcore._torch.tensors import multiply_all

_on_the_host = WeakIdKeyDictionary()  # a copy of each factor, since many shards share one and each copy blocks
_next_version = itertools.count().__next__


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`to` takes several times as long to find that it has nothing to do."""
    return tensor if tensor.device == device else tensor.to(device)


def factor_key(factor: float | torch.Tensor) -> object:
    """Equal for pending factors that are known to be, without asking the device."""
    return (id(factor),) if isinstance(factor, torch.Tensor) else factor


def size_of_slot(slot: Slot, otherwise: int) -> int:
    """Only a slot that takes another size than one would think says so."""
    return stated if isinstance(stated := getattr(slot, "nbytes", None), int) else otherwise


@attrs.define(eq=False)
class MemorySlot(Slot):
    """A slot that is a tensor, so that `read` gives no copy."""

    tensor: torch.Tensor

    def read(self) -> torch.Tensor:
        return self.tensor

    def write(self, values: torch.Tensor) -> None:
        if values is not self.tensor:
            self.tensor.copy_(values)

    def look(self) -> torch.Tensor:
        """`read`, for a caller that will not write, and so need not wait for a copy from this slot."""
        return self.tensor

    def start_adding(self, values: torch.Tensor, alpha: float) -> bool:
        """Add values without waiting for them, if that takes more than `add_`."""
        return False


class MemoryTier(Tier):
    """The memory of the host or of the device."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self.device, self.capacity = device, capacity

    def put(self, values: torch.Tensor) -> Slot:
        return MemorySlot(moved(values, self.device))


@attrs.define(eq=False)
class ShardSlot(Slot):
    """This rank's shard, in whichever tier it now is. It outlives its store while another rank may ask for it."""

    slot: Slot | None
    factor: float | torch.Tensor = 1.0
    """The values are the slot's times this. Averaging, unscaling and clipping a gradient so cost no pass."""
    tier: str = "host"
    nbytes: int = 0
    info: SlotInfo | None = None
    wrapped: Sequence["weakref.ref[MemorySlot]"] = ()
    """If the slot is a plugin's: those in memory that it keeps its bytes in."""
    gone: str = CLOSED
    """The error for any use once it has no slot."""
    pending: Callable[[], None] | None = None
    """Waits for the update that is under way. See the note on the update in the background."""
    version: int = attrs.field(factory=_next_version, init=False)
    """No two slots have the same, and it changes with each write."""

    def open(self) -> Slot:
        """The tier's own slot. It is an error if the memory has been given back."""
        if (wait := self.pending) is not None:
            wait()
        if self.slot is None:
            raise ZcoreError(self.gone)
        return self.slot

    def memory(self) -> list[torch.Tensor]:
        """The tensors that it keeps alive, as far as they are known."""
        slots = [self.slot, *(each() for each in self.wrapped)]
        return [slot.tensor for slot in slots if isinstance(slot, MemorySlot)]

    def note_write(self) -> None:
        """For code that has gone past this slot to the tier's own."""
        self.version = _next_version()

    def replace(self, slot: Slot, tier: str) -> None:
        self.slot, self.tier, self.version = slot, tier, _next_version()

    def release(self) -> None:
        self.slot, self.gone = None, RELEASED

    def read(self) -> torch.Tensor:
        """Without the factor."""
        if type(slot := self.slot) is MemorySlot and self.pending is None:  # a step reads each shard several times
            return slot.tensor
        return self.open().read()

    def read_ahead(self) -> None:
        if self.pending is None and self.slot is not None:
            self.slot.read_ahead()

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
        self.version = _next_version()
        if not (type(slot := self.slot) is MemorySlot and values is slot.tensor and self.pending is None):
            self.open().write(values)
        self.factor = 1.0

    def add(self, shard: torch.Tensor, factor: float) -> None:
        """Add `shard * factor` to the values."""
        self.version = _next_version()
        if shard.is_cpu and isinstance(self.slot, MemorySlot) and not self.slot.tensor.is_cpu:
            # It has come by the served path, so the device must only copy.
            on_host = ShardSlot(MemorySlot(self.read().cpu()), self.factor)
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
        factor = self.factor
        if not isinstance(factor, torch.Tensor) or factor.device == device:
            return factor
        if factor not in _on_the_host:
            _on_the_host[factor] = factor.to(device)
        return _on_the_host[factor]


def apply_factors(shards: Iterable[ShardSlot]) -> None:
    """`apply_factor` for shards in memory, with one operator for all that are alike."""
    alike: dict[object, dict[ShardSlot, torch.Tensor]] = {}
    for shard in filter(ShardSlot.is_scaled, shards):
        values = shard.read()
        alike.setdefault((values.dtype, values.device, factor_key(shard.factor)), {})[shard] = values
    for members in alike.values():
        tensors = list(members.values())
        multiply_all(tensors, next(iter(members))._factor_on(tensors[0].device))
        for shard in members:
            shard.factor, shard.version = 1.0, _next_version()
