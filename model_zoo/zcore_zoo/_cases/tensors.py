"""What is done with a parameter, its `.data` and its `.grad`, as tensors."""

import copy
import ctypes
import io
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zcore_zoo._cases.stack import AfterStep, BeforeStep, Net, Stack, block
from zcore_zoo._trainers import Trainer

# Reading


class Inspected(AfterStep):
    """Weights are printed, formatted and pickled."""

    def after(self, model: Any) -> Tensor:
        weight = model.head.weight
        text = f"{model} {weight!r} {weight[0, 0]:.3f} {weight.detach()}"
        pickled = io.BytesIO()
        torch.save(weight, pickled)
        copies = [torch.tensor(weight.tolist()), torch.load(io.BytesIO(pickled.getvalue())), copy.deepcopy(weight)]
        return sum((each.cpu().float() for each in copies), torch.tensor(text.count("Parameter containing")))


class ReadThroughNumpyAndDlpack(AfterStep):
    """Weights are read by other libraries."""

    tags = ("cpu_only", "fp32_only")
    requires = ("numpy",)

    def after(self, model: Any) -> Tensor:
        weight = model.head.weight.detach()
        return torch.tensor(weight.numpy()) + torch.from_dlpack(weight)


class CopiesOutliveTheStep(Stack):
    """A clone from inside a pass must keep its values when the weight changes."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        self.inside = net.head.weight.detach().clone()
        return super().route(net, x)

    def step(self, trainer: Trainer, step: int) -> Tensor:
        weight = trainer.model.head.weight
        outside, alias = weight.detach().clone(), weight.detach()[1:]
        super().step(trainer, step)
        return torch.cat([outside, self.inside, alias])


class Autocast(Stack):
    """The user turns autocast on."""

    tags = ("fp32_only", "autocast")

    def loss(self, model: Any, step: int) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16):
            return super().loss(model, step)


class ViewedAsComplex(Stack):
    """A weight is viewed in another dtype."""

    tags = ("fp32_only",)

    def model(self) -> Net:
        return Net(self.route, pairs=nn.Parameter(torch.randn(3, 2)))

    def route(self, net: Any, x: Tensor) -> Tensor:
        return super().route(net, x) + torch.view_as_complex(net.pairs).abs()


def _read_through_pointer(tensor: Tensor) -> Tensor:
    values = torch.empty(tensor.shape, dtype=tensor.dtype)
    ctypes.memmove(values.data_ptr(), tensor.data_ptr(), values.nbytes)
    return values


class _NativeScale(torch.autograd.Function):
    """Stands for a Triton or C++ kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x * _read_through_pointer(weight)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        return grads[0] * _read_through_pointer(weight), (grads[0] * x).sum(0)


class RawPointer(Stack):
    """Weights are read through their addresses, as native code does."""

    tags = ("cpu_only",)

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer in net.blocks:
            x = _NativeScale.apply(layer(x), layer[2].bias)
        return net.head(x)


class _Residual(nn.Module):
    """A block with a skip connection."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = block()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.inner(x)


class CompiledBlocks(Stack):
    """Each block goes through `torch.compile`."""

    tags = ("cpu_only",)

    def model(self) -> Net:
        return Net(self.route, _Residual)

    def loss(self, model: Any, step: int) -> Tensor:
        if step == 0:
            torch.compiler.reset()
            model.blocks[0].compile(backend="aot_eager", fullgraph=True)
            model.blocks[1].forward = torch.compile(model.blocks[1].forward, backend="aot_eager", fullgraph=True)
            model.blocks[2] = torch.compile(model.blocks[2], backend="aot_eager", fullgraph=True)
        return super().loss(model, step)


# Writing


class WeightsEditedBetweenSteps(AfterStep):
    """Weights are changed in place, through views too."""

    tags = ("edits",)

    def after(self, model: Any) -> None:
        model.blocks[0][0].weight[0].zero_()
        for parameter in model.parameters():
            parameter.clamp_(-0.2, 0.2)


class WrittenInEveryWay(AfterStep):
    """Each kind of operator that writes to a tensor."""

    tags = ("edits",)

    def after(self, model: Any) -> None:
        first, second, third = (layer[0].weight for layer in model.blocks)
        first[first > 0.3] = 0.25
        first.T[1:3] *= 0.5
        first.index_fill_(1, torch.tensor([4], device=self.device), 0.125)
        torch.add(first, third, alpha=0.5, out=second)
        second.lerp_(first, 0.5).fill_diagonal_(0.1)
        third.addmm_(first, first[:7], alpha=0.25)
        torch._foreach_mul_(list(model.head.parameters()), 0.5)
        if _draws_as_fp32_does(first.dtype, self.device):  # a master is drawn in fp32
            torch.manual_seed(self.now)
            model.head.reset_parameters()


def _draws_as_fp32_does(dtype: torch.dtype, device: torch.device | str) -> bool:
    """On the CPU, torch 2.11 takes other random numbers for a narrow dtype."""

    def draw(dtype: torch.dtype) -> Tensor:
        torch.manual_seed(0)
        return torch.empty(8, dtype=dtype, device=device).uniform_()

    return torch.equal(draw(dtype), draw(torch.float32).to(dtype))


class DataAssigned(AfterStep):
    """Each parameter's `.data` is replaced."""

    tags = ("edits",)

    def after(self, model: Any) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.clamp(-0.1, 0.1)


