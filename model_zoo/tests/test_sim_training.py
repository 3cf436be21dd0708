"""The simulated device: training."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForMaskedLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

from sim_support import SIM, full, on_sim

SIZES: dict[str, Any] = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Mixed(nn.Module):
    """The layers that the language models leave out."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(50, 8)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.lstm, self.gru = nn.LSTM(8, 8), nn.GRU(8, 8)
        self.head = nn.Sequential(nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.Dropout())

    def forward(self, tokens: Tensor, labels: Tensor) -> tuple[Tensor]:
        hidden = checkpoint(self.encoder, self.embedding(tokens), use_reentrant=False)
        hidden = checkpoint(self.gru, self.lstm(hidden)[0], use_reentrant=True)[0]
        return (self.head(hidden).square().mean(),)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": lambda: GPT2LMHeadModel(GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)),
    "bert": lambda: BertForMaskedLM(BertConfig(**SIZES, intermediate_size=32)),
    "llama": lambda: LlamaForCausalLM(LlamaConfig(**SIZES, intermediate_size=32)),
    "mixed": Mixed,
}
OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "sgd": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    # A large eps keeps rounding noise in a zero gradient from becoming a whole step.
    "adam": functools.partial(torch.optim.Adam, eps=1e-3),
    "fused_adamw": functools.partial(torch.optim.AdamW, eps=1e-3, fused=True),
    "adamw": functools.partial(torch.optim.AdamW, eps=1e-3),
    "adafactor": functools.partial(torch.optim.Adafactor, eps=(1e-3, 1e-3)),
}


def trained(model: str, optimizer: str, device: str, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
    torch.manual_seed(0)
    module = MODELS[model]().to(device, dtype)
    stepper = OPTIMIZERS[optimizer](module.parameters())
    tokens = torch.randint(50, (2, 6), device=device)
    for _ in range(2):
        module(tokens, labels=tokens)[0].backward()
        nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        stepper.step()
        stepper.zero_grad()
    return {name: tensor.cpu() for name, tensor in module.state_dict().items()}


@pytest.mark.parametrize(
    ("model", "optimizer"),
    [("gpt2", "adamw"), ("bert", "adam"), ("llama", "adafactor"), ("llama", "fused_adamw"), ("mixed", "sgd")],
)
@on_sim()
def test_training_matches_the_host_on_any_stream(model: str, optimizer: str) -> None:
    expected = trained(model, optimizer, "cpu")
    assert_close(trained(model, optimizer, SIM), expected)
    with torch.Stream(SIM):
        assert_close(trained(model, optimizer, SIM), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@on_sim()
def test_half_precision_matches_the_host_to_its_rounding(dtype: torch.dtype) -> None:
    tolerance = 2 * torch.finfo(dtype).eps
    assert_close(trained("llama", "sgd", SIM, dtype), trained("llama", "sgd", "cpu", dtype), rtol=0, atol=tolerance)


@on_sim()
def test_autocast_lowers_products_and_keeps_sums_in_fp32() -> None:
    layer = nn.Linear(4, 4, device=SIM)
    with torch.autocast(SIM, torch.bfloat16):
        output = layer(full(1))
        assert (output.dtype, output.sum().dtype, output.exp().dtype) == (torch.bfloat16, torch.float32, torch.float32)
    output.sum().backward()
    assert layer.weight.grad is not None
    assert_close(layer.weight.grad.cpu(), torch.ones(4, 4))


@on_sim()
def test_generation_matches_the_host() -> None:
    torch.manual_seed(0)
    host: Any = MODELS["llama"]().eval()
    prompt = torch.tensor([[3, 4, 5]])
    with torch.inference_mode():
        actual = copy.deepcopy(host).to(SIM).generate(prompt.to(SIM), max_new_tokens=5)
        assert actual.tolist() == host.generate(prompt, max_new_tokens=5).tolist()
