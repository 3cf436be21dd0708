"""The layers of torch.nn that have parameters."""

from typing import Any

import torch
from torch import Tensor, nn

from zcore_zoo._cases.stack import Net, Stack
from zcore_zoo._models import language
from zcore_zoo._trainers import Trainer


class StockAttention(Stack):
    """torch's own transformer layer, with dropout."""

    def model(self) -> Net:
        return Net(self.route, lambda: nn.TransformerEncoderLayer(7, 1, 13, dropout=0.1))


class StockTransformer(Stack):
    """Its layers are deep copies, and in evaluation they take a fused path."""

    def model(self) -> Net:
        return Net(self.route, core=nn.Transformer(8, 2, 2, 1, 10, batch_first=True), lift=nn.Linear(7, 8))

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = net.lift(x)[None]
        return net.head(net.core(x, x)[0, :, :7])

    def step(self, trainer: Trainer, step: int) -> Tensor:
        trainer.model.train()
        super().step(trainer, step)
        with torch.no_grad():
            return trainer.model.eval()(self.batch())


class BatchNorm(Stack):
    """Each rank has running statistics of its own."""

    def model(self) -> Net:
        return Net(self.route, lambda: nn.Sequential(nn.Linear(7, 7), nn.BatchNorm1d(7), nn.Tanh()))

    def data(self) -> Tensor:
        return torch.randn(16, 7, generator=torch.Generator().manual_seed(1))


class StatisticsAsParameters(BatchNorm):
    """A norm's running statistics are parameters, which its forward writes to."""

    tags = ("fp32_only",)

    def model(self) -> Net:
        net = super().model()
        norm = net.blocks[1][1]
        norm.running_mean = nn.Parameter(torch.zeros(7), requires_grad=False)
        norm.running_var = nn.Parameter(torch.ones(7), requires_grad=False)
        return net


class Recurrent(Stack):
    """Each kind of RNN."""

    tags = ("fp32_only",)

    def model(self) -> Net:
        layers = [nn.LSTM(7, 7, num_layers=2), nn.GRU(7, 7), nn.RNN(7, 7), nn.LSTM(7, 9, proj_size=7)]
        return Net(self.route, layers=nn.ModuleList(layers), cells=nn.ModuleList([nn.LSTMCell(7, 7), nn.GRUCell(7, 7)]))

    def route(self, net: Any, x: Tensor) -> Tensor:
        for layer in net.layers:
            x = x + layer(x)[0]
        return net.head(net.cells[1](net.cells[0](x)[0]))


class Convolutions(Stack):
    """Convolutions, with the norms that go between them."""

    def model(self) -> Net:
        layers = [nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.PReLU(4), nn.Conv2d(4, 4, 1, groups=2)]
        layers += [nn.InstanceNorm2d(4, affine=True), nn.ConvTranspose2d(4, 1, 3)]
        image: Any = nn.Sequential(*layers)
        return Net(self.route, image=image.to(memory_format=torch.channels_last))

    def data(self) -> Tensor:
        return torch.randn(2, 2, 5, 7, generator=self.random)

    def route(self, net: Any, x: Tensor) -> Tensor:
        return net.head(net.image(x))


class Embeddings(Stack):
    """Tables with sparse gradients and with padding."""

    tags = ("cpu_only",)

    def model(self) -> Net:
        tables = {"sparse": nn.Embedding(11, 7, sparse=True), "padded": nn.Embedding(11, 7, padding_idx=0)}
        return Net(self.route, bag=nn.EmbeddingBag(11, 7), **tables)

    def data(self) -> Tensor:
        return torch.randint(11, (5, 3), generator=self.random)

    def route(self, net: Any, x: Tensor) -> Tensor:
        return net.head((net.sparse(x) + net.padded(x)).mean(1) + net.bag(x))


class EmbeddingThatRenormalizes(Stack):
    """Its forward pass writes to the rows that it reads, which are the same on all ranks."""

    tags = ("edits",)

    def model(self) -> Net:
        return Net(self.route, table=nn.Embedding(11, 7, max_norm=1.0))

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = net.blocks[0](x)
        return net.head(net.blocks[1](x + net.table(torch.arange(5, device=x.device) + self.now % 5)))


class OtherLayers(Stack):
    """Less common layers of `torch.nn`."""

    def model(self) -> Net:
        return Net(
            self.route,
            bilinear=nn.Bilinear(7, 7, 7),
            norm=nn.RMSNorm(7),
            attention=nn.MultiheadAttention(7, 1, add_bias_kv=True, kdim=3, vdim=3),
            listed=nn.ParameterList(torch.randn(7) / 3 for _ in range(4)),
            named=nn.ParameterDict({"gain": torch.ones(3)}),
        )

    def route(self, net: Any, x: Tensor) -> Tensor:
        x = net.norm(net.bilinear(x, x + torch.stack(list(net.listed)).sum(0)))
        return net.head(net.attention(x, x[:, :3], x[:, 3:6])[0]) * net.named["gain"]


class LlamaThatGenerates(Stack):
    """Text is generated in the course of training."""

    clip = 1.0
    tags = ("transformers",)
    requires = (language.requirement("llama"),)

    def model(self) -> nn.Module:
        return language.build("llama", use_cache=True)

    def data(self) -> dict[str, Tensor]:
        tokens = torch.randint(3, language.VOCABULARY, (2, 9), generator=self.random)
        return {"input_ids": tokens, "labels": tokens}

    def criterion(self, output: Any) -> Tensor:
        return output.loss

    def step(self, trainer: Trainer, step: int) -> Tensor:
        super().step(trainer, step)
        count = 3 + self.rank
        return trainer.model.generate(self.batch()["input_ids"], min_new_tokens=count, max_new_tokens=count)
