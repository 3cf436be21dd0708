"""cuDNN's RNNs want their weights in one buffer. Its three operators are imitated on the simulated device."""

import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import prepared, sgd, spawn_on_sim
from zcore_zoo import simdevice

WIDTH, TOKENS = 64, 12
RNN_TANH = 1
aten = torch.ops.aten


class Cudnn:
    """As the real ones do, they read weights only from the buffer, and pack one with a warning if there is none."""

    def __init__(self):
        self.packings = 0
        self.library = torch.library.Library("aten", "IMPL")
        self.library.impl("_cudnn_rnn_flatten_weight", self.flatten, "PrivateUse1")
        self.library.impl("_cudnn_rnn", self.forward, "PrivateUse1")
        self.library.impl("_cudnn_rnn_backward", self.backward, "PrivateUse1")

    def pack(self, weights):
        self.packings += 1
        return torch.cat([weight.reshape(-1) for weight in weights])

    def flatten(self, weights, *shape):
        assert shape == (4, WIDTH, RNN_TANH, WIDTH, 0, 1, False, False)
        buffer = self.pack(weights)
        for weight, view in zip(weights, self.views(buffer), strict=True):
            weight.set_(view)
        return buffer

    @staticmethod
    def views(buffer):
        first, second, *biases = buffer.split([WIDTH**2] * 2 + [WIDTH] * 2)
        return first.view(WIDTH, WIDTH), second.view(WIDTH, WIDTH), *biases

    def forward(self, x, weights, per_layer, buffer, state, *rest):
        if buffer is None:
            warnings.warn("RNN module weights are not part of single contiguous chunk of memory", stacklevel=1)
            buffer = self.pack(weights)
        on_input, on_state, *biases = self.views(buffer)
        output = (x @ on_input.t() + state @ on_state.t() + sum(biases)).tanh()
        return output, output.clone(), x.new_empty(0), x.new_empty(0, dtype=torch.uint8), buffer

    def backward(self, x, weights, per_layer, buffer, state, cell, output, of_output, of_state, *rest):
        on_input, on_state, *_ = self.views(buffer)
        inner = sum(each for each in (of_output, of_state) if each is not None) * (1 - output.square())
        of_weights = [inner[0].t() @ x[0], inner[0].t() @ state[0], inner[0].sum(0), inner[0].sum(0)]
        return inner @ on_input, inner @ on_state, x.new_empty(0), of_weights


class Decoder(nn.Module):
    """Three RNNs in a row, each of which is called once for every token."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.RNN(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            state = torch.zeros_like(x)
            for _ in range(TOKENS):
                x, state = layer(x, state) if x.is_cpu else self.as_torch_calls_cudnn(layer, x, state)
        return x

    @staticmethod
    def as_torch_calls_cudnn(layer, x, state):
        weights = [getattr(layer, name) for name, _ in layer.named_parameters()]
        with torch.no_grad():  # `flatten_parameters()`, which many models call in every forward pass
            aten._cudnn_rnn_flatten_weight(weights, 4, WIDTH, RNN_TANH, WIDTH, 0, 1, False, False)
        options = RNN_TANH, WIDTH, 0, 1, False, 0.0, True, False, [], None
        return aten._cudnn_rnn(x, weights, 4, None, state, None, *options)[:2]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "settings", [{"stage": 3, "unit_size": "40KB"}, {"stage": 3, "unit_size": 1}, {"stage": 2}], ids=str
)
def test_an_rnn_packs_its_weights_once_for_many_calls_and_trains_as_plain_pytorch(settings):
    def rank(rank):
        warnings.simplefilter("error")
        cudnn, reference, (_, model, optimizer) = Cudnn(), Decoder(), prepared(Decoder(), **settings)
        own, layer = sgd(reference), sum(each.nbytes for each in reference.layers[0].parameters())
        for _ in range(3):
            inputs = torch.randn(2, 1, 1, WIDTH)
            before, cudnn.packings = simdevice.used(), 0
            loss = model(inputs[rank].to("sim")).square().mean()
            # The last two layers may still be resident, each with its buffer. At stage 2 all three are.
            assert simdevice.used() - before < 5 * layer + 3 * TOKENS * 4 * inputs[0].nbytes
            loss.backward()
            if settings.get("unit_size") != 1:  # there each weight evicts the one before it
                assert cudnn.packings <= 2 * 3  # for forward, and again for backward
            (sum(reference(each).square().mean() for each in inputs) / 2).backward()
            for each in (optimizer, own):
                each.step()
                each.zero_grad()
        assert_close(model.state_dict(), reference.state_dict())

    spawn_on_sim(rank, 2)


def test_a_write_to_any_weight_of_an_rnn_reaches_its_next_call():
    def rank():
        cudnn, reference, (_, model, _) = Cudnn(), Decoder(), prepared(Decoder(), stage=2)
        x = torch.randn(1, 1, WIDTH)
        with torch.no_grad():
            for name in ("weight_ih_l0", "bias_hh_l0"):
                model(x.to("sim"))
                for each in (model, reference):
                    getattr(each.layers[2], name).mul_(-2)
                assert_close(model(x.to("sim")).cpu(), reference(x))
        return cudnn.packings

    assert spawn_on_sim(rank, 2) == [3 + 2] * 2
