"""The standard job, GPT-2 124M with fp32 AdamW at stage 3 on 2 ranks of one thread, and variations of it.

Each run is a fresh set of processes. Rounds alternate between the trainers, so that all meet the same machine.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from process import PeakShare, disk_traffic, peak_resident

Run = dict[str, float]
WARM_UP = 2


@attrs.frozen(kw_only=True)
class Job:
    trainers: str = "DDP FSDP2 DeepSpeed zcore"
    shape: str = "gpt2"
    stage: int = 3
    ranks: int = 2
    tokens: int = 128
    micro_batches: int = 1
    steps: int = 5
    device: str = "cpu"


JOBS = {
    "standard": Job(trainers="floor DDP FSDP2 DeepSpeed zcore-sockets zcore"),
    "tiny-layers": Job(trainers="plain FSDP2 zcore", shape="tiny", ranks=1, tokens=8, steps=30),
    "llama": Job(shape="llama", steps=3),
    "1024-tokens": Job(tokens=1024, steps=2),
    "4-micro-batches": Job(micro_batches=4, steps=2),
    "4-ranks": Job(ranks=4, steps=3),
    "stage-2": Job(stage=2, steps=3),
    "stage-1": Job(stage=1, steps=3),
    "disk": Job(trainers="DeepSpeed-nvme DeepSpeed-nvme-piped zcore-nvme", steps=3),
}


def build(shape: str) -> Any:
    import transformers

    if shape == "llama":  # SmolLM2-135M's
        sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
        heads = {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **sizes, **heads))
    sizes = {"n_layer": 48, "n_embd": 16, "n_head": 2, "vocab_size": 64} if shape == "tiny" else {}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False, **sizes))


def run_rank(name: str, job: Job, folder: Path) -> None:
    from trainers import TRAINERS

    if job.device == "sim":
        from zcore_zoo import simdevice

        simdevice.install()
    device, rank = torch.device(job.device), int(os.environ["RANK"])
    if device.type != "cpu":
        torch.accelerator.set_device_index(rank % torch.accelerator.device_count())
    backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
    backend = backend if backend == "gloo" else f"cpu:gloo,{device.type}:{backend}"
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=job.ranks)

    def from_all(*numbers: int) -> torch.Tensor:
        rows = [torch.empty(len(numbers), dtype=torch.int64) for _ in range(job.ranks)]
        dist.all_gather(rows, torch.tensor(numbers))
        return torch.stack(rows)

    share = PeakShare(from_all(os.getpid()).flatten().tolist())
    share.sampling.set()
    if rank == 0:
        share.start()
    torch.manual_seed(0)
    model = build(job.shape)
    vocabulary, trainer = model.config.vocab_size, TRAINERS[name](model, job.stage, device)
    torch.manual_seed(1 + rank)

    def step() -> tuple[float, float]:
        batches = torch.randint(vocabulary, (job.micro_batches, 1, job.tokens)).to(device)
        from_all(0)
        start = time.perf_counter()
        for index, tokens in enumerate(batches, 1):
            with trainer.micro_batch(index == len(batches)):
                loss = trainer.model(input_ids=tokens, labels=tokens).loss
                trainer.backward(loss / len(batches))
        trainer.step()
        trainer.model.zero_grad()
        value = loss.item()  # on an accelerator, this waits for the step
        from_all(0)
        return time.perf_counter() - start, value

    for _ in range(WARM_UP):
        step()
    share.sampling.clear()
    before = from_all(*disk_traffic()).sum(0)
    seconds, losses = zip(*(step() for _ in range(job.steps)), strict=True)
    read, written = ((from_all(*disk_traffic()).sum(0) - before) / job.steps).tolist()
    peak = from_all(peak_resident() if device.type == "cpu" else torch.accelerator.max_memory_allocated()).max()
    if rank == 0:
        figures = {"seconds": statistics.median(seconds), "loss": losses[-1], "peak": peak.item(), "share": share.peak}
        (folder / "figures").write_text(json.dumps(figures | {"read": read, "written": written}))
    dist.destroy_process_group()


def run(name: str, job: Job, timeout: float = 1800) -> Run:
    """Raises a ChildProcessError with the end of what the ranks printed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        log = afterwards.enter_context(Path(folder, "log").open("w+"))
        command = [sys.executable, __file__, "--rank-of", json.dumps([name, attrs.asdict(job), folder])]
        sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks))
        ranks, deadline = [], time.monotonic() + timeout
        for rank in map(str, range(job.ranks)):
            own = sizes | {"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
            ranks.append(
                afterwards.enter_context(subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log))
            )
            afterwards.callback(ranks[-1].kill)
        while (codes := {each.poll() for each in ranks}) != {0}:
            if codes - {0, None} or time.monotonic() > deadline:
                raise ChildProcessError(f"{name} failed:\n{Path(folder, 'log').read_text()[-3000:]}")
            time.sleep(0.2)
        return json.loads(Path(folder, "figures").read_text())


def report(runs: dict[str, list[Run]]) -> None:
    medians = {name: statistics.median(each["seconds"] for each in own) for name, own in runs.items()}
    print(f"{'trainer':21}{'s per step':>11}{'range':>15}{'/ zcore':>9}{'rank GB':>9}{'all GB':>8}{'last loss':>11}")
    for name, own in runs.items():
        times, last, ours = [each["seconds"] for each in own], own[-1], list(medians.values())[-1]
        peak, share = (max(each[key] for each in own) / 1e9 for key in ("peak", "share"))
        traffic = f"  {last['read'] / 1e9:.2f} GB read, {last['written'] / 1e9:.2f} written" * ("nvme" in name)
        print(
            f"{name:21}{medians[name]:11.3f}{f'{min(times):.3f}-{max(times):.3f}':>15}{medians[name] / ours:9.2f}"
            f"{peak:9.2f}{share:8.2f}{last['loss']:11.4f}{traffic}",
            flush=True,
        )


def plot(runs: dict[str, list[Run]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, names = Figure(figsize=(8, 2.4), layout="constrained"), [name for name in runs if name != "floor"]
    times = [statistics.median(each["seconds"] for each in runs[name]) for name in names]
    shares = [max(each["share"] for each in runs[name]) / 1e9 for name in names]
    panels = {"Seconds per step": times, "Peak memory of all ranks, GB": shares}
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        bars = axes.barh(names, values, color=["#1f6fb4" if "zcore" in name else "#a0a0a0" for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(xlabel=title, xticks=[], frame_on=False, xlim=(0, 1.15 * max(values)), ylim=(len(names) - 0.5, -0.5))
    figure.suptitle("GPT-2 124M on 2 CPU ranks: less is better")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[name for name in JOBS if name != "disk"])
    parser.add_argument("--trainers", nargs="+", help="default: each job's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="draw the standard job")
    parser.add_argument("--rank-of", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank_of:
        name, job, folder = options.rank_of
        return run_rank(name, Job(**job), Path(folder))
    print(f"torch {torch.__version__}. A rank's GB is the largest peak RSS, and that of all is their summed PSS.")
    for title in options.jobs:
        print(f"\n{title}", flush=True)
        runs: dict[str, list[Run]] = {name: [] for name in options.trainers or JOBS[title].trainers.split()}
        for round_ in range(options.rounds):
            for name in list(runs)[:: -1 if round_ % 2 else 1]:
                runs[name].append(run(name, JOBS[title]))
                print(f"round {round_ + 1}, {name}: {runs[name][-1]['seconds']:.3f} s", file=sys.stderr)
        report(runs)
        if options.plot and title == "standard":
            plot(runs, options.plot)
    return None


if __name__ == "__main__":
    main()
