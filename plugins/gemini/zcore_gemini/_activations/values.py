"""The records of what a forward pass leaves for backward: memory that is held, and how it was computed.

    autograd -> Held -> Result -> Step -> Result of an operand -> ... -> Result with no Step -> Held

Each arrow is a strong reference, and none leads back. So whatever backward has finished with is freed at once.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import attrs
import torch

import zcore
from zcore_gemini import _torch_private as private

_T = TypeVar("_T")


class View(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: torch.Tensor) -> "View":
        return View(tensor.dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        offset = self.offset + int(memory.storage_offset()) // self.dtype.itemsize
        with private.no_dispatch():
            tensor = torch.empty(0, dtype=self.dtype, device=memory.device)
            return tensor.set_(memory.untyped_storage(), offset, self.shape, self.strides)


def if_alive(reference: "weakref.ref[_T] | None") -> _T | None:
    return None if reference is None else reference()


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """`detach`, without the time that it takes to show that to every mode."""
    with private.no_dispatch():
        return tensor.detach()


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """All of a tensor's storage, as flat bytes."""
    with private.no_dispatch():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


@attrs.define(eq=False)
class Held:
    """One storage that backward will need. All of its views share this, however often they are saved.

    Its bytes are in `memory`; or else they are `stashed` in another tier; or else they follow from its `result`.
    """

    memory: torch.Tensor | None
    size: int
    number: int
    """An earlier one has a lower number, and backward needs it later."""
    block: str
    unit: int
    stashed: zcore.Stashed | None = None
    arrival: Callable[[], torch.Tensor] | None = None
    """Set while its stashed bytes are on their way back."""
    result: "Result | None" = None
    as_input: "weakref.ref[Result] | None" = None
    cost: float | None = None
    """Seconds to recompute a byte. None if it must not be recomputed."""
    is_given_up: bool = False
    """Whether its bytes are gone for good."""


@attrs.define(eq=False)
class Result:
    """The values that a storage had at one moment. Unlike the storage, they never change."""

    size: int
    step: "Step | None" = None
    index: int = 0
    """Which of the step's results it is."""
    kept: Held | None = None
    """With no step, it is an input of the block, and has to be kept."""
    saved: "weakref.ref[Held] | None" = None

    def held(self) -> Held | None:
        return self.kept or if_alive(self.saved)


class Operand(NamedTuple):
    """A tensor among a step's arguments."""

    result: Result
    view: View


@attrs.define(eq=False)
class WeightOperand:
    """A weight among a step's arguments. The engine gathers it when it is used."""

    values: torch.Tensor
    """A view of it, which assigning to its `.data` leaves as it is. It becomes a copy if the model writes to it."""
    original: torch.Tensor | None
    version: int


@attrs.define(eq=False)
class Step:
    """One operator that a block ran."""

    number: int
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[Result]
    in_place: bool
    rewind: Callable[[], None] | None
    """For a random operator: puts its generator back to the state that it drew from."""
    seconds: float = 0.0
