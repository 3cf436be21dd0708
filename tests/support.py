"""Helpers that the kernel's tests share."""

import contextlib
import functools
import itertools
import os
import random
import re
import socket
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import zcore
from zcore_zoo import simdevice, spawn

ROOT = Path(__file__).parents[1]
SHARDS = 4 * (8 * 8 + 8) * 4 // 2  # the bytes of `stack()` on each of two ranks
_PORTS = iter(random.SystemRandom().sample(range(10_000, 32_768), 1000))  # test processes must not try the same ones


class Capacities(zcore.PlacementStrategy):
    """Notes the capacities that a rank is given at launch."""

    def place(self, units, budget):
        return []

    def watch(self, memory):
        self.memory, self.seen = memory, dict(memory.capacities)


class Evicting(zcore.PlacementStrategy):
    """Leaves everything on the device, and lets a test evict through its `memory`."""

    def watch(self, memory):
        self.memory = memory

    def place(self, units, budget):
        self.units = units
        return [zcore.UnitPlacement()] * len(units)


class PartlyPrefetched(zcore.PlacementStrategy):
    """All shards wait on the host. Units take turns at the answers, which say whether each is prefetched."""

    def __init__(self, *answers):
        self.answers = answers

    def place(self, units, budget):
        on_the_host = dict.fromkeys(("weights", "gradients", "optimizer"), "host")
        answers = zip(units, itertools.cycle(self.answers))
        return [zcore.UnitPlacement(**on_the_host, prefetch=answer) for _, answer in answers]


def free_port():
    """For a server that another process starts. The system gives out higher ones, so no socket takes it meanwhile."""
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No port is free.")


def stack(layers=4, width=8):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers)))


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def prepared(model=None, optimizer=sgd, **settings):
    engine, model = zcore.launch(**settings), stack() if model is None else model
    return engine, *engine.prepare(model, optimizer(model))


def train(model, optimizer, steps=1, width=8, ranks=None):
    """Each rank has a batch of its own. A plain model, which is the reference, gets those of all `ranks`."""
    first = next(model.parameters())
    if type(first) is not nn.Parameter:
        ranks = [dist.get_rank()]
    elif ranks is None:
        ranks = range(dist.get_world_size())
    for _ in range(steps):
        for rank in ranks:
            batch = torch.linspace(-1, 1 + rank, 2 * width, device=first.device).view(2, width)
            (model(batch).float().square().mean() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


def spawn_on_sim(fn, world_size, **options):
    def rank(rank):
        simdevice.install()
        return fn(*[rank][: fn.__code__.co_argcount - len(fn.__defaults__ or ())])

    simdevice.build()
    return spawn(rank, world_size, **options)


def spawn_on_strict_sim(fn, world_size, backend="cpu:gloo,sim:simccl", **options):
    """As on a machine with several GPUs and NCCL: each rank sees every device, and has that of its own index."""

    def setup(rank):
        simdevice.install(devices=range(world_size), strict=True)
        torch.accelerator.set_device_index(rank)

    simdevice.build()
    return spawn(fn, world_size, backend=backend, setup=setup, **options)


def torchrun(*arguments, ranks=2, python=sys.executable):
    launcher = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*launcher, f"--nproc-per-node={ranks}", *arguments]


def run(command, *, check=True, env=None, timeout=900, **options):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, timeout=timeout, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@functools.cache
def guide():
    names = {}
    for block in python_blocks("docs/writing-a-plugin.md"):
        exec(block, names)
    return names
