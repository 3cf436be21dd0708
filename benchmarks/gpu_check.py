"""Parity, memory budgets and speed on this machine's accelerators, or else on the simulated device. Needs no network.

Paste what it prints into a bug report. The checks have processes of their own, so this one never uses a device.
"""

import argparse
import functools
import logging
import os
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import attrs
import device_checks
import standard_job
import torch
import torch.distributed as dist
from device_checks import Check, Settings
from from_source import unmet
from jobs import Job

import zcore
from zcore_zoo import simdevice, spawn

CHECKS_SECONDS, ALL_SECONDS = 330, 580  # for all the checks; for those and the benchmarks
PER_JOB = 12  # checks that share their processes, which take seconds to start on a GPU
JOB_SECONDS, WAIT_SECONDS = 120, 30  # for such a job; for a rank that waits for another
SIMULATION_SLOWDOWN = 5  # of all those but the wait: it computes on CPU cores, which other work may share
MOST_RANKS = 4
LARGE_MACHINE = 64e9  # bytes, on a device and on the host, in which two trainers of 1B parameters fit side by side
COMPARISONS = ["plain FSDP2 zcore", "FSDP2-offload zcore-offload zcore-budget zcore-optimizer"]


class Machine(NamedTuple):
    """What there is to test."""

    device: str
    devices: int
    """How many are used."""
    backend: str
    description: str
    memory: int = 0
    """Of one device, if that is known."""

    def allow(self, seconds: float) -> float:
        return seconds * (SIMULATION_SLOWDOWN if self.device == "sim" else 1)


class Arrangement(NamedTuple):
    """A way to put ranks on a machine's devices."""

    title: str
    devices: Sequence[int]
    """The index of each rank's."""
    backend: str
    settings: Settings


def describe_machine() -> Machine:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return Machine("sim", 2, "simccl", "no accelerator, so the strict simulated device")
    module, count = torch.get_device_module(accelerator), torch.accelerator.device_count()
    text = f"{count} x {getattr(module, 'get_device_name', lambda: accelerator.type)()}"
    backend = dist.Backend.default_device_backend_map.get(accelerator.type, "gloo")
    if accelerator.type == "cuda" and dist.is_nccl_available():
        text += f", CUDA {torch.version.cuda or torch.version.hip}, NCCL {torch.cuda.nccl.version()}"
    memory = getattr(getattr(module, "get_device_properties", lambda index: None)(0), "total_memory", 0)
    return Machine(accelerator.type, min(count, MOST_RANKS), backend, text, memory)


def arrangements(machine: Machine) -> Iterator[Arrangement]:
    common: Settings = {"device": machine.device, "timeout": WAIT_SECONDS}
    if machine.devices > 1:
        yield Arrangement(
            f"{machine.devices} ranks with a device each", range(machine.devices), machine.backend, common
        )
    # By default a lone rank would keep its weights whole, and send nothing.
    sending = {"sharding": {"name": "bucket", "always_send": True}, "placement": {"name": "static", "optimizer": 1}}
    yield Arrangement("1 rank that sends to itself", [0], machine.backend, common | sending)
    if machine.device in ("sim", *dist.Backend.backend_capability["gloo"]):
        yield Arrangement("2 ranks on one device", [0, 0], "gloo", common)


def take_device(machine: Machine, arrangement: Arrangement, rank: int) -> None:
    logging.disable(logging.WARNING)  # some cases are meant to overflow, or to be warned of
    warnings.simplefilter("ignore", UserWarning)
    if machine.device == "sim":
        simdevice.install(devices=range(machine.devices), strict=True)
    os.environ["LOCAL_RANK"] = str(arrangement.devices[rank])
    torch.accelerator.set_device_index(arrangement.devices[rank])


def run_in_turn(checks: Sequence[Check], settings: Settings, folder: str, rank: int) -> None:
    for passed, check in enumerate(checks, 1):
        check.run(settings)
        Path(folder, f"{passed} on {rank}").touch()
        dist.all_reduce(torch.zeros(1))  # no rank starts a check before all have passed the last


