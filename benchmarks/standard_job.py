"""Trains GPT-2 124M with each trainer in turn, and compares their step time and peak memory.

Each run is a fresh set of processes. Rounds alternate between the trainers, so that drift affects all alike.
"""

import argparse
import atexit
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from process import disk_traffic, peak_resident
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


def zcore_nvme(build: Build) -> Trainer:
    engine = zcore.launch(stage=3, offload="nvme")
    model = build()
    return engine.prepare(model, adamw(model))


def deepspeed_nvme(build: Build) -> Trainer:
    """Its engine is both the model and the optimizer."""
    import deepspeed

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    offload = {"device": "nvme", "nvme_path": folder, "pipeline_read": True, "pipeline_write": True}
    buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), 5_000_000)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
        "zero_optimization": {"stage": 3, "sub_group_size": 10_000_000, "offload_optimizer": offload, **buckets},
        "aio": {"block_size": 1 << 20, "queue_depth": 16, "intra_op_parallelism": 2},
    }
    model = build()
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    return engine, engine


TRAINERS = {"floor": floor, "DDP": ddp, "FSDP2": fsdp2, "zcore": zcore_stage_3}
ON_DISK = {"DeepSpeed-nvme": deepspeed_nvme, "zcore-nvme": zcore_nvme}


def peak_memory() -> int:
    if ACCELERATOR:
        return torch.accelerator.max_memory_allocated()
    return peak_resident()


def run_rank(options: argparse.Namespace) -> None:
    if ACCELERATOR:
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(DEVICE))
    torch.manual_seed(0)
    config = GPT2Config(n_layer=options.layers, use_cache=False)
    model, optimizer = (TRAINERS | ON_DISK)[options.rank_of](lambda: GPT2LMHeadModel(config))
    torch.manual_seed(1 + dist.get_rank())
    seconds = []
    for _ in range(WARM_UP + options.steps):
        tokens = torch.randint(config.vocab_size, (1, options.tokens)).to(DEVICE)
        dist.barrier()
        start, traffic = time.perf_counter(), torch.tensor(disk_traffic(), device=DEVICE)
        loss = model(input_ids=tokens, labels=tokens).loss
        getattr(model, "backward", torch.Tensor.backward)(loss)
        if optimizer is not None:
            optimizer.step()
        model.zero_grad()
        last_loss = loss.item()
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = torch.tensor(peak_memory(), device=DEVICE)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    traffic = torch.tensor(disk_traffic(), device=DEVICE) - traffic
    dist.all_reduce(traffic)
    if dist.get_rank() == 0:
        figures = {"seconds": statistics.median(seconds[WARM_UP:]), "peak": peak.item(), "loss": last_loss}
        print(json.dumps(figures | dict(zip(("read", "written"), traffic.tolist(), strict=True))))
    dist.destroy_process_group()


def run_job(name: str, options: argparse.Namespace) -> dict[str, float]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, f"--nproc-per-node={options.ranks}", __file__, *sys.argv[1:], f"--rank-of={name}"]
    job = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if job.returncode:
        sys.exit(f"{name} failed:\n{job.stderr}")
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith('{"seconds"')))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS | ON_DISK, default=list(TRAINERS))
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
    peer = next((name for name in ("FSDP2", "DeepSpeed-nvme") if name in runs), options.trainers[0])
    print(f"{'trainer':15}{'s per step':>11}{'range':>13}{'peak GB':>9}{'speed':>7}{'last loss':>11}  GB read, written")
    for name, own in runs.items():
        times, peak, last = [run["seconds"] for run in own], max(run["peak"] for run in own), own[-1]
        spread = f"{min(times):.2f}-{max(times):.2f}"
        print(
            f"{name:15}{medians[name]:11.2f}{spread:>13}{peak / 1e9:9.2f}{medians[peer] / medians[name]:7.2f}"
            f"{last['loss']:11.4f}  {last['read'] / 1e9:.2f}, {last['written'] / 1e9:.2f}"
        )
    print(f"Speed is against {peer}. Disk traffic is that of all ranks in one step.")


if __name__ == "__main__":
    main()
