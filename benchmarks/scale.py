"""How the engine's own work grows: with the number of tensors, and with the number of ranks.

Many ranks are simulated by one, on torch's fake process group, whose collectives only copy locally. Rank 0 also decides
the meetings, so that is timed apart, with the requests of all ranks and no sockets.
"""

import functools
import json
import statistics
import time
from collections import Counter
from typing import Any
from unittest import mock

import attrs
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  # it registers the backend

import zcore
from zcore._runtime.control import coordinator
from zcore._runtime.control.discovery import Cluster, Location
from zcore._runtime.control.meetings import Answer, Kind, Request, Verdict
from zcore._runtime.control.peers import Peers
from zcore_zoo import live_bytes, spawn


def step_seconds(model: Any, optimizer: Any, width: int) -> float:
    start = time.process_time()
    model(torch.ones(1, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.process_time() - start


def many_tensors(count: int) -> tuple[float, float]:
    """The seconds of `prepare`, and of a step beyond plain PyTorch's."""
    model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(count // 2)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    plain = statistics.median(step_seconds(model, optimizer, 4) for _ in range(3))
    engine, start = zcore.launch(device="cpu", offload="host"), time.process_time()
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    preparing = time.process_time() - start
    return preparing, statistics.median([step_seconds(model, optimizer, 4) for _ in range(5)][2:]) - plain


def one_of_many(ranks: int) -> tuple[int, int, int, int, float]:
    """A rank's bytes between steps; and in one, its meetings, their bytes, its collectives and its other seconds."""
    counts: Counter[str] = Counter()

    def as_if_all_asked_alike(peers: Peers, request: Request) -> Answer:
        counts.update(meetings=1, said=len(json.dumps(attrs.asdict(request, recurse=False))))
        values = {Kind.GRADIENTS: [request.touched, request.holding], Kind.TOGETHER: request.value and [request.value]}
        value = values.get(Kind(request.kind), request.value)
        return Answer(
            verdict=Verdict.GO, kind=request.kind, number=peers.number + 1, value=value, freed=request.dropped
        )

    def counted(group: Any, collective: Any, *args: Any, **options: Any) -> Any:
        start, work = time.process_time_ns(), collective(group, *args, **options)
        counts.update(collectives=1, nanoseconds=time.process_time_ns() - start)
        return work

    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    mock.patch.dict(dist.Backend.default_device_backend_map, cpu="fake").start()
    mock.patch.object(Peers, "_ask", as_if_all_asked_alike).start()
    one_host = Cluster([Location("one host", None, None)] * ranks, 0)
    mock.patch("zcore._runtime.control.peers.discover", return_value=one_host).start()
    for name in ["allreduce", *(each for each in vars(dist.ProcessGroup) if each.endswith("_coalesced"))]:
        stock = getattr(dist.ProcessGroup, name)
        mock.patch.object(dist.ProcessGroup, name, functools.partialmethod(counted, stock)).start()
    engine, before = zcore.launch(device="cpu", offload="host"), live_bytes()
    with engine.init():
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(24)))
    model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
    times = []
    for _ in range(9):
        counts.clear()
        times.append(step_seconds(model, optimizer, 1024) - counts["nanoseconds"] / 1e9)
    seconds = statistics.median(times[2:])
    return live_bytes() - before, counts["meetings"], counts["said"], counts["collectives"], seconds


def deciding(ranks: int) -> float:
    """The seconds that rank 0 takes to decide a meeting."""
    deciding = coordinator.Coordinator(ranks, 600, lambda ranks: {}, lambda rank: None)
    start = time.process_time()
    for rank in range(ranks):
        deciding.arrive(rank, Request(kind=Kind.FORWARD, subject="a pass", value=[[0]]), lambda answer: None)
    return time.process_time() - start


def main() -> None:
    print("tensors  prepare, s  the engine's part of a step, s")
    for count in (1000, 10_000):
        preparing, stepping = spawn(functools.partial(many_tensors, count), 2, timeout=900)[0]
        print(f"{count:7}{preparing:12.2f}{stepping:12.2f}", flush=True)
    print("\n24 layers of 1,024 x 1,024, AdamW, stage 3")
    print("ranks  MB held  meetings  their bytes  collectives  step, ms  deciding a meeting, ms")
    for ranks in (8, 512, 4096):
        held, meetings, said, collectives, seconds = spawn(functools.partial(one_of_many, ranks), 1)[0]
        counts = f"{ranks:5}{held / 1e6:9.2f}{meetings:10}{said:13}{collectives:13}"
        least = min(deciding(ranks) for _ in range(5))  # a full garbage collection falls into some
        print(f"{counts}{seconds * 1e3:10.0f}{least * 1e3:12.1f}", flush=True)


if __name__ == "__main__":
    main()
