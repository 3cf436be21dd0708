"""torch.autograd and torch.func beyond one backward."""

import functools
from typing import Any

import torch
import torch.autograd.forward_ad as forward_ad
from torch import Tensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from zcore_zoo._cases.stack import AfterStep, Net, Stack
from zcore_zoo._trainers import Trainer


class StaleGraphIsAnError(Stack):
    """A backward through weights that a step has changed since must raise."""

    tags = ("fp32_only",)

    def step(self, trainer: Trainer, step: int) -> Tensor | None:
        stale = self.loss(trainer.model, step)
        super().step(trainer, step)
        try:
            trainer.backward(stale)
        except RuntimeError:
            trainer.optimizer.zero_grad()
            return torch.tensor(1)
        return None


class GradientPenalty(Stack):
    """The loss holds a gradient, so backward runs twice over each weight."""

    def loss(self, model: Any, step: int) -> Tensor:
        x = self.batch().requires_grad_()
        y = model(x)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return self.criterion(y) + self.criterion(slope)


class MetaLearning(Stack):
    """The loss is taken after one differentiable step on this rank's own gradient."""

    def loss(self, model: Any, step: int) -> Tensor:
        named = dict(model.named_parameters())
        slopes = torch.autograd.grad(super().loss(model, step), list(named.values()), create_graph=True)
        adapted = {name: p - 0.1 * slope for (name, p), slope in zip(named.items(), slopes, strict=True)}
        return self.criterion(torch.func.functional_call(model, adapted, (self.batch(),)))


class BackwardForSomeInputs(Stack):
    """Each backward is limited to one block's parameters."""

    def step(self, trainer: Trainer, step: int) -> None:
        trainer.backward(self.loss(trainer.model, step), inputs=list(trainer.model.blocks[step % 3].parameters()))
        trainer.step()


class HooksInBackward(Stack):
    """A module's backward hook reads a weight."""

    def model(self) -> Net:
        net = Net(self.route)
        self.seen: list[Tensor] = []
        net.blocks[1].register_full_backward_hook(lambda module, *_: self.seen.append(module[0].weight.detach().sum()))
        net.head.weight.register_post_accumulate_grad_hook(lambda p: self.seen.append(p.detach().sum()))
        return net

    def step(self, trainer: Trainer, step: int) -> Tensor:
        super().step(trainer, step)
        return torch.stack(self.seen)


class SavedOnTheHost(Stack):
    """Autograd's saved tensors, weights among them, are moved to the host."""

    def loss(self, model: Any, step: int) -> Tensor:
        with torch.autograd.graph.save_on_cpu():
            return super().loss(model, step)


class SelectivelyCheckpointed(Stack):
    """Checkpointing keeps the products and recomputes the rest."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
        for layer in net.blocks:
            x = checkpoint(layer, x, use_reentrant=False, context_fn=contexts)
        return net.head(x)


class ForwardMode(AfterStep):
    """Forward-mode differentiation runs between steps."""

    def after(self, model: Any) -> Any:
        x = self.batch()
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


class FunctionTransforms(AfterStep):
    """`torch.func` runs the model between steps."""

    def after(self, model: Any) -> Tensor:
        def loss(weights: dict[str, Tensor], x: Tensor) -> Tensor:
            return self.criterion(torch.func.functional_call(model, weights, (x,)))

        weights = {name: p.detach() for name, p in model.named_parameters()}
        per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(weights, self.batch())
        jacobian = torch.func.jacrev(model)(self.batch()[0])
        return per_sample["head.weight"] + jacobian
