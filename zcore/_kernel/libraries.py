"""The hooks for other libraries' classes: quantized weights, and optimizers.

No setting names these plugins. Each is registered under a library's package, and is asked about that library's classes.
"""

import abc
import contextlib
from collections.abc import Mapping

import torch


class WeightFormat(abc.ABC):
    """Says which plain tensors a frozen weight is made of, such as its codes and their scales.

    The engine shards each of them in place, so the weight is whole again wherever they are gathered.
    """

    @abc.abstractmethod
    def inner_tensors(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor] | None:
        """By name: the very objects that it computes with, besides any memory of its own.

        None for a class that this format does not know, and for a weight that has yet to be quantized.
        """

    def adapt(self, module: torch.nn.Module, parameter: torch.Tensor, device: torch.device) -> None:  # noqa: B027
        """Make a weight and its layer ready to be sharded, and to run on a device. It may be called again later."""


class OptimizerRules(abc.ABC):
    """Says how a library's optimizers may be divided over the ranks."""

    @abc.abstractmethod
    def update(self, optimizer: torch.optim.Optimizer) -> str | None:
        """What its `zcore_update` would be. None for a class that these rules do not know."""

    def standing_in(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[torch.Tensor, torch.Tensor]
    ) -> contextlib.AbstractContextManager[None]:
        """Around each call of `step` in which other tensors take parameters' places. It maps each to its parameter."""
        return contextlib.nullcontext()
