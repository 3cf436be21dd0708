"""The standard job, GPT-2 124M with fp32 AdamW at stage 3 on 2 ranks of one thread, and variations of it.

A shared machine's speed drifts by more than the trainers differ. So each peer takes turns with zcore, step by step,
and each round gives one ratio. There is no room for all the peers at once.
"""

import argparse
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs
import torch
from jobs import Job, Ranks

JOBS = {
    "standard": Job(trainers="floor DDP FSDP2 DeepSpeed zcore-sockets zcore", warm_up=3, rounds=9),
    "tiny-layers": Job(trainers="plain FSDP2 zcore", shape="tiny", ranks=1, tokens=8, rounds=15, steps=5),
    "tiny-layers-2-ranks": Job(trainers="DDP FSDP2 zcore", shape="tiny", tokens=8, rounds=7, steps=3),
    "llama": Job(shape="llama"),
    "1024-tokens": Job(tokens=1024),
    "4-micro-batches": Job(micro_batches=4),
    "4-ranks": Job(ranks=4),
    "stage-2": Job(stage=2),
    "stage-1": Job(stage=1),
    "disk": Job(trainers="DeepSpeed-nvme DeepSpeed-nvme-piped zcore-nvme"),
}


@attrs.frozen
class Result:
    """One trainer's measurements on one job."""

    name: str
    seconds: list[float]
    ratios: list[float]
    """Its time over the last trainer's, in each round."""
    share: int
    figures: dict[str, float]
    """Of its first steps, which are the same batches for every trainer."""
    last: dict[str, float]


def compare(job: Job, deadline: float = math.inf) -> Iterator[Result | ChildProcessError]:
    """A result for each trainer, or a peer's failure."""
    *peers, own = job.trainers.split()
    with Ranks(own, job, deadline) as ours:
        first, our_seconds = ours.figures, []
        for name in peers:
            try:
                with Ranks(name, job, deadline) as theirs:
                    figures, seconds = theirs.figures, {theirs: list[float](), ours: []}
                    for round_ in range(job.rounds):
                        for ranks in list(seconds)[:: -1 if round_ % 2 else 1]:
                            seconds[ranks].append(ranks.turn(job.steps))
            except ChildProcessError as error:
                if str(error).startswith(f"{own} failed"):
                    raise
                yield error
                continue
            our_seconds += seconds[ours]
            ratios = [peer / mine for peer, mine in zip(*seconds.values(), strict=True)]
            yield Result(name, seconds[theirs], ratios, theirs.share, figures, theirs.figures)
        yield Result(own, our_seconds or [ours.turn(job.steps)], [1.0], ours.share, first, ours.figures)


def report(job: Job, deadline: float = math.inf) -> list[Result]:
    print(f"{'trainer':21}{'s per step':>11}{'/ zcore':>9}{'range':>11}{'rank GB':>9}{'all GB':>8}{'loss':>9}")
    results = []
    for each in compare(job, deadline):
        if isinstance(each, ChildProcessError):
            print(str(each).splitlines()[0], str(each).strip().splitlines()[-1], flush=True)
            continue
        results.append(each)
        spread, last = f"{min(each.ratios):.2f}-{max(each.ratios):.2f}", each.last
        traffic = f"  {last['read'] / 1e9:.2f} GB read, {last['written'] / 1e9:.2f} written" * ("nvme" in each.name)
        print(
            f"{each.name:21}{statistics.median(each.seconds):11.3f}{statistics.median(each.ratios):9.2f}{spread:>11}"
            f"{last['peak'] / 1e9:9.2f}{each.share / 1e9:8.2f}{each.figures['loss']:9.4f}{traffic}",
            flush=True,
        )
    _against_peers({each.name: each for each in results})
    return results


def _against_peers(results: dict[str, Result]) -> None:
    times = {name: statistics.median(each.ratios) for name, each in results.items()}
    for peer in [name for name in results if name.startswith(("FSDP2", "plain"))]:
        for name in [name for name in results if name.startswith("zcore")]:
            speed, memory = times[peer] / times[name], results[name].share / results[peer].share
            print(f"{name}: {speed:.2f} times {peer}'s speed, and {memory:.2f} of its memory on the host")
    if {"plain", "FSDP2", "zcore"} <= results.keys():
        step = 1e3 * statistics.median(results["zcore"].seconds)
        ours, theirs = ((times[name] - times["plain"]) * step for name in ("zcore", "FSDP2"))
        print(f"beyond plain PyTorch's step: zcore {ours:.0f} ms, FSDP2 {theirs:.0f} ms")


def plot(results: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure, shown = Figure(figsize=(8, 2.4), layout="constrained"), [each for each in results if each.name != "floor"]
    names = [each.name for each in shown]
    panels = {
        "Time per step, as a multiple of zcore's": [statistics.median(each.ratios) for each in shown],
        "Peak memory of all ranks, GB": [each.share / 1e9 for each in shown],
    }
    for axes, (title, values) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        bars = axes.barh(names, values, color=["#1f6fb4" if "zcore" in name else "#a0a0a0" for name in names])
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(xlabel=title, xticks=[], frame_on=False, xlim=(0, 1.15 * max(values)), ylim=(len(names) - 0.5, -0.5))
    figure.suptitle("GPT-2 124M on 2 CPU ranks: less is better")
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=[name for name in JOBS if name != "disk"])
    parser.add_argument("--trainers", nargs="+", help="default: each job's own. zcore@FOLDER runs another checkout.")
    parser.add_argument("--rounds", type=int, help="default: each job's own")
    parser.add_argument("--plot", type=Path, help="draw the standard job")
    options = parser.parse_args()
    print(f"torch {torch.__version__}. A rank's GB is the largest peak RSS, and that of all counts shared pages once.")
    for title in options.jobs:
        print(f"\n{title}", flush=True)
        trainers = " ".join(options.trainers or [JOBS[title].trainers])
        job = attrs.evolve(JOBS[title], trainers=trainers, rounds=options.rounds or JOBS[title].rounds)
        results = report(job)
        if options.plot and title == "standard":
            plot(results, options.plot)
        if len(results) < len(job.trainers.split()):
            parser.exit(1)


if __name__ == "__main__":
    main()
