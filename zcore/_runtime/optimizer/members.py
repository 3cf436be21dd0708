"""An optimizer's parameters, as the engine knows them."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from zcore._kernel.errors import ZcoreError
from zcore._runtime.storage.units import Inventory, Weight
from zcore._runtime.tensor.paged import weight_of


@attrs.define(eq=False)
class Member:
    """One parameter of an optimizer."""

    parameter: torch.Tensor
    options: dict[str, Any]
    weight: Weight


@attrs.define(eq=False)
class Members:
    """They are looked up afresh each time, since the user may add a group at any step."""

    optimizer: torch.optim.Optimizer
    index: int
    """Among the engine's optimizers, and the same on all ranks."""
    _inventory: Inventory
    _warn: Callable[[object, str], None]

    @property
    def name(self) -> str:
        return f"optimizer {self.index}"

    def parameters(self) -> list[torch.Tensor]:
        """All, in the order of a state dict."""
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def all(self, strict: bool = False) -> list[Member]:
        """Those that this engine has prepared. If `strict`, any other that has a gradient is an error."""
        members = []
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                weight = weight_of(parameter)
                if weight is not None and self._inventory.owns(weight.unit):
                    members.append(Member(parameter, group, weight))
                elif strict and parameter.grad is not None:
                    raise ZcoreError(
                        f"{type(self.optimizer).__name__} has a parameter of shape {list(parameter.shape)} that this "
                        "engine has not prepared, so its gradient is not averaged over the ranks. Put it in a module, "
                        "such as nn.ParameterList, and pass that to engine.prepare."
                    )
        return members

    def warn_of_lost_updates(self, weights: Sequence[Weight]) -> None:
        coarse = [weight for weight in weights if weight.exact_dtype.itemsize == 2 and weight.grad is not None]
        if coarse:
            dtype = coarse[0].exact_dtype
            self._warn(
                "no master",
                f"{type(self.optimizer).__name__} steps {coarse[0].name} and {len(coarse) - 1} more weights in {dtype} "
                "with no fp32 master, so an update that is small beside its weight rounds to nothing. Launch with "
                f'precision="{"bf16" if dtype is torch.bfloat16 else "fp16"}", or load the model in fp32.',
            )
