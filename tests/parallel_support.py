"""Trains a model on ranks that share batches, beside plain PyTorch on the distinct ones."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import zcore

CONTEXT, TENSOR = {"name": "context", "size": 2}, {"name": "tensor", "size": 2}
VOCABULARY = 64
_FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "olmo2": {},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}


def language_model(family="llama", **changes):
    import transformers

    options = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    options |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
    options |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None} | _FAMILIES.get(family, {}) | changes
    attention = options.pop("attn_implementation", None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **options)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm, self.dropout = heads, nn.LayerNorm(width), nn.Dropout(0.2)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        rows, length, width = x.shape
        normed = self.norm(x)
        q, k, v = (each(normed).view(rows, length, self.heads, -1) for each in (self.query, self.key, self.value))
        turn = torch.arange(length).cos()[:, None]
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        attended = F.scaled_dot_product_attention(q * turn, k * turn, v, is_causal=True)
        x = x + self.dropout(self.out(attended.transpose(1, 2).reshape(rows, length, width)))
        x = self.mix(x) if hasattr(self, "mix") else x
        return x + self.down(self.dropout(F.gelu(self.up(x))))


class Decoder(nn.Module):
    """As people write one: it takes positions and the number of heads from its own shapes and attributes."""

    def __init__(self, width=16, sequence_dim=1):
        super().__init__()
        torch.manual_seed(0)
        self.sequence_dim = sequence_dim
        self.embedding, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(32, width)
        self.blocks = nn.ModuleList(Block(width, heads=4) for _ in range(2))
        self.head = nn.Linear(width, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        tokens = tokens.movedim(self.sequence_dim, 1).contiguous()
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.size(1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x / 4)


def decoder_loss(model, batch):
    logits = model(batch["input_ids"].movedim(1, model.sequence_dim))
    return F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), batch["labels"][:, 1:].reshape(-1))


def text(step, share, length=13, rows=2):
    """Its first row is padded, and its second has a prompt whose labels are ignored."""
    ids = torch.randint(1, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(100 * step + share))
    mask = torch.ones_like(ids)
    mask[0, max(length - 2 - share, 2) :] = 0
    labels = ids.masked_fill(mask == 0, -100)
    labels[-1, : length // 2] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def own_loss(model, batch):
    return model(**batch).loss


def train(model, optimizer, shares, data=text, loss_of=own_loss, steps=range(3), device="cpu"):
    """With clipping. Returns each step's norm, and its loss on each share. A batch brings its own random numbers."""
    history = []
    for step in steps:
        losses = {}
        for share in shares:
            batch = {
                key: value.to(device) if torch.is_tensor(value) else value for key, value in data(step, share).items()
            }
            torch.manual_seed(10 * step + share)
            loss = loss_of(model, batch)
            (loss / len(shares)).backward()
            losses[share] = float(loss.detach())
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        history.append((float(norm), losses))
    return history


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.2, momentum=0.9)


def check_parity(model, topology, data=text, loss_of=own_loss, steps=3, **settings):
    """On every rank. Returns the engine, the model and the plain one, all trained."""
    with zcore.launch(topology=topology) as engine:  # the plain model must not train under a budget's guard
        plain, shares = copy.deepcopy(model), range(engine.data_size)
    expected = train(plain, sgd(plain), shares, data, loss_of, range(steps))
    engine = zcore.launch(topology=topology, timeout=60, **settings)
    model, optimizer = engine.prepare(model, sgd(model))
    actual = train(model, optimizer, [engine.data_rank], data, loss_of, range(steps), engine.device)
    expected = [(norm, {engine.data_rank: losses[engine.data_rank]}) for norm, losses in expected]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)
    return engine, model, plain
