"""One expert layer's forward and backward on 2 CPU ranks, beside DeepSpeed's MoE with the same weights and tokens.

Both divide the experts over both ranks and drop nothing. They take turns in the same processes.
"""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import zcore
from zcore_moe_ep import MoE

HIDDEN, INNER, EXPERTS, TOKENS, ROUNDS, WARM_UP = 512, 2048, 8, 1024, 20, 4
LEANINGS = {"even": 0.0, "skewed": 1.0}  # added to the logits of expert 0, whose standard deviation is 1


def build_deepspeed(ours: MoE) -> Any:
    import deepspeed
    from deepspeed.moe.layer import MoE as Theirs

    deepspeed.init_distributed("gloo")
    expert = nn.Sequential(nn.Linear(HIDDEN, INNER, bias=False), nn.GELU(), nn.Linear(INNER, HIDDEN, bias=False))
    options = {"drop_tokens": False, "use_rts": False, "top2_2nd_expert_sampling": False}
    layer = Theirs(HIDDEN, expert, EXPERTS, ep_size=2, k=2, **options)
    layer.set_deepspeed_parallelism()
    state, own = ours.state_dict(), layer.deepspeed_moe.experts.deepspeed_experts
    with torch.no_grad():
        layer.deepspeed_moe.gate.wg.weight.copy_(state["router.weight"])
        for index, expert in enumerate(own, dist.get_rank() * len(own)):
            expert[0].weight.copy_(state["experts.up_proj"][index])
            expert[2].weight.copy_(state["experts.down_proj"][index])
    return layer


def timed(layer: nn.Module, call: Callable[[torch.Tensor], torch.Tensor], tokens: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    call(tokens.detach().requires_grad_()).square().mean().backward()
    dist.barrier()
    seconds = time.perf_counter() - start
    layer.zero_grad()
    return seconds


def run_rank() -> None:
    # At stage 1, as in DeepSpeed's bare layer, the router's gradient is not reduced during backward.
    engine = zcore.launch(device="cpu", stage=1, topology={"name": "expert", "size": 2})
    torch.manual_seed(0)
    ours = MoE(HIDDEN, INNER, EXPERTS, top_k=2, gated=False)
    router = nn.init.orthogonal_(ours.router.weight).detach().clone()
    theirs = build_deepspeed(ours)
    engine.prepare(ours)
    torch.manual_seed(1 + engine.rank)
    for name, leaning in LEANINGS.items():
        tokens = torch.randn(1, TOKENS, HIDDEN) + leaning * router[0]
        with torch.no_grad():
            torch.testing.assert_close(ours(tokens), theirs(tokens)[0])
        rounds = [
            (timed(ours, ours, tokens), timed(theirs, lambda x: theirs(x)[0], tokens)) for _ in range(WARM_UP + ROUNDS)
        ][WARM_UP:]
        mine, other = (statistics.median(column) for column in zip(*rounds, strict=True))
        low, _, high = statistics.quantiles(b / a for a, b in rounds)
        if engine.rank == 0:
            print(
                f"{name}: busiest expert {ours.tokens_per_expert.max() / (2 * TOKENS):.0%}; zcore {mine * 1e3:.0f} ms, "
                f"DeepSpeed {other * 1e3:.0f} ms; {other / mine:.2f} times as fast, quartiles {low:.2f}-{high:.2f}"
            )
    engine.close()


if __name__ == "__main__":
    if "RANK" in os.environ:
        run_rank()
    else:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        sys.exit(subprocess.call([sys.executable, *launcher, __file__], env=os.environ | {"OMP_NUM_THREADS": "1"}))