class DataGivenAnotherLayout(AfterStep):
    """A weight's order in memory changes between steps."""

    def after(self, model: Any) -> None:
        weight = model.head.weight
        weight.data = weight.data.contiguous() if self.now % 2 else weight.data.T.contiguous().T


class DataSwappedAndRestored(AfterStep):
    """Other values stand in for the weights for a while, as an average's do."""

    def after(self, model: Any) -> Tensor:
        saved = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = parameter.data * 0.5
        score = model(self.batch())
        for parameter, old in zip(model.parameters(), saved, strict=True):
            parameter.data = old
        return score


class WeightsBroadcast(AfterStep):
    """The user's collective writes to a weight."""

    tags = ("cpu_only",)

    def after(self, model: Any) -> None:
        dist.broadcast(model.head.weight.data, 0)


class CastAfterPrepare(AfterStep):
    """The model is cast once it is sharded, which may be refused."""

    may_refuse = True
    tags = ("fp32_only",)

    def after(self, model: Any) -> None:
        model.to(torch.bfloat16).to(torch.float32)


class MovedToWhereItIs(AfterStep):
    """`model.to()` has nothing to do."""

    def after(self, model: Any) -> None:
        model.to(self.device).to(model.head.weight.dtype)


# Gradients


class GradientAssigned(BeforeStep):
    """Each parameter's `.grad` is replaced."""

    def before(self, trainer: Trainer) -> None:
        for parameter in trainer.model.parameters():
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)


class GradientEdited(BeforeStep):
    """Gradients are changed in place."""

    def before(self, trainer: Trainer) -> None:
        head, layer = trainer.model.head, trainer.model.blocks[0][0]
        head.weight.grad[0] = 0
        head.bias.grad /= 2
        layer.weight.grad.data = layer.weight.grad.data * 3
        del layer.bias.grad


class GradientKept(BeforeStep):
    """A gradient that the user holds must survive `zero_grad()`."""

    def before(self, trainer: Trainer) -> None:
        kept = [parameter.grad for parameter in trainer.model.parameters()]
        trainer.optimizer.zero_grad()
        trainer.backward(self.loss(trainer.model, 0))
        for parameter, old in zip(trainer.model.parameters(), kept, strict=True):
            parameter.grad.add_(old, alpha=0.5)


class GradientAllReduced(BeforeStep):
    """The user's collective writes to a gradient."""

    tags = ("cpu_only",)

    def before(self, trainer: Trainer) -> None:
        dist.all_reduce(trainer.model.head.weight.grad)


# What a parameter carries into prepare


class _Tagged(nn.Parameter):
    """A user's subclass of Parameter."""

    def doubled(self) -> Tensor:
        return self * 2


class HookAttributeAndReference(Stack):
    """Parameters keep the hooks, attributes and classes that they had before `prepare`."""

    def model(self) -> Any:
        net: Any = Net(self.route, tagged=_Tagged(torch.ones(3)))
        net.head.weight.register_hook(lambda grad: grad * 0.25)
        net.head.weight.scale = 3.0
        self.reference = weakref.ref(net.head.weight)
        return net

    def route(self, net: Any, x: Tensor) -> Tensor:
        return super().route(net, x) * getattr(self.reference(), "scale", 1.0) + net.tagged.doubled()


class SharedStorage(Stack):
    """Two parameters overlap in memory, which may be refused."""

    may_refuse = True
    tags = ("fp32_only",)

    def model(self) -> Net:
        net = Net(self.route)
        net.blocks[1][0].weight.data = net.blocks[0][0].weight.data
        return net
