"""Small models, each with one structure that sharding must get right."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zcore_zoo._models.checkpointing import register_both
from zcore_zoo._registry import ModelZoo


class SimpleNet(nn.Module):
    """An embedding, and linear layers with norms."""

    def __init__(self, width: int = 8) -> None:
        super().__init__()
        self.embedding = nn.Embedding(20, 4)
        self.first = nn.Sequential(nn.Linear(4, width), nn.LayerNorm(width))
        self.second = nn.Sequential(nn.Linear(width, 4), nn.LayerNorm(4))
        self.classifier = nn.Linear(4, 5)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.classifier(self.second(self.first(self.embedding(tokens)).tanh()))


class CustomSimpleNet(SimpleNet):
    """No size divides by 2 or 3, and the classifier shares the embedding's weight."""

    def __init__(self) -> None:
        super().__init__(width=7)
        self.classifier = nn.Linear(4, 20, bias=False)
        self.classifier.weight = self.embedding.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, tokens: Tensor) -> Tensor:
        return super().forward(tokens) * self.temperature


class Borrower(nn.Module):
    """A module that computes with a weight that it is passed."""

    def __init__(self) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(5))

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(x, weight, self.bias).tanh()


class NestedModel(nn.Module):
    """One module is handed another's weight."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 5), Borrower(), nn.Linear(5, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.first(self.second(self.first(x), self.first.weight)))


class RepeatedComputedLayers(nn.Module):
    """Its layers run more than once in a pass."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.last = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 2)

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.first, self.second, self.first, self.second):
            x = layer(x).tanh()
        return self.last(x)


class HangingParamModel(nn.Module):
    """A weight that belongs to no leaf module is used between two that do."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(5, 8)
        self.weight = nn.Parameter(torch.randn(8, 8) / 3)
        self.second = nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(F.linear(self.first(x), self.weight))


def _tokens() -> dict[str, Tensor]:
    return {"tokens": torch.randint(20, (16,))}


def _vectors() -> dict[str, Tensor]:
    return {"x": torch.randn(16, 5)}


def _loss(logits: Tensor) -> Tensor:
    labels = torch.arange(len(logits), device=logits.device) % logits.shape[1]
    return F.cross_entropy(logits.float(), labels)


def _blocks(model: Any) -> list[nn.Module]:
    return [model.first, model.second]


def register(zoo: ModelZoo) -> None:
    for name, model, data in (
        ("simple_net", SimpleNet, _tokens),
        ("custom_simple_net", CustomSimpleNet, _tokens),
        ("nested_model", NestedModel, _vectors),
        ("repeated_computed_layers", RepeatedComputedLayers, _vectors),
        ("hanging_param_model", HangingParamModel, _vectors),
    ):
        register_both(zoo, name, model, data, _loss, _blocks, ["small"])
