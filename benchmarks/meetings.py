"""Meetings among many real processes, which run only the control layer: their time, and rank 0's threads.

The ranks share this machine's cores, so a meeting's time is mostly theirs. Rank 0's own processor time is what would
remain on a cluster.
"""

import argparse
import gc
import multiprocessing
import socket
import statistics
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import attrs
import torch
import torch.distributed as dist

from zcore._runtime.control.peers import Peers

_LOOPBACK = "127.0.0.1"
_TIMEOUT = 300


class Figures(NamedTuple):
    """Rank 0's, for one meeting. Each is the median."""

    threads: int
    processor_seconds: float
    seconds: float


@attrs.frozen(eq=False)
class _Membership:
    """All that the control layer asks of a process group. A real one would connect every pair of ranks."""

    _rank: int
    _size: int
    _store: dist.Store

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    def get_group_store(self) -> dist.Store:
        return self._store


def _run_rank(rank: int, size: int, meetings: int, port: int, results: Connection) -> None:
    group: Any = _Membership(rank, size, dist.TCPStore(_LOOPBACK, port))
    peers, rows = Peers(group, torch.device("cpu"), _TIMEOUT), []
    for _ in range(2 * meetings):
        processor, start = time.process_time(), time.perf_counter()
        peers.agree("the step", {"lr of group 0": "0.001"})
        rows.append((threading.active_count(), time.process_time() - processor, time.perf_counter() - start))
    if rank == 0:
        results.send(Figures(*map(statistics.median_low, zip(*rows[meetings:], strict=True))))
    peers.start_leaving()
    peers.finish_leaving()


def measure(size: int, meetings: int = 20) -> Figures:
    context = multiprocessing.get_context("fork")
    figures, results = context.Pipe(duplex=False)
    listener = socket.create_server((_LOOPBACK, 0), backlog=socket.SOMAXCONN)
    port = listener.getsockname()[1]
    ranks = [context.Process(target=_run_rank, args=(rank, size, meetings, port, results)) for rank in range(size)]
    gc.freeze()  # a collection would copy every page that a rank has from this process
    try:
        for process in ranks:
            process.start()
        _store = dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
        if not figures.poll(_TIMEOUT):
            raise TimeoutError(f"{size} ranks did not finish in {_TIMEOUT} s.")
        ranks[0].join(_TIMEOUT)  # it leaves once all have, so none sees it killed
        return figures.recv()
    finally:
        for process in filter(lambda process: process.pid, ranks):
            process.kill()
            process.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 16, 256])
    print("| Processes | Rank 0's threads | Its processor time, ms | The meeting, ms |\n|---|---|---|---|")
    for size in parser.parse_args().ranks:
        threads, processor, seconds = measure(size)
        print(f"| {size} | {threads} | {1e3 * processor:.2f} | {1e3 * seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
