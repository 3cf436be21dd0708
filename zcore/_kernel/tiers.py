"""Tiers: the places where shards wait between uses."""

import abc

import torch

HOST = torch.device("cpu")


class Slot(abc.ABC):
    """One flat tensor in a tier. Its room is given back when the slot is dropped."""

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """The values, on the tier's device. This may be a copy: call `write` after changing it.

        It is also called from the threads that serve other ranks, though never during a `write`.
        """

    @abc.abstractmethod
    def write(self, values: torch.Tensor) -> None:
        """Replace the values with these, which may have any device and dtype."""

    def resolve(self) -> "Slot":
        """The slot that its tier made. The engine's stand for those, so that they stay valid when a shard moves."""
        return self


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

    def reserve(self, size: int, tensors: int) -> None:  # noqa: B027
        """Make sure of room for this many bytes in all, or raise a ZcoreError. Called before each placement."""
