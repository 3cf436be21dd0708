"""Mixed precision, beyond the zoo's comparison with a plain mixed-precision reference."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from support import prepared, stack
from zcore import ZcoreError
from zcore_zoo import spawn


def one_weight(value=1.0):
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, value)
    return model


def plain_sgd(lr):
    return lambda model: torch.optim.SGD(model.parameters(), lr=lr)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_updates_and_gradients_too_small_for_bf16_add_up(stage):
    def rank():
        _, model, optimizer = prepared(one_weight(), plain_sgd(2**-20), precision="bf16", stage=stage)
        for size in (256.0, 1.0, 1.0, 1.0):  # 256 + 1 is 256 in bf16
            model(torch.tensor([size])).backward()
        assert model.weight.grad.item() == 259
        optimizer.step()
        assert (model.weight.dtype, model.weight.item()) == (torch.bfloat16, 1.0)
        assert model.state_dict()["weight"].item() == 1 - 259 * 2**-20

    spawn(rank, 2)


@pytest.mark.parametrize(("reduce_dtype", "mean"), [("fp32", 128.5), ("bf16", 128.0)])
def test_gradients_travel_in_reduce_dtype(reduce_dtype, mean):
    def rank(rank):
        _, model, _ = prepared(one_weight(), reduce_dtype=reduce_dtype)
        model(torch.tensor([256.0 if rank else 1.0])).backward()
        return model.weight.grad.item()

    assert spawn(rank, 2) == [mean, mean]


def test_floating_inputs_are_cast_and_buffers_are_not():
    class Probe(nn.Linear):
        def forward(self, x, options):
            return x.dtype, options["mask"].dtype, options["ids"].dtype, self.table.dtype

    def rank():
        model = Probe(2, 2)
        model.register_buffer("table", torch.ones(2))
        prepared(model, precision="fp16")
        return model(torch.ones(2), options={"mask": torch.ones(2), "ids": torch.arange(2)})

    assert spawn(rank, 1) == [(torch.float16, torch.float16, torch.int64, torch.float32)]


def test_an_edit_keeps_the_low_bits_of_the_other_elements():
    def rank():
        expected = stack().state_dict()
        _, model, _ = prepared(precision="bf16")
        with torch.no_grad():
            model[0][0].weight[0] = 0
            model[1][0].weight.data = model[1][0].weight.data.index_fill(0, torch.tensor(0), 0)
            model[2][0].weight.add_(2**-20)
        expected["0.0.weight"][0] = expected["1.0.weight"][0] = 0
        expected["2.0.weight"] += 2**-20
        assert_close(model.state_dict(), expected, rtol=0, atol=0)

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_an_overflow_on_one_rank_skips_the_step_on_all_and_says_so(stage, caplog):
    def rank(rank):
        engine, model, optimizer = prepared(one_weight(), plain_sgd(1.0), precision="fp16", stage=stage)
        for size in (0.75 + rank, 0.75 + rank, 0.25):  # 65536 overflows; then 32768 * 1.75 fits
            engine.backward(model(torch.tensor([size])).float().sum())
            engine.clip_grad_norm_(model, 100)
            optimizer.step()
            optimizer.zero_grad()
        assert (engine.skipped_steps, model.weight.item()) == (1, 1 - 1.25 - 0.25)
        assert ("skipped a step: the gradient of weight" in caplog.text) == (rank == 0)

    spawn(rank, 2)


def test_the_scale_doubles_after_2000_clean_steps():
    def rank():
        engine, model, optimizer = prepared(one_weight(), plain_sgd(0.0), precision="fp16", stage=1)
        scaled = []
        model.weight.register_hook(lambda gradient: scaled.append(gradient.item()))
        for _ in range(2001):
            engine.backward(model(torch.ones(1)).float().sum() / 2**10)
            optimizer.step()
            optimizer.zero_grad()
        assert scaled == [2**6] * 2000 + [2**7]

    spawn(rank, 1)


def test_a_scale_that_is_stuck_at_its_minimum_is_an_error():
    def rank(rank):
        engine, model, optimizer = prepared(one_weight(), precision="fp16")
        with pytest.raises(ZcoreError, match=r"gradient of weight is not finite .* minimum loss scale"):
            for _ in range(17):
                engine.backward(model(torch.tensor([float("nan") if rank else 1.0])).sum())
                optimizer.step()
                optimizer.zero_grad()
        assert (engine.skipped_steps, model.weight.item()) == (16, 1.0)

    spawn(rank, 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("offload", ["none", "host"])
def test_without_loss_scaling_a_nan_shows_as_it_does_in_plain_pytorch(precision, offload):
    def rank(rank):
        adam = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
        engine, model, optimizer = prepared(one_weight(), adam, precision=precision, offload=offload)
        model(torch.tensor([float("nan") if rank else 1.0])).backward()
        assert engine.clip_grad_norm_(model, 1.0, float("inf")).isnan()
        optimizer.step()
        assert model.weight.isnan().item() and engine.skipped_steps == 0

    spawn(rank, 2)


def test_a_plain_backward_under_fp16_is_an_error():
    def rank():
        _, model, _ = prepared(precision="fp16")
        with pytest.raises(ZcoreError, match=r"engine\.backward"):
            model(torch.ones(8)).sum().backward()

    spawn(rank, 2)
