"""Optimizers of each kind, and what is done with them."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zcore_zoo._cases.routes import OrderChangesByStep
from zcore_zoo._cases.stack import Stack
from zcore_zoo._trainers import Trainer


class GroupsAndSchedule(Stack):
    """Parameter groups with options of their own, under a scheduler."""

    steps = 5

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        matrices = [p for p in model.parameters() if p.dim() == 2]
        others = [p for p in model.parameters() if p.dim() != 2]
        groups: Any = [{"params": []}, {"params": matrices, "weight_decay": 0.3}, {"params": others, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, eps=1e-3)
        self.schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02, 0.05], total_steps=9)
        return optimizer

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        loss = super().step(trainer, step)
        self.schedule.step()
        return loss


class AdamWithIdleSteps(OrderChangesByStep):
    """A parameter with no gradient must neither move nor count the step."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)


class Adafactor(Stack):
    """Its state is not element-wise."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.Adafactor(model.parameters(), lr=0.05)


class TwoOptimizers(Stack):
    """The second is made after prepare, and is never shown to the engine."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in model.parameters() if p.dim() == 2], lr=0.05, momentum=0.9)

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        if step == 0:
            self.other = torch.optim.Adam([p for p in trainer.model.parameters() if p.dim() != 2], lr=0.01, eps=1e-3)
        loss = super().step(trainer, step)
        trainer.step(optimizer=self.other)
        return loss


class _TrustRatio(torch.optim.Optimizer):
    """Not element-wise: the step depends on each whole tensor's norm."""

    zcore_update = "per_tensor"

    def __init__(self, params: Iterable[Tensor]) -> None:
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                if p.grad is not None:
                    p.sub_(p.grad * (group["lr"] / group["count"] * p.norm() / (p.grad.norm() + 1e-3)))


class _Undeclared(_TrustRatio):
    """A subclass does not inherit the declaration."""


class _Normalized(_TrustRatio):
    """Not even per tensor: the step depends on the norm of all gradients together."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        norm = torch.stack([p.grad.norm() for p in group["params"]]).norm()
        for p in group["params"]:
            p.sub_(p.grad * (group["lr"] / norm))


class DeclaredOptimizer(Stack):
    """A user's optimizer that says that it works tensor by tensor."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return _TrustRatio(model.parameters())


class OwnOptimizer(Stack):
    """A user's optimizer that says nothing, and so runs whole."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return _Undeclared(model.parameters())


class OptimizerAcrossTensors(Stack):
    """An optimizer that must see all gradients at once."""

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return _Normalized(model.parameters())


class Closure(Stack):
    """The step is given a closure that runs the model."""

    def step(self, trainer: Trainer, step: int) -> Tensor:
        def closure() -> Tensor:
            trainer.optimizer.zero_grad()
            loss = self.loss(trainer.model, step)
            trainer.backward(loss)
            return loss

        return trainer.step(closure)


class LineSearch(Stack):
    """The optimizer runs the model several times within a step."""

    steps = 2
    tags = ("fp32_only",)

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.LBFGS(model.parameters(), lr=0.5, max_iter=2, line_search_fn="strong_wolfe")

    def step(self, trainer: Trainer, step: int) -> Tensor:
        batch = self.batch()

        def closure() -> Tensor:
            trainer.optimizer.zero_grad()
            loss = self.criterion(trainer.model(batch))
            trainer.backward(loss)
            total = loss.detach().cpu().clone()
            dist.all_reduce(total)
            return total / dist.get_world_size()

        return trainer.step(closure)


class StateReadAndEdited(Stack):
    """The loop reads the optimizer's state, and writes to it."""

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        super().step(trainer, step)
        state, head = trainer.optimizer.state, trainer.model.head
        if head.weight not in state:  # fp16 has skipped every step so far
            return None
        state[head.weight]["momentum_buffer"][0].mul_(0.5)
        state[head.bias]["momentum_buffer"] = torch.ones_like(head.bias, dtype=torch.float32)
        del state[trainer.model.blocks[0][0].weight]
        return state[head.weight]["momentum_buffer"].sum(1)


class NoOptimizer(Stack):
    """The loop updates the weights by hand."""

    tags = ("fp32_only",)

    def step(self, trainer: Trainer, step: int) -> None:
        trainer.backward(self.loss(trainer.model, step))
        with torch.no_grad():
            for index, p in enumerate(trainer.model.parameters()):
                if index % 2:
                    p -= 0.1 * p.grad
                else:
                    p.data.add_(p.grad.data, alpha=-0.1)
                p.grad.zero_()
