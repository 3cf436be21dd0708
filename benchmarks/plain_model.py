"""A language model of GPT-2's proportions in plain PyTorch, for machines that have no transformers."""

import types
from typing import NamedTuple

import torch
from torch import nn


class Output(NamedTuple):
    """A tuple, so that FSDP2 finds the tensor in it."""

    loss: torch.Tensor


class LanguageModel(nn.Module):
    """It is called as a transformers model is, and has a tied head too."""

    def __init__(self, layers: int, width: int, heads: int, vocabulary: int, positions: int = 2048) -> None:
        super().__init__()
        self.config = types.SimpleNamespace(vocab_size=vocabulary)
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(positions, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, heads, 4 * width, activation="gelu", batch_first=True, norm_first=True)
            for _ in range(layers)
        )
        self.norm = nn.LayerNorm(width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> Output:
        length = input_ids.size(1)
        hidden = self.tokens(input_ids) + self.positions.weight[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, hidden.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = nn.functional.linear(self.norm(hidden), self.tokens.weight)
        loss = nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())
        return Output(loss)
