"""How a tensor's elements lie in flat memory."""

import ctypes
import zlib
from collections.abc import Iterable

import attrs
import torch

from zcore._torch.tensors import no_torch_dispatch


@attrs.frozen
class Layout:
    """A shape and dense strides. Shards cut the flat memory, so a transposed or channels-last tensor stays one."""

    shape: torch.Size
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Layout":
        if tensor.is_contiguous():
            return Layout(tensor.shape, tensor.stride())
        with no_torch_dispatch():
            return Layout(tensor.shape, torch.empty_like(tensor, device="meta").stride())

    @staticmethod
    def in_order(shape: torch.Size, order: Iterable[int]) -> "Layout":
        """With its dimensions in this order in memory, the outermost first."""
        strides, step, order = [0] * len(shape), 1, list(order)
        if sorted(order) != list(range(len(shape))):
            raise ValueError(f"{order} is no order of {len(shape)} dimensions")
        for dimension in reversed(order):
            strides[dimension], step = step, step * max(shape[dimension], 1)
        return Layout(shape, tuple(strides))

    def order(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda dimension: -self.strides[dimension])

    def agrees_with(self, other: "Layout") -> bool:
        return self._is(other.shape, other.strides)

    def matches(self, tensor: torch.Tensor) -> bool:
        return self._is(tensor.shape, tensor.stride())

    def _is(self, shape: torch.Size, strides: tuple[int, ...]) -> bool:
        if shape != self.shape:
            return False
        return strides == self.strides or all(
            size < 2 or mine == other for size, mine, other in zip(self.shape, self.strides, strides, strict=True)
        )

    def divides_into(self, parts: int, dim: int) -> bool:
        length = self.shape[dim] if 0 <= dim < len(self.shape) else 0
        return parts == 1 or (length > 0 and length % parts == 0)

    def with_outermost(self, dim: int | None) -> "Layout":
        """The same shape, laid out so that equal runs of that dimension are equal runs of memory."""
        if dim is None or self.strides[dim] * self.shape[dim] == self.shape.numel():
            return self
        return Layout.in_order(self.shape, [dim, *(each for each in self.order() if each != dim)])

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.strides)

    def flatten(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor of this shape in this order of memory: a view where it already is."""
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        strides = tensor.stride()
        if self._is(tensor.shape, strides):
            return tensor if strides == (1,) else tensor.as_strided((tensor.numel(),), (1,))
        flat = tensor.new_empty(tensor.numel())
        self.view(flat).copy_(tensor)
        return flat


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The memory of a contiguous host tensor. The view keeps the tensor alive."""
    if not tensor.numel():
        return memoryview(bytearray())
    array = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    array.tensor = tensor  # type: ignore[attr-defined]
    return memoryview(array).cast("B")


def checksum(tensor: torch.Tensor) -> int:
    return zlib.crc32(bytes_of(tensor.cpu().contiguous()))
