"""This plugin's entries in the model zoo."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zcore_moe_ep._layer import MoE, router_loss

_WIDTH = 7
_LAYERS: dict[str, dict[str, Any]] = {
    "moe_net": {},
    "moe_net_with_drops": {"top_k": 1, "gated": False, "capacity_factor": 1.0, "router_noise": 0.3},
}


class MoeNet(nn.Module):
    """A small model with MoE layers, for the zoo."""

    def __init__(self, checkpointed: bool, **options: Any) -> None:
        super().__init__()
        self.checkpointed = checkpointed
        self.first, self.last = nn.Linear(_WIDTH, _WIDTH), nn.Linear(_WIDTH, 3)
        self.layers = nn.ModuleList(MoE(_WIDTH, 5, 12, **options) for _ in range(2))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = x + (checkpoint(layer, x, use_reentrant=False) if self.checkpointed else layer(x))
        return self.last(x).float().square().mean() + router_loss(self, balance=0.1, z=0.01)


def _data() -> dict[str, torch.Tensor]:
    return {"x": torch.randn(2, int(torch.randint(3, 9, ())), _WIDTH)}


def register(zoo: Any) -> None:
    for name, options in _LAYERS.items():
        for suffix in ("", "checkpointed"):
            model = functools.partial(MoeNet, bool(suffix), **options)
            tags = filter(None, ["moe", suffix])
            zoo.register("_".join(filter(None, [name, suffix])), model, _data, torch.sum, tags=tags)
