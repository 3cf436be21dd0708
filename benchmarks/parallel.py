"""Ranks that share a batch: what a rank holds, the speed beside DeepSpeed and torch, and the longest sequence."""

import argparse
import contextlib
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import attrs
import torch
import transformers
from jobs import Job, Ranks

import zcore
from zcore import format_size
from zcore_zoo import simdevice, spawn

COUNTED_LENGTH, BUDGET = 2048, 12_000_000
_TIMED = Job(shape="llama-22m", tokens=1024, shares_batch=True)
TIMED = [
    attrs.evolve(_TIMED, trainers="Ulysses zcore-context-sockets zcore-context", stage=3),
    attrs.evolve(_TIMED, trainers="Ulysses zcore-context-sockets zcore-context", stage=1),
    attrs.evolve(_TIMED, trainers="torch-tensor torch-tensor-split-loss zcore-tensor"),
]
_LONG = 600  # seconds


def llama(width: int, layers: int) -> Any:
    """Llama-3-8B's proportions, with 16 heads and 4 key heads."""
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "vocab_size": 2004 * width // 64}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 16, "num_key_value_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes))


def loss_on(model: Any, length: int) -> torch.Tensor:
    tokens = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(1)).to("sim")
    return model(input_ids=tokens, labels=tokens).loss


def fused_attention(query: Any, key: Any, value: Any, mask: Any = None, *usual: Any, **options: Any) -> torch.Tensor:
    """The simulated device's own attention holds the whole matrix of scores. This, like a GPU's, never does."""
    assert mask is None
    options.pop("enable_gqa", None)
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, *usual, **options)[0]


def on_the_device(function: Any, *arguments: Any) -> Any:
    simdevice.install()
    library = torch.library.Library("aten", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("scaled_dot_product_attention", fused_attention, key)
    return function(*arguments)


def on_ranks(ranks: int, function: Any, *arguments: Any) -> list[Any]:
    return spawn(functools.partial(on_the_device, function, *arguments), ranks, timeout=_LONG)


def count_activations(topology: str | None) -> tuple[int, float]:
    """At stage 1, a second micro-batch finds the whole weights and gradients there. So all that it adds is counted."""
    model = llama(128, 8)
    if topology is None:
        model.to("sim")
    else:
        zcore.launch(device="sim", stage=1, topology=topology).prepare(model)
    loss_on(model, 16).backward()
    simdevice.reset_peak()
    before, loss = simdevice.used(), loss_on(model, COUNTED_LENGTH)
    loss.backward()
    return simdevice.peak() - before, loss.item()


def count_weights(topology: Any, stage: int) -> int:
    """With two tokens and no gradients, the device holds next to nothing but weights."""
    engine = zcore.launch(device="sim", stage=stage, topology=topology)
    model = llama(256, 8)
    shard = sum(parameter.nbytes for parameter in model.parameters()) // engine.world_size
    engine.prepare(model)
    simdevice.reset_peak()
    for _ in range(3):  # later passes prefetch
        with torch.no_grad():
            loss_on(model, 2)
    return simdevice.peak() - shard * (stage == 3)  # at stage 2 a shard is a part of the gathered weight


def counted(options: argparse.Namespace) -> None:
    print(f"| Activations of {COUNTED_LENGTH} tokens | Most on a rank | Over plain PyTorch's | Loss |\n{'|---' * 4}|")
    [(plain, expected)] = on_ranks(1, count_activations, None)
    print(f"| Plain PyTorch | {format_size(plain)} | 1 | {expected:.5f} |")
    for ranks in (1, 2, 4):
        most, loss = max(on_ranks(ranks, count_activations, "context"))
        print(f"| context, size {ranks} | {format_size(most)} | {most / plain:.3f} | {loss:.5f} |", flush=True)
    print(f"\n| Gathered weights on 4 ranks | Undivided | tensor, size 2 | Ratio |\n{'|---' * 4}|")
    for stage in (3, 2):
        whole, half = (max(on_ranks(4, count_weights, each, stage)) for each in ("data", {"name": "tensor", "size": 2}))
        print(f"| Stage {stage} | {format_size(whole)} | {format_size(half)} | {half / whole:.3f} |", flush=True)


def time_in_turns(job: Job) -> None:
    """Each trainer has processes of its own, which sleep while another's take a step."""
    names = job.trainers.split()
    seconds: dict[str, list[float]] = {name: [] for name in names}
    losses: dict[str, list[float]] = {name: [] for name in names}
    with contextlib.ExitStack() as stack:
        ranks = {name: stack.enter_context(Ranks(name, job)) for name in names}
        for turn in range(job.rounds):
            for name in names[:: -1 if turn % 2 else 1]:
                seconds[name].append(ranks[name].turn(1))
                losses[name].append(ranks[name].figures["loss"])
    for name in names:
        ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds[names[-1]], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        apart = max(abs(theirs / ours - 1) for theirs, ours in zip(losses[name], losses[names[-1]], strict=True))
        times = f"{statistics.median(seconds[name]):.2f} | {middle:.2f} | {low:.2f}-{high:.2f}"
        print(f"| {name} | {job.stage} | {times} | {apart:.0e} |", flush=True)
        assert apart < 1e-5, f"{name} and {names[-1]} do not train alike: {losses}"


def speed(options: argparse.Namespace, jobs: list[Job]) -> None:
    print(f"| Trainer | Stage | Seconds a step | Time over zcore's | Quartiles | Losses differ by |\n{'|---' * 6}|")
    for job in jobs:
        time_in_turns(attrs.evolve(job, rounds=options.rounds))


def peak_in_training(topology: str, length: int) -> int:
    engine = zcore.launch(device="sim", topology=topology, placement="auto", device_memory=BUDGET)
    model = llama(128, 2)
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))
    for _ in range(2):
        loss_on(model, length).backward()
        optimizer.step()
        optimizer.zero_grad()
    return simdevice.peak()


def longest_sequence(topology: str, ranks: int, guess: int) -> int:
    """To within 5%."""
    fitting, failing = 0, math.inf
    while failing > max(1.05 * fitting, fitting + 1):
        try:
            fits = max(on_ranks(ranks, peak_in_training, topology, guess)) <= BUDGET
        except torch.OutOfMemoryError:
            fits = False
        fitting, failing = (guess, failing) if fits else (fitting, guess)
        guess = int(min(1.3 * fitting, (fitting + failing) / 2) if fitting else failing / 1.3)
    return fitting


def longest(options: argparse.Namespace) -> None:
    print(f"| Topology | Ranks | Longest sequence in {format_size(BUDGET)} | Over one rank's |\n{'|---' * 4}|")
    alone = longest_sequence("data", 1, 700)
    print(f"| data | 1 | {alone} | 1 |", flush=True)
    for topology, ranks in (("data", 4), ("context", 2), ("context", 4)):
        length = longest_sequence(topology, ranks, alone * (ranks if topology == "context" else 1))
        print(f"| {topology} | {ranks} | {length} | {length / alone:.2f} |", flush=True)


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "bytes": counted,
    "context": functools.partial(speed, jobs=TIMED[:2]),
    "tensor": functools.partial(speed, jobs=TIMED[2:]),
    "longest": longest,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=7, help="of the timing")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.LlamaForCausalLM  # noqa: B018  # so that forked ranks need not import it
    simdevice.build()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
