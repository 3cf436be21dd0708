"""What a paged tensor asks of its engine."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from zcore._runtime.storage.sources import Source
from zcore._runtime.storage.stores import GradientStore, Store
from zcore._runtime.storage.units import Weight
from zcore._torch.operators import Operator

Arguments = Sequence[Any]
Keywords = dict[str, Any]


class Backing(Protocol):
    """Every paged tensor holds its engine's, which keeps that engine working. It is `EngineBacking`."""

    @property
    def is_lossy(self) -> bool:
        """Whether the sharding strategy gathers values only roughly."""

    @property
    def is_closed(self) -> bool: ...

    def in_pass(self) -> bool:
        """Whether this thread is in a forward or a backward."""

    def read(self, source: Source, /) -> torch.Tensor:
        """Page a source in. The result is its resident memory, flat, and is only to be read."""

    def expose_address(self, source: Source, /) -> None:
        """Likewise, for code that will read the memory without going through an operator."""

    def exact_copy(self, store: Store, device: torch.device | None = None, /) -> torch.Tensor:
        """A store's values in fresh flat memory, never by way of a lossy strategy."""

    def write(
        self, targets: list[torch.Tensor], op: Operator, run: Callable[..., Any], args: Arguments, kwargs: Keywords, /
    ) -> Any:
        """Run an operator that writes to `targets`, of which some are paged."""

    def assign_data(self, tensor: Any, value: torch.Tensor, /) -> None:
        """`tensor.data = value`."""

    def read_gradient(self, weight: Weight, /) -> torch.Tensor | None:
        """`parameter.grad`."""

    def assign_gradient(self, weight: Weight, value: torch.Tensor | None, /) -> None:
        """`parameter.grad = value`."""

    def add_gradient(self, weight: Weight, gradient: torch.Tensor | None = None, /) -> None:
        """Autograd has computed a gradient: this one, or else the one in its own `.grad` field."""

    def norms_of_gradients(self, stores: Sequence[GradientStore], order: float, /) -> torch.Tensor | None:
        """From their shards, if the other ranks take part."""

    def scale_gradients(self, stores: Sequence[GradientStore], factor: float, /, checks: bool) -> torch.Tensor | None:
        """Multiply them. If it `checks`, it returns whether they were all finite."""

    def copied(self, parameter: torch.nn.Parameter, /) -> None:
        """This plain parameter is a deep copy of a paged one."""

    def warn_once(self, topic: object, message: str, /) -> None: ...
