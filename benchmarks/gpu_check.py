"""Parity, memory budgets and speed on this machine's accelerators, or else on the simulated device. Needs no network.

Paste what it prints into a bug report. Each check has processes of its own, so this one never uses a device.
"""

import functools
import logging
import platform
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import standard_job
import torch
import torch.distributed as dist
from jobs import Job
from torch.testing import assert_close

import zcore
from zcore_zoo import compare, model_zoo, simdevice, spawn

ACCELERATOR = torch.accelerator.current_accelerator()
CHECKS_UNTIL, END = 360, 580  # seconds
PER_JOB = 8
SETTINGS: list[dict[str, Any]] = [
    {"stage": 3},
    {"stage": 2, "sharding": "tensor", "offload": "host"},
    {"stage": 3, "precision": "bf16", "placement": "auto", "init": True},
    {"stage": 1, "placement": "static"},
    {"stage": 3, "precision": "fp16", "placement": "host", "offload": "nvme"},
]


def describe_hardware() -> tuple[str, int, str]:
    if ACCELERATOR is None or not torch.accelerator.is_available():
        return "sim", 2, "no accelerator, so the simulated device"
    module, count = torch.get_device_module(ACCELERATOR), torch.accelerator.device_count()
    text = f"{count} x {getattr(module, 'get_device_name', lambda: ACCELERATOR.type)()}"
    if ACCELERATOR.type == "cuda":
        text += f", CUDA {torch.version.cuda or torch.version.hip}, NCCL {torch.cuda.nccl.version()}"
    return ACCELERATOR.type, min(count, 4), text


def on_device(device: str, body: Callable[[], None]) -> None:
    logging.disable(logging.WARNING)  # some cases are meant to overflow, or to be warned of
    warnings.simplefilter("ignore", UserWarning)
    if device == "sim":
        simdevice.install()
    torch.accelerator.set_device_index(dist.get_rank() % torch.accelerator.device_count())
    body()


def parity(device: str, runs: list[tuple[str, dict[str, Any]]]) -> None:
    for name, settings in runs:
        try:
            compare(name, device=device, timeout=60, **settings)
        except Exception as error:
            raise AssertionError(f"{name} with {settings}: {error}") from error


def budget(device: str, placement: str) -> None:
    """The state is four times the budget, apart from what the device's libraries keep for themselves."""

    def train(model: Any, optimizer: Any) -> dict[str, torch.Tensor]:
        for _ in range(3):
            model(torch.ones(4, 512, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return {key: value.cpu() for key, value in model.state_dict().items()}

    def build() -> tuple[Any, Any]:
        torch.manual_seed(0)
        layers = 32 * dist.get_world_size() * (1 if device == "sim" else 4)
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(layers)))
        return model, torch.optim.AdamW(model.parameters(), eps=1e-3)

    model, optimizer = build()
    expected, state = train(model.to(device), optimizer), sum(4 * each.nbytes for each in model.parameters())
    model, optimizer = build()
    torch.accelerator.empty_cache()
    limit = torch.accelerator.memory_reserved() + state // dist.get_world_size() // 4
    torch.accelerator.reset_peak_memory_stats()
    with zcore.launch(device=device, placement=placement, device_memory=limit, timeout=60) as engine:
        assert_close(train(*engine.prepare(model, optimizer)), expected)
    assert torch.accelerator.max_memory_allocated() <= limit


def checks(device: str, ranks: int) -> Iterator[tuple[str, Callable[[], None]]]:
    for placement in ("auto", "host"):
        yield f"a budget of a quarter of the state, {placement}", functools.partial(budget, device, placement)
    experts = {"topology": {"name": "expert", "size": ranks}}
    moe = [(name, each | experts) for name, each in zip(model_zoo.get_sub_registry("moe"), SETTINGS, strict=False)]
    yield "experts", functools.partial(parity, device, moe)
    yield "a checkpoint", functools.partial(checkpoint, device)
    entries = [entry for entry in model_zoo.values() if "cpu_only" not in entry.tags]
    for start in range(0, len(entries), PER_JOB):
        runs = []
        for index, entry in enumerate(entries[start : start + PER_JOB], start):
            entry.preload()
            settings = SETTINGS[index % len(SETTINGS)]
            runs.append((entry.name, settings | {"precision": "fp32"} if "fp32_only" in entry.tags else settings))
        yield f"parity, {runs[0][0]} to {runs[-1][0]}", functools.partial(parity, device, runs)


def checkpoint(device: str) -> None:
    with tempfile.TemporaryDirectory() as own, zcore.launch(device=device, placement="host", timeout=60) as engine:
        dist.broadcast_object_list(folder := [own])
        model, _ = engine.prepare(torch.nn.Linear(64, 64))
        engine.save(folder[0], model=model)
        expected = model.state_dict(), torch.rand(4, device=device)
        model.weight.data.zero_()
        engine.load(folder[0], model=model)
        assert_close((model.state_dict(), torch.rand(4, device=device)), expected, rtol=0, atol=0)


def main() -> int:
    start, failures = time.monotonic(), 0
    device, ranks, hardware = spawn(describe_hardware, 1)[0]
    print(f"zcore {version('zcore-kernel')}, torch {torch.__version__}, Python {platform.python_version()}")
    print(f"{platform.platform()}; {hardware}; {ranks} ranks\n")
    if device == "sim":
        simdevice.build()
    for title, body in checks(device, ranks):
        try:
            if (left := start + CHECKS_UNTIL - time.monotonic()) < 0:
                raise TimeoutError("There was no time left for it.")
            spawn(functools.partial(on_device, device, body), ranks, timeout=min(left + 30, 120))
            print(f"ok    {title}", flush=True)
        except Exception as error:
            failures += 1
            print(f"FAIL  {title}\n{error!r}\n{''.join(getattr(error, '__notes__', []))[-2000:]}", flush=True)
    shape, tokens = ("tiny", 8) if device == "sim" else ("gpt2", 1024)
    print(f"\n{shape}, fp32, {tokens} tokens per rank. A rank's GB is on the device, and that of all is on the host.")
    for trainers in ("FSDP2 zcore", "FSDP2-offload zcore-offload"):
        job = Job(trainers=trainers, shape=shape, tokens=tokens, ranks=ranks, device=device, rounds=5)
        try:
            standard_job.report(job, start + END)
        except ChildProcessError as error:
            failures += 1
            print(f"FAIL  {error}")
    print(f"\n{failures} failed, in {time.monotonic() - start:.0f} s")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