def run_checks(machine: Machine, arrangement: Arrangement, checks: Sequence[Check], deadline: float) -> list[str]:
    """Returns the titles of those that failed. A failure ends its processes, and new ones take up the next check."""
    failures, backend = [], arrangement.backend
    while checks and (left := deadline - time.monotonic()) > 0:
        job, failure = checks[:PER_JOB], None
        with tempfile.TemporaryDirectory() as folder:
            try:
                spawn(
                    functools.partial(run_in_turn, job, arrangement.settings, folder),
                    len(arrangement.devices),
                    timeout=min(left, machine.allow(JOB_SECONDS)),
                    backend=backend if backend == "gloo" else f"cpu:gloo,{machine.device}:{backend}",
                    setup=functools.partial(take_device, machine, arrangement),
                )
            except Exception as error:
                failure = f"{error!r}\n{''.join(getattr(error, '__notes__', []))[-2000:]}"
            passed = min(len(os.listdir(folder)) // len(arrangement.devices), len(job) - (failure is not None))
        for check in job[:passed]:
            print(f"ok    {check.title}", flush=True)
        if failure is not None:
            print(f"FAIL  {job[passed].title}\n{failure}", flush=True)
            failures.append(job[passed].title)
        checks = checks[passed + (failure is not None) :]
    if checks:
        print(f"FAIL  There was no time left for {len(checks)} checks, from {checks[0].title} on.", flush=True)
        failures.append(f"{len(checks)} checks did not run")
    return [f"{arrangement.title}: {title}" for title in failures]


def run_all_checks(machine: Machine, has_transformers: bool) -> list[str]:
    """The arrangements share the zoo and the time, so that one that hangs leaves the others theirs."""
    chosen, zoo = list(arrangements(machine)), list(device_checks.zoo(has_transformers))
    failures, deadline = [], time.monotonic() + machine.allow(CHECKS_SECONDS)
    for index, arrangement in enumerate(chosen):
        print(f"\n{arrangement.title}, over {arrangement.backend}", flush=True)
        essentials = device_checks.essentials(len(arrangement.devices), arrangement.backend, has_transformers)
        own_deadline = time.monotonic() + (deadline - time.monotonic()) / (len(chosen) - index)
        failures += run_checks(machine, arrangement, [*essentials, *zoo[index :: len(chosen)]], own_deadline)
    return failures


def benchmark_job(machine: Machine, has_transformers: bool) -> Job:
    """The budget is about a quarter of the training state. The steps of a turn follow each other, as overlap needs."""
    threads = max(len(os.sched_getaffinity(0)) // machine.devices, 1)
    job = Job(ranks=machine.devices, device=machine.device, bf16=True, threads=threads, rounds=2, steps=5)
    host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if machine.device == "sim":
        job = attrs.evolve(job, shape="tiny", tokens=8, device_memory="1MB", threads=1, rounds=1, steps=2)
    elif min(machine.memory, host) >= LARGE_MACHINE:
        job = attrs.evolve(job, shape="llama-1b", tokens=2048, device_memory="6GB")
    else:
        job = attrs.evolve(job, shape="llama", tokens=2048, device_memory="2GB")
    return job if has_transformers else attrs.evolve(job, shape=f"plain-{job.shape}")


def run_benchmarks(machine: Machine, has_transformers: bool, deadline: float) -> list[str]:
    job, failures = benchmark_job(machine, has_transformers), []
    print(f"\n{job.shape} in bf16, with {job.tokens} tokens per rank. The budget is {job.device_memory}.")
    print("A rank's GB is on the device, and that of all is on the host.")
    for trainers in COMPARISONS:
        try:
            results = standard_job.report(attrs.evolve(job, trainers=trainers), deadline)
        except Exception as error:
            print(f"FAIL  {error}", flush=True)
            results = []
        missing = {name for name in trainers.split() if name.startswith("zcore")} - {each.name for each in results}
        failures += [f"the benchmark of {name}" for name in sorted(missing)]
    return failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=["checks", "speed"], default=["checks", "speed"])
    parts = parser.parse_args().parts
    start, machine = time.monotonic(), spawn(describe_machine, 1)[0]
    print(f"zcore {version('zcore-kernel')}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{platform.platform()}; {machine.description}", flush=True)
    if fault := unmet("transformers>=5.17"):
        print(f"Skipping the language models of transformers: {fault}.")
    if machine.device == "sim":
        try:
            simdevice.build()
        except zcore.ZcoreError as error:
            sys.exit(f"There is no accelerator, and {error}")
    failures = run_all_checks(machine, not fault) if "checks" in parts else []
    failures += run_benchmarks(machine, not fault, start + machine.allow(ALL_SECONDS)) if "speed" in parts else []
    print(f"\n{len(failures)} failed, in {time.monotonic() - start:.0f} s", *failures, sep="\n  ")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
