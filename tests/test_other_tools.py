"""torch's own tools, used on a prepared model."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.exc import Unsupported
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import zcore
from interrupt_support import Reference, adam, backward, batch
from support import prepared, spawn_on_sim, stack
from zcore import ZcoreError
from zcore_zoo import spawn

RECORDERS = {
    "torch.jit.trace": lambda model, x: torch.jit.trace(model, x),
    "torch.export": lambda model, x: torch.export.export(model, (x,)).module(),
    "torch.export, strictly": lambda model, x: torch.export.export(model, (x,), strict=True).module(),
    "torch.jit.script": lambda model, x: torch.jit.script(model),
}


@pytest.mark.parametrize("stage", [3, 1])
def test_ddp_around_a_prepared_model_is_right_and_warned_of_once(stage):
    def rank():
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam, stage=stage)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            wrapped = nn.parallel.DistributedDataParallel(model)
            for number in range(3):
                backward(wrapped, number)
                optimizer.step()
                optimizer.zero_grad()
                plain.step(number)
        (message,) = [str(each.message) for each in caught if "DistributedDataParallel" in str(each.message)]
        assert "remove the wrapper" in message
        assert_close(model.state_dict(), plain.model.state_dict())

    spawn(rank, 2)


@pytest.mark.slow(keep=1)
@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize("tool", RECORDERS)
@pytest.mark.parametrize("stage", [3, 1])
def test_a_recorder_is_refused_by_name_and_takes_a_copy(tool, stage):
    def rank():
        plain, (_, model, optimizer) = Reference(2), prepared(optimizer=adam, stage=stage)
        for module in (model, model[1], nn.Sequential(model)):
            with pytest.raises(
                Unsupported if "strictly" in tool else ZcoreError,
                match=rf"{tool.split(',')[0]} cannot record .* copy\.deepcopy",
            ):
                RECORDERS[tool](module, batch(0))
        backward(model, 0)
        optimizer.step()
        recorded = RECORDERS[tool](copy.deepcopy(model), batch(0))
        if "jit" in tool:
            torch.jit.save(recorded, file := io.BytesIO())
            recorded = torch.jit.load(io.BytesIO(file.getvalue()))
        assert_close(recorded(batch(1)), plain.step(0).model(batch(1)))

    spawn(rank, 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
def test_tracing_a_function_that_uses_a_weight_and_calls_no_module_is_refused():
    def rank():
        _, model, _ = prepared()
        with pytest.raises(ZcoreError, match=r"torch\.jit\.trace cannot record"):
            torch.jit.trace(lambda x: x @ model[0][0].weight.detach(), batch(0))

    spawn(rank, 1)


class BiasedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.project, self.bias = nn.Linear(16, 16), nn.Parameter(torch.randn(2, 9))

    def forward(self, x):
        bias, x = self.bias, self.project(x)
        return flex_attention(x, x, x, score_mod=lambda score, b, head, q, k: score + bias[head, q - k + 4])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("stage", [3, 1])
def test_flex_attention_reads_a_weight_that_its_score_mod_captures(stage):
    """Without gradients, since torch has no backward for it on the CPU."""

    def rank(rank):
        plain, (_, model, _) = BiasedAttention(), prepared(BiasedAttention(), stage=stage, unit_size=0)
        x = torch.randn(1, 2, 5, 16, generator=torch.Generator().manual_seed(rank))
        with torch.no_grad():
            for _ in range(2):
                assert_close(model(x), plain(x))
                for each in (plain, model):
                    each.bias.mul_(2)

    spawn(rank, 2)


@pytest.mark.parametrize(
    "settings", [{}, {"precision": "bf16"}, {"precision": "bf16-mixed"}, {"device": "sim"}], ids=str
)
def test_a_meta_model_may_be_emptied_and_initialised_after_prepare(settings):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 300))

    def initialised(model, device):
        model.to_empty(device=device)
        torch.manual_seed(1)
        for module in model:
            module.reset_parameters()
        return model

    def rank(rank):
        engine = zcore.launch(**settings)
        with torch.device("meta"):
            plain, model = build(), build()
        engine.prepare(model)
        torch.full((1 << 12,), float(rank), device=engine.device)  # so that fresh memory differs between the ranks
        expected = {key: value.cpu() for key, value in initialised(plain, engine.device).state_dict().items()}
        assert_close(initialised(model, engine.device).state_dict(), expected)
        backward(model, 0)

    (spawn_on_sim if "device" in settings else spawn)(rank, 2)


def test_ranks_that_initialise_with_different_seeds_are_told_to_seed_alike():
    def rank(rank):
        with torch.device("meta"):
            model = stack()
        zcore.launch().prepare(model)[0].to_empty(device="cpu")
        torch.manual_seed(rank)
        with pytest.raises(ZcoreError, match="seed random ones alike"):
            model[0][0].reset_parameters()

    spawn(rank, 2)
