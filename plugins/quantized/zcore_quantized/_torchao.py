"""torchao's weights and its low-bit Adams. None of this needs torchao imported."""

from typing import Any

import torch

import zcore

_ADAMS = {f"{name}{bits}" for name in ("Adam", "AdamW") for bits in ("4bit", "8bit", "Fp8")} | {"_AdamW"}


class Weights(zcore.WeightFormat):
    """Any that follows torch's protocol for flattening a tensor subclass."""

    def inner_tensors(self, parameter: Any) -> dict[str, torch.Tensor] | None:
        if not hasattr(parameter, "__tensor_flatten__"):
            return None
        found: dict[str, torch.Tensor] = {}
        for name in parameter.__tensor_flatten__()[0]:
            nested = self.inner_tensors(tensor := getattr(parameter, name))
            found |= {name: tensor} if nested is None else {f"{name}.{key}": each for key, each in nested.items()}
        return found


class Optimizers(zcore.OptimizerRules):
    """Their blocks run over a whole tensor, so a shard would be rounded differently."""

    def update(self, optimizer: torch.optim.Optimizer) -> str | None:
        cls = type(optimizer)
        return "per_tensor" if cls.__module__.startswith("torchao.") and cls.__name__ in _ADAMS else None
