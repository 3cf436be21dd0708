"""Learns from the sizes of batches: which passes need not be followed, and when weights may come back."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from zcore_gemini import _torch_private as private

_REMEMBERED = 16  # passes
_PATIENCE = 3  # steps of shorter batches, after which the placement is measured again


class Demand(NamedTuple):
    """What is known of a pass's need for memory before it runs."""

    trains: bool
    kind: tuple[object, ...]
    sizes: tuple[int, ...]
    """The dimensions of its inputs."""
    elements: int
    used: int
    """The device's bytes at its start."""

    @staticmethod
    def of(module: torch.nn.Module, inputs: Sequence[torch.Tensor], used: int) -> "Demand":
        trained = sum(parameter.requires_grad for parameter in module.parameters())
        inputs = [each for each in inputs if not each.is_nested]
        kind = id(module), module.training, trained, *((each.dtype, each.dim()) for each in inputs)
        sizes = tuple(size for each in inputs for size in each.shape)
        return Demand(torch.is_grad_enabled(), kind, sizes, sum(each.numel() for each in inputs), used)

    def is_within(self, other: "Demand", slack: int) -> bool:
        if (self.trains, self.kind) != (other.trains, other.kind) or not self.sizes or self.used > other.used + slack:
            return False
        return all(mine <= theirs for mine, theirs in zip(self.sizes, other.sizes, strict=True))


@functools.cache
def sizes_by_values(op: Any) -> bool:
    """Whether an operator's values decide how large its result is, or else where a router sends each token."""
    if private.name_of(op) in ("topk", "sort"):
        return True
    return op is not torch.ops.aten.index.Tensor and torch.Tag.dynamic_output_shape in getattr(op, "tags", ())


class Calm:
    """A pass has fitted once its backward has too, which is certain only at the step.

    That says little of the next pass if the need hangs on values, as with a router or with dropped layers.
    """

    def __init__(self) -> None:
        self._fitted = deque[Demand](maxlen=_REMEMBERED)
        self._open = deque[Demand](maxlen=_REMEMBERED)
        self._has_trusted = False  # the last pass
        self.is_erratic = False
        """Whether passes of the same sizes may need different amounts."""

    def is_known_to_fit(self, demand: Demand, slack: int, could_double: Callable[[], bool]) -> bool:
        has_fitted = any(demand.is_within(each, slack) for each in self._fitted)
        self._has_trusted = has_fitted and (not self.is_erratic or could_double())
        return self._has_trusted

    def watch(self, demand: Demand) -> None:
        self._open.append(demand)

    def settle(self, only_evaluations: bool = False) -> None:
        """The passes that were watched are over, and none was short of room."""
        still_open = [each for each in self._open if each.trains and only_evaluations]
        self._fitted += [each for each in self._open if each not in still_open]
        self._open = deque(still_open, _REMEMBERED)

    def doubt(self) -> None:
        """A tensor was deferred, so nothing shows that these passes would have fitted with it made."""
        self._open.clear()

    def fall_short(self) -> None:
        self.is_erratic |= self._has_trusted
        self.forget()

    def forget(self) -> None:
        self._fitted.clear()
        self._open.clear()


class Lengths:
    """Tells when batches have stayed much shorter than the longest, for which the device was cleared."""

    def __init__(self) -> None:
        self._longest = self._this_step = self._shorter_steps = 0
        self._patience = _PATIENCE

    def note(self, elements: int) -> None:
        self._this_step = max(self._this_step, elements)

    def have_risen(self) -> bool:
        """Whether this step has had a longer batch than any step before it."""
        return self._this_step > self._longest

    def have_fallen(self) -> bool:
        """Call it once for each step."""
        length, self._this_step = self._this_step, 0
        self._shorter_steps = self._shorter_steps + 1 if 0 < 3 * length <= 2 * self._longest else 0
        self._longest = max(self._longest, length)
        if self._shorter_steps < self._patience:
            return False
        self._longest, self._shorter_steps = length, 0
        self._patience *= 2  # lengths that keep changing must not keep weights moving
        return True
