"""Training loops beyond forward, backward and step."""

import copy
import io
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zcore_zoo._cases.stack import AfterStep, BeforeStep, Net, Stack
from zcore_zoo._trainers import Trainer


class Recomputed(Stack):
    """Each block is checkpointed."""

    reentrant = False

    def model(self) -> Net:
        net = Net(self.route)
        net.blocks[1][0].requires_grad_(False)
        return net

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = x.requires_grad_()
        for index in (0, 1, 0, 2):
            x = checkpoint(net.blocks[index], x, use_reentrant=self.reentrant)
        return net.head(x)


class RecomputedReentrant(Recomputed):
    """Each checkpointed block runs a backward of its own."""

    reentrant = True


class AccumulateAndClip(Stack):
    """Three micro-batches make a step, which is clipped."""

    backwards = 3
    clip = 0.05


class MicroBatchesDifferByRank(Stack):
    """Each rank has another number of micro-batches."""

    clip = 0.5

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        for _ in range(2 * self.rank):
            trainer.backward(self.loss(trainer.model, step), alone=True)
        return super().step(trainer, step)


class BarrierAfterUnequalMicroBatches(Stack):
    """Ranks with fewer micro-batches wait in a barrier."""

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        for _ in range(1 + self.rank):
            trainer.backward(self.loss(trainer.model, step), alone=True)
        dist.barrier()
        return super().step(trainer, step)


class StockClip(BeforeStep):
    """torch's own `clip_grad_norm_`."""

    def before(self, trainer: Trainer) -> Tensor:
        return nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.05)


class SeveralForwards(Stack):
    """Forward passes with and without gradients lead to one backward."""

    def loss(self, model: Any, step: int) -> Tensor:
        first = model(self.batch())
        with torch.no_grad():
            target = model(self.batch())
        model(self.batch())
        return self.criterion(first - target) + self.criterion(model(self.batch()))


class RetainedGraph(Stack):
    """One forward pass has two backwards."""

    def step(self, trainer: Trainer, step: int) -> None:
        y = trainer.model(self.batch())
        trainer.backward(self.criterion(y), retain_graph=True)
        trainer.backward(y.sin().mean())
        trainer.step()


class WeightPenalty(Stack):
    """The loss reads every weight outside the model."""

    def loss(self, model: Any, step: int) -> Tensor:
        return super().loss(model, step) + 0.1 * sum(p.square().sum() for p in model.parameters())


class MethodOtherThanForward(Stack):
    """The loop calls a method of the model that no hook sees."""

    def loss(self, model: Any, step: int) -> Tensor:
        return self.criterion(model.encode(self.batch().to(model.head.weight.dtype)))


class DiscardedBatch(Stack):
    """A gradient is cleared without a step."""

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        trainer.backward(self.loss(trainer.model, step) * 50)
        (trainer.model if step == 1 else trainer.optimizer).zero_grad()
        return super().step(trainer, step)


class GradientsZeroedNotDropped(Stack):
    """An unused block has gradients of zeros, and so still steps."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        return net.head(net.blocks[self.now % 3](x))

    def step(self, trainer: Trainer, step: int) -> None:
        loss = self.loss(trainer.model, step)
        trainer.optimizer.zero_grad(set_to_none=step == 4)
        trainer.backward(loss)
        trainer.step(zero_grad=False)


class ErrorInForward(Stack):
    """One forward pass raises, and training goes on."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = net.blocks[0](x)
        return net.head(net.blocks[2](net.blocks[1](x[:, :3] if self.now == 1 else x)))

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        try:
            return super().step(trainer, step)
        except RuntimeError:
            trainer.optimizer.zero_grad()
            return torch.tensor(-1)


class ErrorInBackward(ErrorInForward):
    """One backward raises, and training goes on."""

    tags = ("activation_hooks",)

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = net.blocks[0](x)
        if self.now == 1:
            x.register_hook(lambda gradient: gradient @ gradient)
        return net.head(net.blocks[2](net.blocks[1](x)))


class EvalBeforeEachStep(Stack):
    """The model runs in inference mode between steps."""

    def step(self, trainer: Trainer, step: int) -> Tensor:
        trainer.model.eval()
        with torch.inference_mode():
            score = trainer.model(self.batch())
        trainer.model.train()
        super().step(trainer, step)
        return score


class SavedByRankZero(AfterStep):
    """Rank 0 alone takes a state dict."""

    def after(self, model: Any) -> Tensor | None:
        file = io.BytesIO()
        if self.rank == 0:
            torch.save(model.state_dict(), file)
        dist.barrier()
        return torch.load(io.BytesIO(file.getvalue()))["head.weight"] if self.rank == 0 else None


class EvaluatedByRankZero(AfterStep):
    """Rank 0 alone runs the model, while the others wait in a barrier."""

    def after(self, model: Any) -> Tensor | None:
        score = model(self.batch()) if self.rank == 0 else None
        dist.barrier()
        return score


class GradientLoggedByRankZero(BeforeStep):
    """Rank 0 alone reads a gradient, while the others wait in a barrier."""

    def before(self, trainer: Trainer) -> Tensor | None:
        norm = trainer.model.head.weight.grad.norm() if self.rank == 0 else None
        dist.barrier()
        return norm


class GradientLoggedBeforeTheLoss(BeforeStep):
    """On NCCL, the other ranks' hosts run on past the collective, and stop only where they need its value."""

    def before(self, trainer: Trainer) -> Tensor:
        total = torch.ones(1, device=self.device)
        if self.rank == 0:
            total += float(trainer.model.head.weight.grad.norm())
        dist.all_reduce(total)
        return torch.tensor(float(total))


class UnfrozenLater(Stack):
    """A frozen block joins the optimizer during training."""

    def model(self) -> Net:
        net = Net(self.route)
        net.blocks[1].requires_grad_(False)
        return net

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05, momentum=0.9)

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        if step == 1:
            trainer.model.head.requires_grad_(False)
            trainer.optimizer.add_param_group({"params": trainer.model.blocks[1].requires_grad_().parameters()})
        return super().step(trainer, step)


class RolledBack(Stack):
    """The model and the optimizer go back to earlier state dicts."""

    steps = 4
    tags = ("fp32_only",)

    def optimizer(self, model: Any) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        if step == 1:
            self.saved = copy.deepcopy((trainer.model.state_dict(), trainer.optimizer.state_dict()))
        if step == 3:
            trainer.model.load_state_dict(self.saved[0])
            trainer.optimizer.load_state_dict(self.saved[1])
        return super().step(trainer, step)


class TwoModels(Stack):
    """A generator and a critic, each with its optimizer."""

    def step(self, trainer: Trainer, step: int) -> Tensor:
        if step == 0:
            self.critic, self.other = trainer.add(
                lambda: nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)), self.optimizer
            )
        fake = trainer.model(self.batch())
        self.other.zero_grad()
        trainer.backward((self.critic(fake.detach()) - self.critic(self.batch()[:, :3])).float().mean() / 4)
        trainer.step(optimizer=self.other)
        loss = self.criterion(self.critic(fake) - 1)
        trainer.backward(loss)
        trainer.step()
        return loss
