"""A layer's experts, stacked along the first dimension of its parameters as transformers stacks them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from zcore_moe_ep import _tokens
from zcore_moe_ep._grouped import Runs, grouped_linear

Activation = Callable[[torch.Tensor], torch.Tensor]
_MARK = "_zcore_moe"


def is_moe_tensor(tensor: torch.Tensor) -> bool:
    """Whether a parameter holds experts: an `MoE`'s, or a transformers model's under the topology "expert"."""
    return getattr(tensor, _MARK, False)


def mark(parameter: torch.Tensor) -> None:
    setattr(parameter, _MARK, True)


class Experts(nn.Module):
    """The matrices of all experts, stacked along their first dimension."""

    def __init__(self, count: int, hidden: int, inner: int, gated: bool, activation: Activation, **factory: Any):
        super().__init__()
        self.num_experts, self.gated, self.activation = count, gated, activation
        first = "gate_up_proj" if gated else "up_proj"
        for name, shape in ((first, (inner * (1 + gated), hidden)), ("down_proj", (hidden, inner))):
            self.register_parameter(name, nn.Parameter(_as_linear(torch.empty(count, *shape, **factory))))

    def reset_parameters(self) -> None:
        for parameter in self.parameters(recurse=False):
            _as_linear(parameter)

    @torch.compiler.disable  # its shapes depend on the tokens
    def forward(self, tokens: torch.Tensor, choices: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        counts = _tokens.count(choices, self.num_experts)
        runs = Runs(counts.tolist(), counts)
        rows, order = _tokens.sort(tokens, choices, sum(runs.lengths))
        return _tokens.combine(self._compute(rows, runs), order, weights)

    def _compute(self, rows: torch.Tensor, runs: Runs) -> torch.Tensor:
        first, second = (getattr(self, name) for name in ("gate_up_proj" if self.gated else "up_proj", "down_proj"))
        inner = grouped_linear(rows, first, runs)
        if self.gated:
            gate, up = inner.chunk(2, dim=1)
            return grouped_linear(self.activation(gate) * up, second, runs)
        return grouped_linear(self.activation(inner), second, runs)

    # torch makes new Parameters, without their attributes, in all of these.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._mark()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark()

    def _apply(self, *args: Any, **kwargs: Any) -> "Experts":
        super()._apply(*args, **kwargs)
        self._mark()
        return self

    def _mark(self) -> None:
        for parameter in self.parameters(recurse=False):
            mark(parameter)


def _as_linear(weights: torch.Tensor) -> torch.Tensor:
    bound = weights.shape[-1] ** -0.5
    return nn.init.uniform_(weights, -bound, bound)
