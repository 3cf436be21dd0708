"""Trains GPT-2 124M with each trainer in turn, and compares their step time and peak memory.

Each run is a fresh set of processes. Rounds alternate between the trainers, so that drift affects all alike.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import GPT2Config, GPT2LMHeadModel

import zcore

Build = Callable[[], Any]
Trainer = tuple[torch.nn.Module, torch.optim.Optimizer | None]
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)
DEVICE = ACCELERATOR or torch.device("cpu")
WARM_UP = 2


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def floor(build: Build) -> Trainer:
    """Forward and backward alone."""
    return build().to(DEVICE), None


def ddp(build: Build) -> Trainer:
    model = torch.nn.parallel.DistributedDataParallel(build().to(DEVICE), gradient_as_bucket_view=True)
    return model, adamw(model)


def fsdp2(build: Build) -> Trainer:
    model = build()
    for block in model.transformer.h:
        fully_shard(block)
    fully_shard(model)
    return model, adamw(model)


def zcore_stage_3(build: Build) -> Trainer:
    engine = zcore.launch(stage=3, offload="none" if ACCELERATOR else "host")
    model = build()
    return engine.prepare(model, adamw(model))


TRAINERS = {"floor": floor, "DDP": ddp, "FSDP2": fsdp2, "zcore": zcore_stage_3}


def peak_memory() -> int:
    if ACCELERATOR:
        return torch.accelerator.max_memory_allocated()
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


def run_rank(options: argparse.Namespace) -> None:
    if ACCELERATOR:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE))
    torch.manual_seed(0)
    config = GPT2Config(n_layer=options.layers, use_cache=False)
    model, optimizer = TRAINERS[options.rank_of](lambda: GPT2LMHeadModel(config))
    torch.manual_seed(1 + dist.get_rank())
    seconds = []
    for _ in range(WARM_UP + options.steps):
        tokens = torch.randint(config.vocab_size, (1, options.tokens)).to(DEVICE)
        dist.barrier()
        start = time.perf_counter()
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()
        last_loss = loss.item()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(peak_memory(), device=DEVICE)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps({"seconds": statistics.median(seconds[WARM_UP:]), "peak": peak.item(), "loss": last_loss}))
    dist.destroy_process_group()


def run_job(name: str, options: argparse.Namespace) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={options.ranks}", __file__, *sys.argv[1:], f"--rank-of={name}"]
    job = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{name} failed:\n{job.stderr}")
    return json.loads(job.stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=6, help="timed steps in each run")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128, help="per rank")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        run_rank(options)
        return
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in options.trainers}
    for round_ in range(options.rounds):
        for name in options.trainers[:: -1 if round_ % 2 else 1]:
            runs[name].append(run_job(name, options))
            print(f"round {round_ + 1}, {name}: {runs[name][-1]['seconds']:.2f} s", file=sys.stderr)
    medians = {name: statistics.median(run["seconds"] for run in own) for name, own in runs.items()}
    print(f"torch {torch.__version__}, {options.ranks} {DEVICE.type} ranks, {options.tokens} tokens per rank")
    print(f"{'trainer':9}{'s per step':>11}{'range':>13}{'peak GB':>9}{'speed / FSDP2':>15}{'last loss':>11}")
    for name, own in runs.items():
        times, peak = [run["seconds"] for run in own], max(run["peak"] for run in own)
        spread = f"{min(times):.2f}-{max(times):.2f}"
        speed = f"{medians['FSDP2'] / medians[name]:.2f}" if "FSDP2" in medians else ""
        print(f"{name:9}{medians[name]:11.2f}{spread:>13}{peak / 1e9:9.2f}{speed:>15}{own[-1]['loss']:11.4f}")


if __name__ == "__main__":
    main()
