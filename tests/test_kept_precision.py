"""What stays in fp32 under mixed precision, and the warnings about what does not."""

import copy
import warnings
from collections import OrderedDict

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import zcore
from interrupt_support import Reference, adam, backward, batch, gradients_of
from support import prepared, stack
from zcore._runtime.exchange.served import ServedPath
from zcore_zoo import spawn

FP32, BF16, FP16 = torch.float32, torch.bfloat16, torch.float16


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate_proj, self.gate = nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, x):
        return self.gate(self.gate_proj(x).float())


def in_fp32(model):
    return {name for name, parameter in model.named_parameters() if parameter.dtype is FP32}


def warnings_of(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work()
    return [str(each.message) for each in caught]


@pytest.mark.sample(3)
@pytest.mark.parametrize("how", ["mixed dtypes", "keep_fp32", "a wildcard", "declared"])
@pytest.mark.parametrize("stage", [3, 1])
def test_a_router_stays_in_fp32_and_trains_as_in_plain_pytorch(how, stage):
    def rank():
        plain, model = Routed(), Routed()
        plain.gate_proj.bfloat16()
        patterns = {"keep_fp32": ["gate"], "a wildcard": "g*e.*"}.get(how)
        if how == "mixed dtypes":
            model.gate_proj.bfloat16()
        if how == "declared":
            model._keep_in_fp32_modules_strict = ["gate"]
        _, _, optimizer = prepared(model, precision="bf16", keep_fp32=patterns, stage=stage, unit_size="1MB")
        assert in_fp32(model) == {"gate.weight", "gate.bias"}
        assert_close(model(batch(0)), plain(batch(0).bfloat16()), rtol=0, atol=0)
        backward(model, 0)
        optimizer.step()
        for rank in range(2):
            (plain(batch(0, rank).bfloat16()).square().mean() / 2).backward()
        assert_close(model.state_dict()["gate.weight"], plain.gate.weight - 0.1 * plain.gate.weight.grad)

    spawn(rank, 2)


def test_a_kept_layer_takes_and_gives_low_precision_activations():
    def rank():
        plain, (_, model, _) = stack(), prepared(precision="bf16", keep_fp32=["1.0"])
        x = copy.deepcopy(plain[0]).bfloat16()(batch(0).bfloat16())
        x = plain[1][0](x.float()).bfloat16().tanh()
        assert_close(model(batch(0)), plain[2:].bfloat16()(x), rtol=0, atol=0)

    spawn(rank, 2)


class Scale(nn.Module):
    """Its output has the dtype of its weight, if that is the wider one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((8,), 1.001))

    def forward(self, x):
        return x * self.weight


def test_a_low_precision_layer_takes_what_a_kept_module_gives():
    def rank():
        model = nn.Sequential(OrderedDict(scale=Scale(), rest=stack(1)))
        prepared(model, precision="bf16", keep_fp32="scale")
        scaled = Scale()(batch(0).bfloat16())
        assert_close(model(batch(0)), stack(1).bfloat16()(scaled.bfloat16()), rtol=0, atol=0)

    spawn(rank, 1)


def convolve(x, bias):
    return nn.functional.conv1d(x[:, None], x.new_ones(len(bias), 1, 1), bias)


@pytest.mark.parametrize("use", [torch.matmul, convolve])
def test_torchs_error_about_dtypes_names_a_kept_parameter(use):
    class Product(Scale):
        def forward(self, x):
            return use(x, self.weight)

    def rank():
        _, model, _ = prepared(nn.Sequential(stack(1), Product()), precision="bf16", keep_fp32=["1.weight"])
        with pytest.raises(RuntimeError, match=r"zcore has kept 1\.weight"):
            model(batch(0))

    spawn(rank, 1)


def test_t5_under_fp16_keeps_what_transformers_keeps(tmp_path):
    config = transformers.T5Config(
        vocab_size=32, d_model=8, d_kv=4, d_ff=16, num_layers=1, num_heads=2, dropout_rate=0, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        parameter.data *= 1e6 if ".wo." in name else 1  # so that its outputs are beyond fp16, as a trained T5's are
    model.save_pretrained(tmp_path)

    def rank(rank):
        plain = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=FP16)
        prepared(model, precision="fp16")
        tokens = torch.arange(5)[None] + rank
        loss = model(input_ids=tokens, labels=tokens).loss
        assert in_fp32(model) == in_fp32(plain) != set() and loss.isfinite()
        assert_close(loss, plain(input_ids=tokens, labels=tokens).loss)

    spawn(rank, 2)


def test_a_pattern_that_matches_nothing_is_warned_of():
    def rank():
        (message,) = warnings_of(lambda: prepared(Routed(), precision="bf16", keep_fp32=["gate", "ruoter"]))
        assert '"ruoter" in keep_fp32 matches no parameter' in message

    spawn(rank, 1)


def test_describe_units_counts_what_is_kept():
    (unit,) = zcore.describe_units(Routed(), precision="bf16", keep_fp32=["gate"], unit_size="1MB")
    assert (unit.gathered, unit.masters) == (72 * 2 + 18 * 4, 72 * 4)


@pytest.mark.parametrize("stage", [3, 2, 1])
def test_bf16_mixed_gives_the_bits_of_autocast(stage):
    def rank():
        plain, (_, model, _) = Reference(2, autocast=True), prepared(precision="bf16-mixed", stage=stage)
        with torch.autocast("cpu"):
            expected = plain.model(batch(0))
        assert_close(model(batch(0)), expected, rtol=0, atol=0)
        backward(model, 0)
        assert_close(gradients_of(model), plain.gradients(0), rtol=0, atol=0)
        assert_close([p.detach().clone() for p in model.parameters()], list(stack().parameters()), rtol=0, atol=0)

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [3, 2])
def test_under_bf16_mixed_a_cast_of_a_matrix_takes_no_memory_until_one_of_them_changes(stage):
    class Casting(nn.Linear):
        def forward(self, x):
            if x is not None:
                return super().forward(x)
            casts = self.weight.detach().to(BF16), self.weight.detach().to(BF16)
            assert casts[0].data_ptr() == casts[1].data_ptr()
            return casts

    def rank():
        _, model, optimizer = prepared(Casting(8, 8), precision="bf16-mixed", stage=stage)
        before = model.weight.detach().to(BF16)
        kept, edited = model(None)
        edited.zero_()
        assert_close([kept.clone(), model.weight.detach().to(BF16)], [before, before], rtol=0, atol=0)
        backward(model, 0)
        optimizer.step()
        assert not torch.equal(model.weight.detach().to(BF16), before)
        assert_close([kept.clone(), edited.clone()], [before, torch.zeros_like(before)], rtol=0, atol=0)

    spawn(rank, 2)


def test_bf16_mixed_does_not_round_a_timestep():
    class Timed(nn.Linear):
        def forward(self, x, timestep):
            return super().forward(x), timestep

    def rank():
        output, timestep = prepared(Timed(8, 8), precision="bf16-mixed")[1](batch(0), torch.tensor(999.0))
        assert (output.dtype, timestep.item()) == (BF16, 999)

    spawn(rank, 1)


def test_under_bf16_mixed_matrices_travel_in_bf16():
    from zcore_shard_tensor import TensorShardStrategy

    class Watching(TensorShardStrategy):
        def start_gather(self, tensors, group, empty):
            self.seen |= {(tensor.origin_shape.numel(), tensor.payload.dtype) for tensor in tensors}
            return super().start_gather(tensors, group, empty)

    def rank():
        sharding = Watching()
        sharding.seen = set()
        _, model, optimizer = prepared(precision="bf16-mixed", sharding=sharding, unit_size=0)
        ServedPath.fetch = None  # nothing may come by the served path instead
        for number in range(2):
            backward(model, number)
            optimizer.step()
        assert sharding.seen == {(8 * 8, BF16), (8, FP32)}

    spawn(rank, 2)


AVERAGES = {
    "lerp_": lambda average, weight: average.lerp_(weight, 2**-12),
    "foreach": lambda average, weight: torch._foreach_lerp_([average], [weight], 2**-12),
    "mul_ and add_": lambda average, weight: average.mul_(1 - 2**-12).add_(weight, alpha=2**-12),
    "a formula": lambda average, weight: average.copy_((1 - 2**-12) * average + 2**-12 * weight),
    "lerp": lambda average, weight: average.copy_(average.lerp(weight, 2**-12)),
    "add": lambda average, weight: average.copy_(torch.add((1 - 2**-12) * average, weight, alpha=2**-12)),
    "a tensor": lambda average, weight: average.copy_((1 - 2**-12) * average + torch.tensor(2**-12) * weight),
    "a difference": lambda average, weight: average.sub_(2**-12 * (average - weight)),  # as in diffusers
}


@pytest.mark.sample(5)
@pytest.mark.parametrize("update", AVERAGES)
@pytest.mark.parametrize("precision", ["bf16", "bf16-mixed"])
def test_an_average_that_is_cloned_after_prepare_moves_or_is_warned_of(update, precision):
    def rank():
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        prepared(model, precision=precision)
        average = model.weight.detach().clone()
        with torch.no_grad():
            model.weight.fill_(2)
            messages = warnings_of(lambda: AVERAGES[update](average, model.weight))
        if precision == "bf16":
            assert len(messages) == 1 and "torch.bfloat16. If this is a moving average" in messages[0]
        else:
            assert (messages, average.item()) == ([], 1 + 2**-12)

    spawn(rank, 2)


@pytest.mark.sample(3)
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "bf16-mixed"])
def test_stepping_low_precision_weights_with_no_master_is_warned_of_once(dtype, precision):
    def rank():
        _, model, optimizer = prepared(stack().to(dtype), adam, precision=precision)

        def train():
            for _ in range(3):
                model(batch(0).to(dtype)).sum().backward()
                optimizer.step()

        return [f"in {dtype} with no fp32 master" in message for message in warnings_of(train)]

    assert spawn(rank, 2) == [[True] * (precision == "fp32"), []]
