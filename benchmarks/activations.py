"""What `activations="auto"` fits into a budget, and what that costs in time. docs/activations.md has the results."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from long_jobs import training
from process import peak_resident

from zcore import format_size
from zcore_zoo import simdevice, spawn

BUDGET, BATCH, LENGTH = 70_000_000, 64, 128
TIMED_SHAPE, SHARES = (16, 256), (0.1, 0.5, 0.75, 1.15)  # of the unchanged model's peak
_WARM_UP = 2  # steps
_LONG = 3600  # seconds


class Run(NamedTuple):
    """Some steps of one job in a process of its own."""

    losses: list[float]
    seconds: list[float]
    peak: int


def run(name: str, shape: tuple[int, int], way: str, device: str, steps: int = 2, **settings: Any) -> Run:
    def rank() -> Run:
        if device == "sim":
            simdevice.install()
        losses, seconds, start = [], [], time.perf_counter()
        for loss in itertools.islice(training(name, shape, way, device, **settings), steps):
            losses.append(loss)
            seconds.append(time.perf_counter() - start)
            start = time.perf_counter()
        return Run(losses, seconds, simdevice.peak() if device == "sim" else peak_resident())

    return spawn(rank, 1, timeout=_LONG)[0]


def difference(one: Run, other: Run) -> str:
    return f"{max(abs(a / b - 1) for a, b in zip(one.losses, other.losses, strict=True)):.0e}"


def most_samples(name: str, way: str, fitting: int, failing: int) -> int:
    """To within 4%."""
    while failing > max(1.04 * fitting, fitting + 1):
        middle = (fitting + failing) // 2
        try:
            fits = run(name, (middle, LENGTH), way, "sim", device_memory=BUDGET).peak <= BUDGET
        except torch.OutOfMemoryError:
            fits = False
        fitting, failing = (middle, failing) if fits else (fitting, middle)
    return fitting


def on_the_device(options: argparse.Namespace) -> None:
    print(f"| Model | Unchanged | Checkpointing | zcore | Losses differ by |\n{'|---' * 5}|")
    for name in ("Llama", "Gemma 2", "home-made"):
        ways = "unchanged", "checkpointing", "zcore"
        runs = [run(name, (BATCH, LENGTH), way, "sim", device_memory=BUDGET) for way in ways]
        peaks = " | ".join(format_size(each.peak) for each in runs)
        print(f"| {name} | {peaks} | {difference(runs[0], runs[2])} |", flush=True)


def most_tokens(options: argparse.Namespace) -> None:
    by_hand, ours = most_samples("Llama", "checkpointing", 4, 20), most_samples("Llama", "zcore", 64, 256)
    print(f"Tokens in {format_size(BUDGET)}: {by_hand * LENGTH} with checkpointing, {ours * LENGTH} with zcore.")


def on_the_cpu(options: argparse.Namespace) -> None:
    print(f"| Model | Budget | Peak RSS | Unconstrained | Losses differ by | Seconds a step |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        for name, budget, offload in (("small", "1GB", "none"), ("SmolLM2", "2.5GB", {"name": "nvme", "dir": folder})):
            ours = run(name, (1, 4096), "zcore", "cpu", host_memory=budget, offload=offload)
            plain = run(name, (1, 4096), "unchanged", "cpu")
            peaks = f"{format_size(ours.peak)} | {format_size(plain.peak)}"
            times = f"{ours.seconds[-1]:.1f} against {plain.seconds[-1]:.1f}"
            print(f"| {name} | {budget} | {peaks} | {difference(ours, plain)} | {times} |", flush=True)


def serve(way: str, budget: int, orders: Connection) -> None:
    """Takes a step for each set of cores that it is sent, and answers with the CPU time of all its threads."""
    torch.set_num_threads(1)
    simdevice.install()
    steps = training("timed", TIMED_SHAPE, way, "sim", device_memory=budget)
    while cores := orders.recv():
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cores)
        start = time.process_time()
        next(steps)
        orders.send(time.process_time() - start)


def timed_together(jobs: list[tuple[str, int]], rounds: int) -> list[dict[tuple[str, int], float]]:
    """In a round all jobs take a step at once on one core, so that whatever slows the machine slows them alike."""
    pipes, cores = {}, os.sched_getaffinity(0)
    for job in jobs:
        pipes[job], theirs = multiprocessing.Pipe()
        multiprocessing.get_context("fork").Process(target=serve, args=(*job, theirs), daemon=True).start()
        theirs.close()
    seconds = []
    for allowed in [cores] * _WARM_UP + [{min(cores)}] * rounds:
        for pipe in pipes.values():
            pipe.send(allowed)
        seconds.append({job: pipe.recv() for job, pipe in pipes.items()})
    for pipe in pipes.values():
        pipe.send(None)
    return seconds[_WARM_UP:]


def speed(options: argparse.Namespace) -> None:
    peaks = {way: run("timed", TIMED_SHAPE, way, "sim").peak for way in ("unchanged", "checkpointing", "save_on_cpu")}
    budgets = sorted([peaks["checkpointing"], *(int(share * peaks["unchanged"]) for share in SHARES)])
    jobs = [*peaks.items(), *(("zcore", budget) for budget in budgets)]
    rounds = timed_together(jobs, options.rounds)
    by_hand = "checkpointing", peaks["checkpointing"]
    ratios = {job: [each[by_hand] / each[job] for each in rounds] for job in jobs}
    print(f"| Way | Device memory | Speed over checkpointing's | Range |\n{'|---' * 4}|")
    for (way, size), each in ratios.items():
        print(f"| {way} | {format_size(size)} | {statistics.median(each):.2f} | {min(each):.2f}-{max(each):.2f} |")
    if options.plot:
        draw({job: statistics.median(each) for job, each in ratios.items()}, options.plot)


def draw(speeds: dict[tuple[str, int], float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    ours = [(size / 1e6, speed) for (way, size), speed in speeds.items() if way == "zcore"]
    axes.plot(*zip(*ours, strict=True), "o-", color="#1f6fb4", label="zcore, given that budget")
    others = [(way, size, speed) for (way, size), speed in speeds.items() if way != "zcore"]
    for (way, size, speed), marker in zip(others, "s^D", strict=True):
        axes.plot(size / 1e6, speed, marker, color="#606060", label=f"plain PyTorch, {way}")
    axes.set(xlabel="device memory, MB", ylabel="speed over checkpointing's", xlim=0, ylim=0)
    axes.set_title("A Llama of 12 layers on the simulated device")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


PARTS = {"device": on_the_device, "tokens": most_tokens, "cpu": on_the_cpu, "speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, help="of the timing")
    parser.add_argument("--plot", type=Path, help="an image file to draw the speeds in")
    parser.add_argument("--dir", help="a folder on a real disk (default: the temporary one)")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    simdevice.build()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
