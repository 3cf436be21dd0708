"""A model together with a training loop."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import torch

if TYPE_CHECKING:
    from zcore_zoo._trainers import Trainer


class Case:
    """An ordinary loop. A subclass overrides what makes it awkward. Each rank has an instance of its own."""

    steps = 3
    backwards = 1
    """Backward passes in a step."""
    clip: float | None = None
    may_refuse = False
    """Whether a ZcoreError on every rank is a right answer too."""
    tags: ClassVar[tuple[str, ...]] = ()
    """For `get_sub_registry`. "cpu_only" and "fp32_only" say where plain PyTorch can run it."""
    requires: ClassVar[tuple[str, ...]] = ()
    """Modules that it imports."""

    def __init__(self, rank: int = 0, device: torch.device | str = "cpu") -> None:
        self.device, self.rank = torch.device(device), rank
        """`rank` is the engine's `data_rank`, so ranks that share a batch have the same data and route."""
        self.random = torch.Generator().manual_seed(100 + rank)

    def model(self) -> torch.nn.Module:
        raise NotImplementedError

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        # Adam hides a wrongly scaled gradient; SGD does not.
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.1)

    def data(self) -> Any:
        """The model's input, on the host: a tensor, a tuple of arguments or a dict of keywords."""
        return torch.randn(5, 7, generator=self.random)

    def criterion(self, output: Any) -> torch.Tensor:
        return output.float().square().mean()

    def batch(self) -> Any:
        """The next input, on the device."""
        data = self.data()
        if isinstance(data, Mapping):
            return {key: self._moved(value) for key, value in data.items()}
        return tuple(map(self._moved, data)) if isinstance(data, tuple) else self._moved(data)

    def loss(self, model: Any, step: int) -> torch.Tensor:
        batch = self.batch()
        if isinstance(batch, Mapping):
            return self.criterion(model(**batch))
        return self.criterion(model(*batch) if isinstance(batch, tuple) else model(batch))

    def step(self, trainer: "Trainer", step: int) -> torch.Tensor | None:
        """Take one step. A tensor that this returns is compared too."""
        for _ in range(self.backwards):
            loss = self.loss(trainer.model, step)
            trainer.backward(loss)
        if self.clip:
            trainer.clip(self.clip)
        trainer.step()
        return loss

    def _moved(self, value: Any) -> Any:
        return value.to(self.device) if isinstance(value, torch.Tensor) else value
