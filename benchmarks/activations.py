"""What `activations="auto"` fits into a budget, and what that costs in time. docs/activations.md has the results."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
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
_WARM_UP = 4  # steps. A placement settles in two, and the heap of the simulated device in two more.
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


class Seconds(NamedTuple):
    """The CPU time of a step, in all of its threads."""

    total: float
    user: float
    """Without the system's, which is mostly page faults. A GPU's allocator keeps its memory, and would have none."""


def serve(way: str, budget: int, orders: Connection) -> None:
    """Takes a step for each core that it is sent, on that core, and answers with its `Seconds`."""
    torch.set_num_threads(1)
    simdevice.install()
    steps = training("timed", TIMED_SHAPE, way, "sim", device_memory=budget)
    while (core := orders.recv()) is not None:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), {core})
        start, user = time.process_time(), os.times().user
        next(steps)
        orders.send(Seconds(time.process_time() - start, os.times().user - user))


@contextlib.contextmanager
def serving(way: str, budget: int) -> Iterator[Connection]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=serve, args=(way, budget, theirs), daemon=True)
    process.start()
    theirs.close()
    yield ours
    ours.send(None)
    process.join()


def step_together(pipes: Sequence[Connection], cores: Sequence[int]) -> list[Seconds]:
    for pipe, core in zip(pipes, cores, strict=True):
        pipe.send(core)
    return [pipe.recv() for pipe in pipes]


def speed_over_checkpointing(way: str, budget: int, rounds: int) -> list[tuple[float, float]]:
    """For each round, in all and in user time.

    Both take a step at once on one core, so that whatever slows the machine slows them alike.
    """
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    with serving("checkpointing", 0) as peer, serving(way, budget) as job:
        for _ in range(_WARM_UP):  # on a core each, since zcore then times its operators to choose what it recomputes
            step_together([peer, job], [first, last])
        pairs = [step_together([peer, job], [first, first]) for _ in range(rounds)]
    return [(theirs.total / ours.total, theirs.user / ours.user) for theirs, ours in pairs]


def speed(options: argparse.Namespace) -> None:
    peaks = {way: run("timed", TIMED_SHAPE, way, "sim").peak for way in ("unchanged", "checkpointing", "save_on_cpu")}
    budgets = sorted([peaks["checkpointing"], *(int(share * peaks["unchanged"]) for share in SHARES)])
    print(f"| Way | Device memory | Speed over checkpointing's | Range | In user time alone |\n{'|---' * 5}|")
    speeds = {}
    for way, size in [*peaks.items(), *(("zcore", budget) for budget in budgets)]:
        total, user = zip(*speed_over_checkpointing(way, size, options.rounds), strict=True)
        speeds[way, size] = statistics.median(total)
        figures = f"{speeds[way, size]:.2f} | {min(total):.2f}-{max(total):.2f} | {statistics.median(user):.2f}"
        print(f"| {way} | {format_size(size)} | {figures} |", flush=True)
    if options.plot:
        draw(speeds, options.plot)


def draw(speeds: dict[tuple[str, int], float], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes = figure.subplots()
    ours = [(size / 1e6, speed) for (way, size), speed in speeds.items() if way == "zcore"]
    axes.plot(*zip(*ours, strict=True), "o-", color="#1f6fb4", label="zcore, given that budget")
    others = [(way, size, speed) for (way, size), speed in speeds.items() if way != "zcore"]
    for (way, size, speed), marker in zip(others, "s^D", strict=True):
        axes.plot(size / 1e6, speed, marker, color="#606060", label=f"plain PyTorch, {way}")
    axes.set(xlabel="device memory, MB", ylabel="speed over checkpointing's", xlim=0)
    axes.set_ylim(0, 1.1 * max(speeds.values()))
    axes.set_title("A Llama of 12 layers on the simulated device")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)


PARTS = {"device": on_the_device, "tokens": most_tokens, "cpu": on_the_cpu, "speed": speed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rounds", type=int, default=5, help="of the timing")
    parser.add_argument("--plot", type=Path, help="an image file to draw the speeds in")
    parser.add_argument("--dir", help="a folder on a real disk (default: the temporary one)")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    simdevice.build()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
