"""Lightning's precision plugins, where the engine casts the weights, scales the loss and clips."""

import contextlib
from typing import Any

import torch
from lightning.fabric import plugins as fabric
from lightning.pytorch import LightningModule
from lightning.pytorch import plugins as trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning_utilities import apply_to_collection

from zcore import Engine, ZcoreError
from zcore_lightning._base import require_overridden

_ENGINES = {
    "32-true": "fp32",
    "bf16-mixed": "bf16-mixed",
    "16-mixed": "fp16-mixed",
    "bf16-true": "bf16",
    "16-true": "fp16",
}
"""The engine's precision for each of Lightning's."""
_STOCK = [
    getattr(plugins, name) for plugins in (fabric, trainer) for name in ("Precision", "MixedPrecision", "HalfPrecision")
]


def choose(engine: Engine, asked: Any) -> None:
    """`asked` is the plugin that Lightning has made of its argument `precision`."""
    if not isinstance(asked, EnginePrecision) and type(asked) not in _STOCK:
        raise ZcoreError(f"{type(asked).__name__} does not go with zcore. Give precision one of {', '.join(_ENGINES)}.")
    engine.prefer_precision(_ENGINES[asked.precision])


class EnginePrecision(fabric.Precision):  # type: ignore[misc]
    """For Fabric."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.precision = next(name for name, engines in _ENGINES.items() if engines == engine.precision)
        self._dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(engine.precision[:4], torch.float32)

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        """It covers the lines of a step that are outside any module, too."""
        if self.precision.endswith("-mixed"):
            return torch.autocast(self._engine.device.type, self._dtype, cache_enabled=False)
        return contextlib.nullcontext()

    def convert_input(self, data: Any) -> Any:
        return _cast(data, self._dtype) if self.precision in ("bf16-true", "16-true") else data

    def convert_output(self, data: Any) -> Any:
        return data if self._dtype is torch.float32 else _cast(data, torch.get_default_dtype())


class ScalingPrecision(EnginePrecision):
    """For Fabric in fp16. Where a plugin has this method, Fabric refuses a plain `loss.backward()`."""

    def backward(self, tensor: torch.Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        self._engine.backward(tensor, **_by_name(args), **kwargs)


class TrainerPrecision(EnginePrecision, trainer.Precision):  # type: ignore[misc]
    """For the Trainer."""

    def backward(self, tensor: torch.Tensor, model: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        if is_overridden("backward", model, LightningModule):
            model.backward(tensor, *args, **kwargs)
        else:
            self._engine.backward(tensor, **_by_name(args), **kwargs)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        self._engine.clip_grad_norm_(self.main_params(optimizer), clip_val)


def _by_name(args: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(("gradient", "retain_graph", "create_graph", "inputs"), args, strict=False))


def _cast(data: Any, dtype: torch.dtype) -> Any:
    return apply_to_collection(data, torch.Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each)


require_overridden(EnginePrecision, fabric.Precision)
require_overridden(TrainerPrecision, trainer.Precision)
