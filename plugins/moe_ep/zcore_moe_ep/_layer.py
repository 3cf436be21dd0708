"""The layer: a router in front of experts."""

import contextlib
import math
from fractions import Fraction
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import nn

from zcore import ZcoreError
from zcore_moe_ep import _tokens
from zcore_moe_ep import _torch_private as private
from zcore_moe_ep._experts import Activation, Experts


@attrs.define
class _Routing:
    """What the router found in the last forward pass."""

    balance_loss: torch.Tensor
    z_loss: torch.Tensor
    tokens_per_expert: torch.Tensor
    dropped: torch.Tensor
    with_grad: bool = False
    lost_its_graph: bool = False
    spent: list[None] = attrs.Factory(list)
    """Not empty once a backward has passed through it."""


class Router(nn.Linear):
    """Scores the experts for each token, in the tokens' dtype."""

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return F.linear(tokens, self.weight.to(tokens.dtype))


class MoE(nn.Module):
    """Sends each token, a vector along the last dimension, to its `top_k` experts, and sums their weighted outputs.

    The losses and statistics are those of the last call, on this rank's tokens.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int = 2,
        *,
        gated: bool = True,
        activation: Activation | None = None,
        capacity_factor: float | None = None,
        router_noise: float = 0.0,
        normalize: bool | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_experts": num_experts}
        for name, size in (sizes | {"top_k": top_k}).items():
            if isinstance(size, bool) or not isinstance(size, int) or size < 1:
                raise ZcoreError(f"MoE: {name}={size!r} is not valid. Give a whole number, 1 or more.")
        if top_k > num_experts:
            raise ZcoreError(f"MoE: top_k={top_k} is more than num_experts={num_experts}. Use 1 to {num_experts}.")
        if capacity_factor is not None and not (_is_amount(capacity_factor) and capacity_factor > 0):
            raise ZcoreError(f"MoE: capacity_factor={capacity_factor!r} is not valid. Give a positive number, or None.")
        if not _is_amount(router_noise):
            raise ZcoreError(f"MoE: router_noise={router_noise!r} is not valid. Give a number, 0 or more.")
        if activation is not None and (not callable(activation) or isinstance(activation, type)):
            raise ZcoreError(f"MoE: activation={activation!r} is not valid. Give a function, such as torch.relu.")
        self.hidden_size, self.num_experts, self.top_k = hidden_size, num_experts, top_k
        self.capacity_factor, self.router_noise = capacity_factor, router_noise
        self.normalize = top_k > 1 if normalize is None else normalize  # a lone weight of 1 would have no gradient
        factory: Any = {"device": device, "dtype": dtype}
        self.router = Router(hidden_size, num_experts, bias=False, **factory)
        activation = (F.silu if gated else F.gelu) if activation is None else activation
        self.experts = Experts(num_experts, hidden_size, intermediate_size, gated, activation, **factory)
        self._last: _Routing | None = None

    @property
    def balance_loss(self) -> torch.Tensor:
        """`num_experts` times the sum, over experts, of its share of the choices times its mean probability."""
        return self._routing(for_a_loss=True).balance_loss

    @property
    def z_loss(self) -> torch.Tensor:
        """The mean square of the log-sum-exp of the router's logits."""
        return self._routing(for_a_loss=True).z_loss

    @property
    def tokens_per_expert(self) -> torch.Tensor:
        """How many tokens chose each expert, dropped ones included."""
        return self._routing().tokens_per_expert

    @property
    def dropped(self) -> torch.Tensor:
        """How many choices were beyond their expert's capacity."""
        return self._routing().dropped

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if x.shape[-1:] != (self.hidden_size,):
            raise ZcoreError(f"MoE: the input is {list(x.shape)}, but must end in hidden_size={self.hidden_size}.")
        tokens = x.reshape(-1, self.hidden_size)
        return self.experts(tokens, *self._route(tokens)).view(x.shape)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, top_k={self.top_k}, capacity_factor={self.capacity_factor}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last": None}  # a graph cannot be copied

    def _route(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        kind, exact = tokens.device.type, torch.promote_types(tokens.dtype, torch.float32)
        with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else contextlib.nullcontext():
            clean = self.router(tokens.to(exact)).to(exact)
        logits = clean + self.router_noise * torch.randn_like(clean) if self.training and self.router_noise else clean
        probabilities = logits.softmax(-1)
        weights, choices = probabilities.topk(self.top_k)
        weights = weights / weights.sum(-1, keepdim=True) if self.normalize else weights
        counts, size = _tokens.count(choices, self.num_experts), max(len(tokens), 1)
        dropped = counts.new_zeros(())
        if self.capacity_factor is not None:
            capacity = math.ceil(Fraction(str(self.capacity_factor)) * choices.numel() / self.num_experts)
            choices = choices.masked_fill(_places_in_line(choices, counts) >= capacity, self.num_experts)
            dropped = (counts - capacity).clamp(min=0).sum()
        # A checkpoint's second run must save the same tensors, so it computes these too.
        balance = (counts * probabilities.sum(0)).sum() * (self.num_experts / (size * size * self.top_k))
        self._keep(clean, balance, clean.logsumexp(-1).square().sum() / size, counts, dropped)
        return choices, weights

    @torch.compiler.disable
    def _keep(self, logits: torch.Tensor, *figures: torch.Tensor) -> None:
        if not private.in_backward():
            grad, spent = torch.is_grad_enabled(), list[None]()
            lost = private.inside_a_function() or (not grad and self.training and self.router.weight.requires_grad)
            self._last = _Routing(*figures[:4], with_grad=grad, lost_its_graph=lost, spent=spent)  # type: ignore[misc,arg-type]
            if logits.requires_grad:
                logits.register_hook(lambda gradient: spent.append(None))

    def _routing(self, for_a_loss: bool = False) -> _Routing:
        if self._last is None:
            raise ZcoreError("An MoE has losses and statistics only after it has been called.")
        if for_a_loss and self._last.lost_its_graph and torch.is_grad_enabled():
            raise ZcoreError(
                "The last call of this MoE was under no_grad or a reentrant checkpoint, so its losses have no "
                "gradient. Take them before such a call, use use_reentrant=False, or read them under no_grad."
            )
        return self._last


def router_loss(model: nn.Module, balance: float = 0.01, z: float = 0.001) -> torch.Tensor:
    """The weighted sum of both losses, over the `MoE`s of a model. Add it to the loss of the same forward pass."""
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    if not layers:
        raise ZcoreError(f"{type(model).__name__} has no MoE layer. A transformers model returns its own aux_loss.")
    # A layer that this pass has skipped still has the losses of an earlier one.
    lasts = {layer: last for layer in layers if (last := layer._last) is not None}
    fresh = [layer for layer, last in lasts.items() if (last.with_grad and not last.spent) or last.lost_its_graph]
    layers = fresh or list(lasts) or layers
    return torch.stack([balance * layer.balance_loss + z * layer.z_loss for layer in layers]).sum()


def _places_in_line(choices: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """At each expert, every first choice comes before any second one, and earlier tokens before later ones."""
    experts, order = choices.T.flatten().sort(stable=True)
    places = torch.arange(len(order), device=order.device) - (counts.cumsum(0) - counts)[experts]
    return torch.empty_like(places).index_copy_(0, order, places).view(choices.T.shape).T


def _is_amount(value: object) -> bool:
    return not isinstance(value, bool) and isinstance(value, int | float) and 0 <= value < math.inf
