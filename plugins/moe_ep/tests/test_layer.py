"""The layer with no engine, against a loop over tokens."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from zcore import ZcoreError
from zcore_moe_ep import MoE, _grouped, is_moe_tensor, router_loss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def by_hand(layer, x, capacity=math.inf):
    """Returns the output and the number of drops."""
    experts, tokens = layer.experts, x.flatten(0, -2)
    weights, choices = (tokens @ layer.router.weight.T).softmax(-1).topk(layer.top_k)
    weights = weights / weights.sum(-1, keepdim=True) if layer.top_k > 1 else weights
    rows, taken = [torch.zeros_like(token) for token in tokens], [0] * layer.num_experts
    for place in range(layer.top_k):
        for index, token in enumerate(tokens):
            expert = int(choices[index, place])
            taken[expert] += 1
            if taken[expert] <= capacity:
                if experts.gated:
                    gate, up = (experts.gate_up_proj[expert] @ token).chunk(2)
                inner = F.silu(gate) * up if experts.gated else F.gelu(experts.up_proj[expert] @ token)
                rows[index] = rows[index] + weights[index, place] * (experts.down_proj[expert] @ inner)
    return torch.stack(rows).view(x.shape), sum(max(count - capacity, 0) for count in taken)


def gradients(output, *inputs):
    return torch.autograd.grad(output.square().sum(), inputs)


@pytest.mark.parametrize("top_k", [1, 2, 5])
@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("factor", [None, 0.6])
def test_outputs_gradients_and_drops_are_those_of_a_loop(top_k, gated, factor):
    layer, x = MoE(6, 9, 5, top_k, gated=gated, capacity_factor=factor), torch.randn(2, 7, 6, requires_grad=True)
    expected, dropped = by_hand(layer, x, math.ceil(factor * 14 * top_k / 5) if factor else math.inf)
    output = layer(x)
    assert_close(output, expected)
    assert_close(gradients(output, x, *layer.parameters()), gradients(expected, x, *layer.parameters()))
    assert (layer.dropped, layer.tokens_per_expert.sum()) == (dropped, 14 * top_k) and bool(dropped) == bool(factor)


def test_torchs_grouped_kernel_gives_what_the_loop_gives(monkeypatch):
    layer, x = MoE(16, 8, 4), torch.randn(64, 16, requires_grad=True)
    expected, calls, kernel = gradients(layer(x), x, *layer.parameters()), [], F.grouped_mm
    monkeypatch.setattr(_grouped, "_has_kernel", lambda rows: True)
    monkeypatch.setattr(F, "grouped_mm", lambda *args, **options: calls.append(1) or kernel(*args, **options))
    assert_close(gradients(layer(x), x, *layer.parameters()), expected)
    assert len(calls) == 6


def test_second_derivatives():
    layer = MoE(3, 2, 3, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(layer, torch.randn(4, 3, dtype=torch.float64, requires_grad=True))


def test_the_losses():
    layer = MoE(2, 3, 2, top_k=1)
    layer.router.weight.data = torch.eye(2)
    layer(torch.tensor([[3.0, 1.0], [3.0, 1.0], [4.0, 1.0], [1.0, 4.0]]).log())
    first = (0.75 + 0.75 + 0.8 + 0.2) / 4
    balance, z = 2 * (0.75 * first + 0.25 * (1 - first)), (math.log(4) ** 2 + math.log(5) ** 2) / 2
    assert layer.tokens_per_expert.tolist() == [3, 1]
    assert [layer.balance_loss.item(), layer.z_loss.item()] == pytest.approx([balance, z])
    assert router_loss(layer, balance=2, z=3).item() == pytest.approx(2 * balance + 3 * z)
    assert torch.autograd.grad(layer.balance_loss, layer.router.weight)[0].any()


def test_no_tokens_give_zero_losses_and_gradients():
    layer = MoE(4, 3, 2, capacity_factor=1.0)
    loss = layer(torch.empty(0, 5, 4)).sum() + router_loss(layer)
    loss.backward()
    assert loss == 0 and not any(parameter.grad.any() for parameter in layer.parameters())


def test_routing_is_in_fp32_under_autocast():
    layer, x = MoE(2, 8, 2, top_k=1), torch.tensor([[1.0, 1.001], [1.001, 1.0]])
    layer.router.weight.data = torch.eye(2)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
    assert layer.tokens_per_expert.tolist() == [1, 1] and output.dtype == torch.bfloat16
    assert_close(output.float(), layer(x), atol=2**-7, rtol=0)


def test_noise_is_for_training_only():
    layer, x = MoE(4, 3, 8, router_noise=1.0), torch.randn(50, 4)
    assert not torch.equal(layer(x), layer(x))
    assert_close(layer.eval()(x), by_hand(layer, x)[0])


def test_a_checkpoint_keeps_the_losses_and_a_reentrant_one_says_that_it_cannot():
    layer, x = MoE(4, 3, 4), torch.randn(9, 4, requires_grad=True)
    expected = gradients(layer(x).sum() + router_loss(layer, 1, 1), *layer.parameters())
    output = checkpoint(layer, x, use_reentrant=False)
    assert_close(gradients(output.sum() + router_loss(layer, 1, 1), *layer.parameters()), expected)
    checkpoint(layer, x, use_reentrant=True)
    with pytest.raises(ZcoreError, match="use_reentrant=False"):
        router_loss(layer)


def test_the_loss_leaves_out_skipped_layers_and_refuses_one_that_has_lost_its_gradient():
    layers, x = torch.nn.ModuleList(MoE(4, 3, 4) for _ in range(3)), torch.randn(9, 4)
    layers[1](layers[0](x)).sum().backward()
    layers[1](x)
    assert router_loss(layers) == router_loss(layers[1])
    with torch.no_grad():
        layers[1](x)
        assert router_loss(layers[1]) > 0
    with pytest.raises(ZcoreError, match="under no_grad"):
        router_loss(layers)


def test_the_router_is_called_as_a_module_and_capacity_is_not_rounded_up_by_float_error():
    layer = MoE(4, 3, 11, top_k=1, capacity_factor=1.1)
    layer.router.register_forward_hook(lambda module, args, logits: logits + 100 * torch.eye(11)[2])
    layer(torch.randn(50, 4))
    assert (layer.tokens_per_expert[2], layer.dropped) == (50, 45)


def test_experts_are_told_apart_in_every_kind_of_copy():
    layer, assigned = MoE(4, 3, 2), MoE(4, 3, 2, device="meta")
    layer(torch.ones(4))
    assigned.load_state_dict(layer.state_dict(), assign=True)
    filled = MoE(4, 3, 2, device="meta").to_empty(device="cpu")
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), assigned, filled):
        assert [is_moe_tensor(parameter) for parameter in each.parameters()] == [False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 5}, "top_k=5 is more than num_experts=4. Use 1 to 4"),
        ({"top_k": 0}, "top_k=0"),
        ({"capacity_factor": 0}, "capacity_factor=0"),
        ({"router_noise": math.nan}, "router_noise=nan"),
        ({"activation": "relu"}, "activation='relu'"),
        ({}, r"the input is \[3\], but must end in hidden_size=2"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ZcoreError, match=message):
        MoE(2, 2, 4, **options)(torch.ones(3))
