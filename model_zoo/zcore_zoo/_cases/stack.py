"""The model and the loops that most cases start from."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zcore_zoo._case import Case
from zcore_zoo._trainers import Trainer


def block() -> nn.Module:
    return nn.Sequential(nn.Linear(7, 13), nn.Tanh(), nn.Linear(13, 7))


class Route:
    """Keeps a case's method out of copies of its model."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method = method

    def __deepcopy__(self, memo: object) -> "Route":
        return self


class Net(nn.Module):
    """Three blocks and a head; `route` is the forward pass."""

    def __init__(self, route: Callable[..., Any], make_block: Callable[[], nn.Module] = block, **extras: Any) -> None:
        super().__init__()
        self.route = Route(route)
        self.blocks: Any = nn.ModuleList(make_block() for _ in range(3))
        self.head = nn.Linear(7, 3)
        for name, extra in extras.items():
            setattr(self, name, extra)

    def forward(self, x: Tensor) -> Any:
        return self.route.method(self, x)

    def encode(self, x: Tensor) -> Tensor:
        return self.blocks[0](x).to(self.head.weight.dtype) @ self.head.weight.T


class Stack(Case):
    """The base of most cases: a few blocks and a head, with a `route` through them to override."""

    now = 0
    """The current step, for routes that depend on it."""

    def route(self, net: Any, x: Tensor) -> Any:
        for layer in net.blocks:
            x = layer(x)
        return net.head(x)

    def model(self) -> Any:
        return Net(self.route)

    def loss(self, model: Any, step: int) -> Tensor:
        self.now = step
        return super().loss(model, step)


class AfterStep(Stack):
    """The base of cases that do something `after` each step, without gradients."""

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        super().step(trainer, step)
        self.now = step
        with torch.no_grad():
            return self.after(trainer.model)

    def after(self, model: Any) -> Any:
        raise NotImplementedError


class BeforeStep(Stack):
    """The base of cases that do something `before` each step, once the gradients are there."""

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        trainer.backward(self.loss(trainer.model, step))
        value = self.before(trainer)
        trainer.step()
        return value

    def before(self, trainer: Trainer) -> Any:
        raise NotImplementedError
