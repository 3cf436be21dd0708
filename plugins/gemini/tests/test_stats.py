"""The measuring step's figures, against arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import zcore
from support import prepared, spawn_on_sim, stack, train
from zcore_zoo import spawn

ON = {"sim": spawn_on_sim, "cpu": spawn}


class Published(nn.Module):
    """The model of ColossalAI's test of its own collector."""

    def __init__(self):
        super().__init__()
        self.proj1 = nn.Linear(512, 512)
        self.weight = nn.Parameter(torch.randn(1024, 512))
        self.proj2 = nn.Linear(1024, 512)

    def forward(self, x):
        return self.proj2(F.linear(self.proj1(x), self.weight))


@pytest.mark.parametrize("device", ON)
def test_colossalais_published_case(device):
    def rank():
        engine = zcore.launch(precision="fp16", unit_size=0, placement="auto", device_memory="50MB")
        model, _ = engine.prepare(Published())
        engine.backward(model(torch.randn(2, 512, device=device)).mean())
        stats = engine.placement.stats
        order = [(period.module, period.backward) for period in stats.periods]
        assert order == [("", False), ("proj1", False), ("proj2", False), ("", True), ("proj2", True), ("proj1", True)]
        model_data, non_model = stats.model_data_list("device"), stats.non_model_data_list("device")
        assert model_data[:4] == [1311744, 1836032, 1836032, 1311744] and max(model_data[4:]) <= 1836032
        assert non_model[0] > non_model[1] and non_model[-2] > non_model[-1]
        assert non_model[0] == 1024 * 512 * 2 + 2 * 512 * (4 + 2)  # the gather, and the input before and after its cast
        assert stats.model_data_list("host") == ([0] * 6 if device == "sim" else model_data)

    ON[device](rank, 2)


@pytest.mark.parametrize("device", ON)
@pytest.mark.needs("zcore-shard-bucket")
def test_non_model_data_is_exact(device):
    """One rank gathers in place, so a forward period adds only its two outputs to the earlier activations."""

    def rank():
        engine, model, _ = prepared(stack(3, 16), unit_size=0, placement="auto", sharding="bucket")
        model(torch.ones(100, 16, device=device))
        activation = 100 * 16 * 4
        assert engine.placement.stats.non_model_data_list("device") == [n * activation for n in (3, 4, 5)]

    ON[device](rank, 1)


def test_weights_masters_gradients_states_and_buffers_are_counted_apart():
    def rank():
        model = stack(4, 16)
        model.register_buffer("table", torch.zeros(10))
        engine, model, optimizer = prepared(model, unit_size=0, precision="bf16", placement="host")
        train(model, optimizer, width=16)
        shards, stats = 4 * 17 * 16 // 2, engine.placement.stats
        first, last = stats.holdings_list("host")[0], stats.holdings_list("host")[-1]
        assert (first.weights, first.masters, first.gradients, first.states) == (shards * 2, shards * 4, 0, 0)
        assert last.gradients == shards * 4 * 3 // 4
        assert {(held.weights, held.buffers) for held in stats.holdings_list("device")} == {(0, 40)}
        train(model, optimizer, width=16)
        assert len(stats.non_model_data_list("host")) == 8  # only the first step is measured
        with pytest.raises(zcore.ZcoreError, match='Ask for "device" or "host"'):
            stats.model_data_list("cuda")

    spawn_on_sim(rank, 2)
