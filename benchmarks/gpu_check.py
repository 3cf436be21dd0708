"""Parity, memory budgets and speed on this machine's accelerators, or else on the simulated device. Needs no network.

Paste what it prints into a bug report. The checks have processes of their own, so this one never uses a device.
"""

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

import device_checks
import standard_job
import torch
import torch.distributed as dist
from device_checks import Check, Settings
from from_source import unmet
from jobs import Job

import zcore
from zcore_zoo import simdevice, spawn

CHECKS_SECONDS, BENCHMARK_SECONDS = 380, 95  # for all the checks; for each of the two benchmarks
PER_JOB = 12  # checks that share their processes, which take seconds to start on a GPU
JOB_SECONDS, WAIT_SECONDS = 120, 30  # for such a job; for a rank that waits for another
SIMULATION_SLOWDOWN = 5  # of all those but the wait: it computes on CPU cores, which other work may share
MOST_RANKS = 4


class Machine(NamedTuple):
    """What there is to test."""

    device: str
    devices: int
    """How many are used."""
    backend: str
    description: str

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
    return Machine(accelerator.type, min(count, MOST_RANKS), backend, text)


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


def run_benchmarks(machine: Machine, has_transformers: bool) -> list[str]:
    shape, tokens = ("tiny", 8) if machine.device == "sim" else ("gpt2", 1024)
    shape, failures = shape if has_transformers else f"plain-{shape}", []
    print(f"\n{shape}, fp32, {tokens} tokens per rank. A rank's GB is on the device, and that of all is on the host.")
    for trainers in ("FSDP2 zcore", "FSDP2-offload zcore-offload"):
        job = Job(trainers=trainers, shape=shape, tokens=tokens, ranks=machine.devices, device=machine.device, rounds=5)
        try:
            standard_job.report(job, time.monotonic() + machine.allow(BENCHMARK_SECONDS))
        except Exception as error:
            print(f"FAIL  {error}", flush=True)
            failures.append(f"the benchmark of {trainers}")
    return failures


def main() -> int:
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
    failures = [*run_all_checks(machine, not fault), *run_benchmarks(machine, not fault)]
    print(f"\n{len(failures)} failed, in {time.monotonic() - start:.0f} s", *failures, sep="\n  ")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
