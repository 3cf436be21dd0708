"""Train a small mixture-of-experts language model on Python's own manual, and show each expert's load.

torchrun --nproc-per-node 2 moe.py    # needs zcore-shard-bucket and zcore-moe-ep
"""

import argparse
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import zcore
from zcore_moe_ep import MoE, router_loss

WIDTH, HEADS, LAYERS, LENGTH, BATCH = 96, 4, 2, 64, 8


class Block(nn.Module):
    """Attention, and then a mixture of experts."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.moe = MoE(WIDTH, WIDTH, experts, top_k=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.moe(self.norm2(x))


class Model(nn.Module):
    """A small language model over bytes."""

    def __init__(self, experts: int) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(experts) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.bytes(tokens) + self.places))


def main(options: argparse.Namespace, engine: zcore.Engine) -> None:
    torch.manual_seed(0)
    with engine.init():
        model = Model(options.experts)
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=3e-3))
    windows = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, LENGTH + 1, 1)
    layers = [module for module in model.modules() if isinstance(module, MoE)]
    torch.manual_seed(1 + engine.data_rank)
    for step in range(1, options.steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(engine.device)
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        engine.backward(loss + router_loss(model))
        engine.clip_grad_norm_(model, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, options.steps) or step % 50 == 0:
            loads = torch.stack([layer.tokens_per_expert for layer in layers])
            dist.all_reduce(loads)
            if engine.rank == 0:
                print(f"step {step}: loss {loss.item():.3f}")
                for index, shares in enumerate((loads / loads.sum(1, keepdim=True)).tolist()):
                    print(f"  layer {index}, load by expert:", *(f"{share:4.0%}" for share in shares))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--size", type=int, help="the ranks that divide the experts (default: all)")
    parser.add_argument("--context", type=int, help="the ranks that divide each sequence (needs zcore-context)")
    arguments = parser.parse_args()
    experts, context = {"name": "expert", "size": arguments.size}, {"name": "context", "size": arguments.context}
    try:
        with zcore.launch(topology=experts if arguments.context is None else [experts, context]) as launched:
            main(arguments, launched)
    except zcore.ZcoreError as failure:
        sys.exit(f"zcore: {failure}")
