"""The models whose activations are fitted to a budget, and the ways of training them that are compared."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import zcore

# Llama-3-8B at 1/64 of its width. Its heads of 128 would be two of this one.
_NARROW = {"vocab_size": 2004, "hidden_size": 64, "intermediate_size": 224, "num_hidden_layers": 32}
_NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1, "use_cache": False}
_REAL_VOCABULARY = {"vocab_size": 49152, "use_cache": False, "tie_word_embeddings": True}


class _Block(nn.Module):
    """Attention and an MLP, with dropout after each."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList([nn.LayerNorm(width), nn.LayerNorm(width)])
        self.mix, self.dropout = nn.Linear(width, 3 * width), nn.Dropout(0.1)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        queries, keys, values = self.mix(self.norms[0](x))[:, None].chunk(3, -1)
        x = x + self.dropout(F.scaled_dot_product_attention(queries, keys, values, is_causal=True)[:, 0])
        return x + self.dropout(self.mlp(self.norms[1](x)))


class HomeMade(nn.Module):
    """It returns logits, and multiplies by its embedding's weight to get them."""

    def __init__(self, words: int = 2004, width: int = 64, layers: int = 32) -> None:
        super().__init__()
        self.embedding, self.norm = nn.Embedding(words, width), nn.LayerNorm(width)
        self.blocks = nn.Sequential(*(_Block(width) for _ in range(layers)))
        nn.init.normal_(self.embedding.weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.norm(self.blocks(self.embedding(tokens))) @ self.embedding.weight.T


def _from(name: str, **sizes: Any) -> Callable[[], nn.Module]:
    cls = getattr(transformers, name)
    return lambda: cls(cls.config_class(**sizes))


def _llama(width: int, layers: int, **others: Any) -> Callable[[], nn.Module]:
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": max(width // 256, 1)}
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": layers}
    return _from("LlamaForCausalLM", **sizes, **heads, **others)


MODELS: dict[str, Callable[[], nn.Module]] = {
    "Llama": _from("LlamaForCausalLM", **_NARROW),
    "Gemma 2": _from("Gemma2ForCausalLM", **_NARROW, head_dim=64),
    "home-made": HomeMade,
    "small": _llama(128, 2, **_REAL_VOCABULARY),
    "SmolLM2": lambda: transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32, use_cache=False
    ).train(),
    "timed": _llama(256, 12, vocab_size=8016, use_cache=False),
}


def loss_of(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    if isinstance(model, HomeMade):
        return F.cross_entropy(model(tokens)[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    return model(input_ids=tokens, labels=tokens).loss


def training(name: str, shape: tuple[int, int], way: str, device: str = "cpu", **settings: Any) -> Iterator[float]:
    """Takes a step each time that it is asked for a loss. Every way but "zcore" is plain PyTorch."""
    torch.manual_seed(0)
    model: Any = MODELS[name]()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    if way == "zcore":
        zcore.launch(placement="auto", device=device, **settings).prepare(model, optimizer)
    else:
        model.to(device)
    if way == "checkpointing":
        _checkpoint(model)
    around: Any = torch.autograd.graph.save_on_cpu if way == "save_on_cpu" else contextlib.nullcontext
    words = model.embedding.num_embeddings if isinstance(model, HomeMade) else model.config.vocab_size
    generator = torch.Generator().manual_seed(1)
    while True:
        with around():
            loss = loss_of(model, torch.randint(words, shape, generator=generator).to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _checkpoint(model: Any) -> None:
    if not isinstance(model, HomeMade):
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
        return
    for block in model.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
