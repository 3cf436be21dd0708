"""Tiers: the places where shards wait between uses."""

import abc
from collections.abc import Callable, Iterator

import attrs
import torch

from zcore._kernel.encoding import Encoding

HOST = torch.device("cpu")


@attrs.frozen(kw_only=True)
class SlotInfo:
    """What a slot holds."""

    kind: str
    """One of "weights", "masters", "gradients", "states" and "activations"."""
    parameter: str
    """The name in the model of the one that it belongs to. For activations, that of a module."""
    key: str | None = None
    """For optimizer state: its key, such as "exp_avg". None while that is not known."""
    optimizer: type | None = None
    """For optimizer state: its optimizer's class."""
    numel: int
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        """As a plain tensor."""
        return self.numel * self.dtype.itemsize


class Slot(abc.ABC):
    """One flat tensor in a tier. Its room is given back when the slot is dropped."""

    nbytes: int
    """The bytes that it takes. Set it only if that is not the size of its values, or of the slots that it wraps."""

    compact_form: torch.dtype | Encoding | None = None
    """A narrower dtype, or an encoding, that holds its values exactly. A checkpoint then stores `read_compact()`."""

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """The values, on the tier's device. This may be a copy: call `write` after changing it.

        It is also called from the threads that serve other ranks, though never during a `write`.
        """

    @abc.abstractmethod
    def write(self, values: torch.Tensor) -> None:
        """Replace the values with these, which may have any device and dtype."""

    def read_compact(self) -> torch.Tensor:
        """The values in `compact_form`, flat."""
        raise NotImplementedError

    def write_compact(self, data: torch.Tensor) -> None:
        """Replace the values with what `read_compact` gave. With this, a shard moves between tiers in that form."""
        raise NotImplementedError

    def read_pieces(self) -> Iterator[torch.Tensor]:
        """The values, in `compact_form` if there is one. A slow tier gives short runs, which take little memory."""
        yield self.read() if self.compact_form is None else self.read_compact()

    def read_ahead(self) -> None:  # noqa: B027
        """A `read` will come soon. A slow tier may start it now, if a `write` meanwhile is still heeded."""

    def resolve(self) -> "Slot":
        """The slot that its tier made. The engine's stand for those, so that they stay valid when a shard moves."""
        return self


MakeSlot = Callable[[SlotInfo], Slot]
"""Gives a slot of zeros, in the tier where the one that is being wrapped belongs."""


class Tier(abc.ABC):
    """The kernel provides "device" and "host". An offload strategy may add others, such as a disk."""

    device: torch.device = HOST
    """Where its slots are read to, and so where an optimizer that keeps its state here runs."""

    capacity: int
    """The bytes that this rank may use."""

    supply: str | None = None
    """Names what the tier draws on, such as a disk, if other ranks may draw on it too.

    `capacity` is then all that is free there, and at launch the engine divides it among the ranks that give this name.
    """

    @abc.abstractmethod
    def put(self, values: torch.Tensor) -> Slot:
        """Take over a flat tensor."""

    def zeros(self, numel: int, dtype: torch.dtype) -> Slot:
        return self.put(torch.zeros(numel, dtype=dtype, device=self.device))

    def new_slot(self, info: SlotInfo, values: torch.Tensor | None) -> Slot:
        """The engine makes every slot through this. With no values, it holds zeros."""
        return self.zeros(info.numel, info.dtype) if values is None else self.put(values)

    def reserve(self, size: int, tensors: int) -> None:  # noqa: B027
        """Make sure of room for this many bytes in all, or raise a ZcoreError. Called before each placement."""
