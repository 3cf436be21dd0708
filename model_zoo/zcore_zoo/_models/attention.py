"""Models that ranks which share a batch can divide: by their sequence, or by a plan for their matrices."""

import functools
import types
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zcore_zoo._models import language
from zcore_zoo._models.checkpointing import register_both
from zcore_zoo._registry import ModelZoo

# Every size that a plan cuts divides by 2, 3 and 4. The length divides by none of them.
_WIDTH, _HEADS, _VOCABULARY, _LENGTH = 24, 12, 60, 11
_LLAMA = {"vocab_size": _VOCABULARY, "hidden_size": _WIDTH, "intermediate_size": 36, "tie_word_embeddings": True}
_LLAMA |= {"num_attention_heads": 2 * _HEADS, "num_key_value_heads": _HEADS, "head_dim": 2}


class _Block(nn.Module):
    """Causal attention, and an MLP with dropout."""

    def __init__(self) -> None:
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(_WIDTH), nn.Dropout(0.1)
        self.query, self.key, self.value, self.out = (nn.Linear(_WIDTH, _WIDTH) for _ in range(4))
        self.up, self.down = nn.Linear(_WIDTH, 36), nn.Linear(36, _WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        normal, layers = self.norm(x), (self.query, self.key, self.value)
        query, key, value = (layer(normal).unflatten(2, (_HEADS, -1)).transpose(1, 2) for layer in layers)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.dropout(self.up(x).tanh()))


class AttentionNet(nn.Module):
    """A home-made language model. It states its plan as one of transformers does."""

    main_input_name = "tokens"
    tp_plan: ClassVar[Mapping[str, str]] = {
        **{f"blocks.*.{name}": "colwise" for name in ("query", "key", "value", "up")},
        **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
    }
    config = types.SimpleNamespace(base_model_tp_plan=tp_plan)

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.positions = nn.Embedding(_VOCABULARY, _WIDTH), nn.Parameter(torch.randn(_LENGTH, _WIDTH))
        self.blocks = nn.Sequential(_Block(), _Block())
        self.head = nn.Linear(_WIDTH, _VOCABULARY)

    def forward(self, tokens: Tensor, labels: Tensor) -> Tensor:
        logits = self.head(self.blocks(self.embedding(tokens) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def _data(name: str) -> dict[str, Tensor]:
    """The first row starts with a prompt, so the parts of a sequence have unequal numbers of labels."""
    tokens, labels = torch.randint(3, _VOCABULARY, (2, 2, _LENGTH))
    labels[0, : _LENGTH // 2] = -100
    return {name: tokens, "labels": labels}


def _loss(output: Any) -> Tensor:
    return getattr(output, "loss", output)


def register(zoo: ModelZoo) -> None:
    tags, data = ["attention", "tp_plan"], functools.partial(_data, "tokens")
    register_both(zoo, "attention_net", AttentionNet, data, _loss, lambda model: model.blocks, tags)
    llama, data = functools.partial(language.build, "llama", **_LLAMA), functools.partial(_data, "input_ids")
    tags, requires = [*tags, "transformers"], [language.requirement("llama")]
    register_both(zoo, "divisible_llama", llama, data, _loss, lambda model: model.model.layers, tags, requires)
