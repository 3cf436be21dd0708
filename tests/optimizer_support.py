"""An optimizer that holds one object of each kind. The checkpoint of format 2 names its classes by this module."""

import enum
import types
from typing import NamedTuple

import torch


class Norm(enum.IntEnum):
    PLAIN = 0
    SPECTRAL = 1


class Side(enum.Flag):
    LEFT = 1
    RIGHT = 2


class Rates(NamedTuple):
    fast: float
    slow: torch.Tensor


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


class Projector:
    __slots__ = ("__dict__", "matrix")
    made = 0

    def __init__(self, gradient):
        Projector.made += 1
        self.matrix, self.notes, self.itself = gradient.abs().sum(0), types.SimpleNamespace(calls=0), self

    def __setstate__(self, state):
        raise AssertionError("A load must not run this.")


class Collector(torch.optim.Optimizer):
    """Its update depends on one object of each kind."""

    def __init__(self, model):
        options = {"norm": Norm.SPECTRAL, "sides": Side.LEFT | Side.RIGHT, "rates": Rates(0.1, torch.tensor(0.01))}
        super().__init__(model.parameters(), options)

    def load_state_dict(self, state_dict):
        """torch's own would copy the objects, which runs their code, and cannot copy a generator."""
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            self.state.update(
                {p: state_dict["state"].get(n, {}) for p, n in zip(group["params"], saved["params"], strict=True)}
            )
            group.update(saved, params=group["params"])

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert (group["norm"], group["sides"]) == (Norm.SPECTRAL, Side.LEFT | Side.RIGHT)
            for parameter in group["params"]:
                state, gradient = self.state[parameter], parameter.grad + 0
                if not state:
                    state.update(projector=Projector(gradient), total=torch.zeros(gradient.shape).as_subclass(Tagged))
                    state["total"].weight, state["random"] = 0.5, torch.Generator().manual_seed(0)
                projector, total = state["projector"].itself, state["total"]
                projector.notes.calls += 1
                total.add_(gradient * projector.matrix, alpha=total.weight / projector.notes.calls)
                noise = torch.randn(gradient.shape, generator=state["random"])
                parameter.sub_(group["rates"].fast * total.as_subclass(torch.Tensor) + group["rates"].slow * noise)
