"""The processor time of the training thread, for Llama-3-8B's 291 tensors at a tiny width on 2 ranks over sockets.

The operators are so small that this is nearly all Python, which is what bounds a step on a fast GPU.
"""

import argparse
import cProfile
import functools
import pstats
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import zcore
from zcore_zoo import spawn

_Step = Callable[[], None]
_SHAPE = {"hidden_size": 32, "intermediate_size": 112, "num_hidden_layers": 32, "vocab_size": 256}
_SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 1}


def build() -> Any:
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **_SHAPE))


def loop(model: Any, optimizer: torch.optim.Optimizer, clip: Callable[[], object]) -> _Step:
    tokens = torch.randint(_SHAPE["vocab_size"], (1, 8))

    def step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        clip()
        optimizer.step()
        optimizer.zero_grad()

    return step


def adamw(model: Any) -> torch.optim.Optimizer:
    """On a GPU, torch chooses `foreach` by itself."""
    return torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=True)


def plain(model: Any) -> _Step:
    return loop(model, adamw(model), lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True))


def fsdp2(model: Any) -> _Step:
    mesh = init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return plain(model)


def ours(model: Any, **settings: Any) -> _Step:
    """Each block is a unit, as it is under FSDP2."""
    block = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    engine = zcore.launch(sharding={"name": "bucket", "shared_memory": False}, unit_size=block, **settings)
    return loop(*engine.prepare(model, adamw(model)), lambda: engine.clip_grad_norm_(model, 1.0))


TRAINERS: dict[str, Callable[[Any], _Step]] = {
    "plain": plain,
    "FSDP2": fsdp2,
    "zcore": ours,
    "zcore-auto": functools.partial(ours, placement="auto"),
}


def measure(name: str, steps: int, profile: str | None) -> float:
    """The median milliseconds of a step. Each trainer has processes of its own, since some watch every operator."""
    step, times = TRAINERS[name](build()), []
    for _ in range(4 + steps):
        start = time.thread_time()
        step()
        times.append(1e3 * (time.thread_time() - start))
    if profile:
        with cProfile.Profile() as profiler:
            step()
        if torch.distributed.get_rank() == 0:
            pstats.Stats(profiler).sort_stats(profile).print_stats(70)
    return statistics.median(times[4:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--rounds", type=int, default=5, help="in which the trainers take turns")
    parser.add_argument("--steps", type=int, default=10, help="in each round")
    parser.add_argument("--profile", choices=["tottime", "cumtime"], help="also print a profile of one step")
    options = parser.parse_args()
    build()  # so that the ranks need not import it
    times: dict[str, list[float]] = {name: [] for name in options.trainers}
    for _ in range(options.rounds):
        for name, found in times.items():
            found.append(max(spawn(functools.partial(measure, name, options.steps, options.profile), 2)))
    first = options.trainers[0]
    print(f"| Trainer | Milliseconds | Time over {first}'s | Range |\n|---|---|---|---|")
    for name, found in times.items():
        ratios = [mine / theirs for mine, theirs in zip(found, times[first], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"| {name} | {statistics.median(found):.0f} | {statistics.median(ratios):.2f} | {spread} |")


if __name__ == "__main__":
    main()
