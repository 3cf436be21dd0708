"""Awkward parameters, and awkward ways through a model."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from zcore_zoo._cases.stack import Net, Stack, block


class AwkwardShapes(Stack):
    """Scalar, empty, transposed and integer parameters."""

    def model(self) -> Net:
        return Net(
            self.route,
            scalar=nn.Parameter(torch.tensor(1.5)),
            single=nn.Parameter(torch.randn(1)),
            empty=nn.Parameter(torch.empty(0, 4)),
            transposed=nn.Parameter(torch.randn(3, 17).T),
            counts=nn.Parameter(torch.arange(3), requires_grad=False),
        )

    def route(self, net: Any, x: Tensor) -> Tensor:
        y = super().route(net, x) * net.scalar + net.single + net.empty.sum() + net.counts
        return y @ net.transposed.T / 8


class OtherDtypes(Stack):
    """Double, complex and boolean parameters."""

    tags = ("fp32_only",)

    def model(self) -> Net:
        return Net(
            self.route,
            double_=nn.Parameter(torch.randn(3, dtype=torch.float64)),
            complex_=nn.Parameter(torch.randn(3, dtype=torch.complex64)),
            mask=nn.Parameter(torch.tensor([True, False, True]), requires_grad=False),
        )

    def route(self, net: Any, x: Tensor) -> Tensor:
        y = super().route(net, x) * net.double_ * net.mask
        return y + (net.complex_.conj() * net.complex_.exp()).imag / 4 + net.complex_.conj().imag


class SharedBetweenBlocks(Stack):
    """Two blocks have the same weight."""

    def model(self) -> Net:
        net = Net(self.route)
        net.blocks[2][0].weight = net.blocks[0][0].weight
        return net


class SlicesOfOneBuffer(Stack):
    """Parameters lie side by side in one piece of memory."""

    def model(self) -> Net:
        net, flat = Net(self.route), torch.empty(21)
        for layer, piece in zip(net.blocks, flat.chunk(3), strict=True):
            layer[2].bias = nn.Parameter(piece)
        flat.normal_()
        return net


class RepeatedBlocks(Stack):
    """Blocks run more than once in a pass."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        for index in (0, 1, 0, 1, 2):
            x = net.blocks[index](x)
        return net.head(x)


class WeightReadByParent(Stack):
    """A module uses its children's weights without calling them."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        hidden = F.linear(net.blocks[0](x), net.blocks[1][0].weight)
        return net.head(net.blocks[2](hidden @ net.blocks[1][2].weight.T))


class WeightReturned(Stack):
    """A weight is part of the model's output."""

    def route(self, net: Any, x: Tensor) -> Any:
        return net.blocks[0](x), net.head.weight, net.head.bias.clone()

    def criterion(self, output: Any) -> Tensor:
        x, weight, bias = output
        return F.linear(x.to(weight.dtype), weight, bias).float().square().mean()


class WeightCopiedAndEdited(Stack):
    """A clone of a weight is changed in place inside a pass."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        weight = net.head.weight.clone()
        weight[0] = 0
        weight.mul_(2).unsqueeze_(0)
        x = net.blocks[2](net.blocks[1](net.blocks[0](x)))
        return x @ weight[0].T.contiguous() + net.head.bias.double().to(x.dtype)


class NeverUsed(Stack):
    """A layer never gets a gradient."""

    def model(self) -> Net:
        return Net(self.route, spare=nn.Linear(7, 7))


class OrderChangesByStep(Stack):
    """Each step takes another route through the blocks."""

    steps = 5

    def route(self, net: Any, x: Tensor) -> Tensor:
        for index in [(0, 1, 2), (0, 2), (2, 1, 0), (0,), (0, 1, 2)][self.now % 5]:
            x = net.blocks[index](x)
        return net.head(x)


class UsedOnOneRank(Stack):
    """One parameter has a gradient on one rank only."""

    def model(self) -> Net:
        return Net(self.route, shift=nn.Parameter(torch.randn(3)))

    def route(self, net: Any, x: Tensor) -> Tensor:
        y = super().route(net, x)
        return y + net.shift if self.rank == 0 else y


class OrderDiffersByRank(Stack):
    """The ranks run the blocks in different orders."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        for index in (0, 1, 2) if self.rank == 0 else (1, 0, 2):
            x = net.blocks[index](x)
        return net.head(x)


class BlockSkippedOnOneRank(Stack):
    """The ranks run different numbers of blocks."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer in net.blocks[: 3 if self.rank == 0 else 2]:
            x = layer(x)
        return net.head(x)


class LossLoggedAfterDiverging(BlockSkippedOnOneRank):
    """The user's collective follows routes of different lengths."""

    def loss(self, model: Any, step: int) -> Tensor:
        loss = super().loss(model, step)
        dist.all_reduce(loss.detach().cpu().clone())
        return loss


class CollectiveInsideForward(Stack):
    """The user's collectives come between the blocks."""

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer in net.blocks:
            x = layer(x)
            dist.all_reduce(torch.ones(1))
        return net.head(x)


class CollectiveInsideUnequalRoutes(Stack):
    """They do so on routes of different lengths."""

    tags = ("cpu_only", "activation_hooks")

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer in net.blocks[: 3 if self.rank == 0 else 1]:
            x = layer(x)
        dist.all_reduce(torch.ones(1))
        x.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        return net.head(x)


class Frozen(Stack):
    """A whole block and a single weight are frozen."""

    def model(self) -> Net:
        net = Net(self.route)
        net.blocks[1].requires_grad_(False)
        net.blocks[2][0].weight.requires_grad_(False)
        return net


@dataclasses.dataclass(frozen=True)
class _Record:
    """An output that is a dataclass."""

    value: Tensor


class _Box:
    """An output that is a plain object."""

    def __init__(self, value: Tensor) -> None:
        self.value = value


class _Boxing(nn.Module):
    """A block that returns its output inside an object."""

    def __init__(self) -> None:
        super().__init__()
        self.inner = block()

    def forward(self, x: Tensor, container: Any) -> Any:
        return container(self.inner(x))


class CustomOutputs(Stack):
    """Blocks return objects that no hook can look into."""

    def model(self) -> Net:
        return Net(self.route, _Boxing)

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer, container in zip(net.blocks, (_Record, _Box, _Box), strict=True):
            x = layer(x, container).value
        return net.head(x)


class CustomInit(Stack):
    """Weights are initialised again after the model is built."""

    def model(self) -> Net:
        net = Net(self.route)
        for layer in net.blocks:
            nn.init.orthogonal_(layer[0].weight)
            layer[2].weight.data.normal_(0, 0.2).div_(2)
            layer[2].weight.data[0].zero_()
        return net


class EveryInitializer(Stack):
    """The functions of `torch.nn.init`."""

    def model(self) -> Net:
        net = Net(self.route)
        first, second, third = net.blocks
        nn.init.trunc_normal_(first[0].weight, std=0.3, a=-0.3, b=0.3)
        nn.init.eye_(first[2].weight)
        nn.init.sparse_(second[0].weight, 0.5, std=0.3)
        nn.init.xavier_normal_(second[2].weight[:3])
        third[0].weight.data = first[0].weight.data * 0.5 + torch.randn(13, 7) / 9
        third[2].load_state_dict(second[2].state_dict())
        third[2].bias = nn.Parameter(first[2].bias.data.clone())
        return net.double().float()


class SeededByRank(Stack):
    """The ranks build different weights and buffers, and rank 0's must win."""

    def model(self) -> Net:
        torch.manual_seed(self.rank)
        net = Net(self.route)
        net.register_buffer("shift", torch.randn(3))
        return net
