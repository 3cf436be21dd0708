"""transformers' own optimizer."""

import torch

import zcore


class Adafactor(zcore.OptimizerRules):
    """It factors each matrix's state by rows and columns."""

    def update(self, optimizer: torch.optim.Optimizer) -> str | None:
        cls = type(optimizer)
        return "per_tensor" if (cls.__module__, cls.__name__) == ("transformers.optimization", "Adafactor") else None
