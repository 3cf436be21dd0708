"""Models of the kit's own, which every strategy trains whichever of the zoo's entries are chosen."""

import itertools
from typing import Any

import torch
from torch import nn

from zcore_zoo._case import Case


class ManyUnits(Case):
    """With `unit_size=0` each layer is a unit. Some are equal, one is frozen, one is tied, and no size divides well."""

    backwards = 2

    def model(self) -> nn.Module:
        widths = [7, 61, 61, 61, 61, 61, 13]
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in itertools.pairwise(widths)]
        layers[2].requires_grad_(False)
        layers[4].weight = layers[1].weight
        return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))

    def step(self, trainer: Any, step: int) -> torch.Tensor | None:
        self.clip = 0.05 if step else None  # clipping hides a wrongly scaled gradient
        return super().step(trainer, step)


class Deep(Case):
    """So many layers that the few which are whole at once take little of a budget. The first is frozen."""

    def model(self) -> nn.Module:
        layers = [nn.Linear(64 if index else 7, 64).requires_grad_(index > 0) for index in range(24)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)  # or no gradient would reach the early ones
        return nn.Sequential(*(module for layer in layers for module in (layer, nn.Tanh())))


class LongBatch(Case):
    """Its activations are far larger than its weights, and its blocks draw random numbers and keep statistics."""

    _layers, _rows, _width = 12, 256, 32
    saved = _layers * 4 * _rows * _width * 4
    """About the bytes that a forward pass keeps for backward."""

    def model(self) -> nn.Module:
        def block(width: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1))

        return nn.Sequential(*(block(self._width) for _ in range(self._layers)))

    def data(self) -> torch.Tensor:
        return torch.randn(self._rows, self._width, generator=self.random)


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
