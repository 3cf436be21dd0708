"""A model of the kit's own, which every strategy trains whichever of the zoo's entries are chosen."""

import itertools
from typing import Any

import torch
from torch import nn

from zcore_zoo._case import Case


class ManyUnits(Case):
    """With `unit_size=0` each layer is a unit. Some are equal, one is frozen, one is tied, and no size divides well."""

    backwards = 2
    clip = 0.05

    def model(self) -> nn.Module:
        widths = [7, 61, 61, 61, 61, 61, 13]
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
        layers[2].requires_grad_(False)
        layers[4].weight = layers[1].weight
        return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


class ManyUnitsTwice(ManyUnits):
    """A second model is prepared after the first step."""

    def step(self, trainer: Any, step: int) -> torch.Tensor | None:
        if step == 1:
            torch.manual_seed(0)
            self.other, self.other_optimizer = trainer.add(self.model, self.optimizer)
        if step >= 1:
            trainer.backward(self.loss(self.other, step))
            trainer.step(optimizer=self.other_optimizer)
        return super().step(trainer, step)
