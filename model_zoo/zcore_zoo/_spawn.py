"""Runs a function on real ranks."""

import contextlib
import faulthandler
import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import zcore

_SHOW_STACKS = signal.SIGXCPU  # which no test or engine has a use for
_SHOWING_SECONDS = 0.3

_inherited: list[object] = []


def spawn(
    fn: Callable[..., Any],
    world_size: int,
    *,
    timeout: float = 180,
    backend: str = "gloo",
    setup: Callable[[int], object] | None = None,
) -> list[Any]:
    """Run `fn` on each rank of a new group, and return the results or raise what the first rank to fail raised.

    `fn` may take no argument, the rank, or the rank and the world size. Ranks are forked, so it may be a closure,
    unless this process has already used an accelerator: then they start afresh, and `fn` must be picklable.
    `setup` is called with the rank before the group is made, to install or choose a device.
    After `timeout` seconds it raises a TimeoutError, with a note of where each rank's threads are.
    """
    if not isinstance(world_size, int) or world_size < 1:
        raise zcore.ZcoreError(f"spawn needs a world_size of at least 1, not {world_size!r}.")
    _import_for_all_ranks()
    context: Any = multiprocessing.get_context("spawn" if _accelerator_is_in_use() else "fork")
    with tempfile.TemporaryDirectory(prefix="zcore-") as folder:
        pipes, ranks = [], []
        try:
            for rank in range(world_size):
                ours, theirs = context.Pipe()
                join = functools.partial(_join, setup, backend, folder, rank, world_size)
                ranks.append(context.Process(target=_run_rank, args=(join, fn, rank, world_size, theirs)))
                ranks[-1].start()
                theirs.close()
                pipes.append(ours)
            return _collect(pipes, ranks, timeout, folder)
        finally:
            for process in ranks:
                process.kill()
                process.join()
            for pipe in pipes:
                pipe.close()


@functools.cache
def _import_for_all_ranks() -> None:
    """Forked ranks inherit the engine and the strategies. Importing them would take longer than most tests do."""
    zcore.launch  # noqa: B018
    for kind in (
        "sharding",
        "placement",
        "activations",
        "offload",
        "topology",
        "transforms",
        "observers",
        "checkpoints",
    ):
        for name in (factories := zcore.installed(kind)):
            with contextlib.suppress(zcore.ZcoreError):  # a launch that names it will say what is wrong
                factories[name]


def _accelerator_is_in_use() -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and getattr(torch.get_device_module(accelerator), "is_initialized", lambda: True)()


def _collect(pipes: list[Connection], ranks: list[Any], timeout: float, folder: str) -> list[Any]:
    results: dict[int, Any] = {}
    deadline = time.monotonic() + timeout
    while waiting := [pipe for rank, pipe in enumerate(pipes) if rank not in results]:
        ready = wait(waiting, max(deadline - time.monotonic(), 0))
        if not ready:
            late = [pipes.index(pipe) for pipe in waiting]
            error = TimeoutError(f"Ranks {late} did not finish in {timeout:g} s.")
            error.add_note(_stacks({rank: ranks[rank].pid for rank in late}, folder))
            raise error
        failures = []
        for rank, pipe in enumerate(pipes):
            if pipe in ready:
                try:
                    failed_at, results[rank] = pickle.loads(pipe.recv_bytes())
                except EOFError:
                    ranks[rank].join()
                    raise ChildProcessError(f"Rank {rank} died with exit code {ranks[rank].exitcode}.") from None
                failures += [(failed_at, rank)] if failed_at else []
        if failures:
            raise results[min(failures)[1]]
    return [results[rank] for rank in range(len(pipes))]


def _stacks(processes: dict[int, int], folder: str) -> str:
    """faulthandler writes them even where the interpreter itself is stuck."""
    files = {rank: file for rank in processes if (file := Path(folder, f"stacks-{rank}")).exists()}
    for rank in files:
        os.kill(processes[rank], _SHOW_STACKS)
    time.sleep(_SHOWING_SECONDS)
    return "\n".join(f"On rank {rank}:\n{file.read_text()}" for rank, file in files.items())


def _join(setup: Callable[[int], object] | None, backend: str, folder: str, rank: int, world_size: int) -> None:
    faulthandler.register(_SHOW_STACKS, os.open(f"{folder}/stacks-{rank}", os.O_WRONLY | os.O_CREAT))
    _forget_inherited_groups()
    if setup is not None:
        setup(rank)
    dist.init_process_group(backend, init_method=f"file://{folder}/store", rank=rank, world_size=world_size)


def _run_rank(join: Callable[[], None], fn: Callable[..., Any], rank: int, world_size: int, pipe: Connection) -> None:
    gc.freeze()  # a collection would visit, and so copy, every page that came from the parent
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size), GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    with contextlib.suppress(AttributeError, OSError):  # gloo's thread spins if it preempts the one with its lock
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["OMP_NUM_THREADS"] = "1"  # or accelerate undoes the next line
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    try:
        join()
        parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
        wanted = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
        report = pickle.dumps((None, fn(*(rank, world_size)[:wanted])))
    except BaseException as error:
        report = pickle.dumps((time.monotonic(), _portable(error, rank)))
    sys.stdout.flush()
    sys.stderr.flush()
    pipe.send_bytes(report)
    # The interpreter now shuts down as a script's would, but the sockets stay open until every rank is done.
    parent = multiprocessing.parent_process()
    assert parent is not None
    threading.Thread(target=parent.join, name="zcore").start()


def _forget_inherited_groups() -> None:
    """A forked rank has its parent's process groups without their threads, so destroying them would hang."""
    if dist.is_initialized():
        c10d: Any = dist.distributed_c10d
        tables = [table for table in vars(c10d).values() if isinstance(table, dict) and dist.group.WORLD in table]
        _inherited.append(list(c10d._world.pg_map))
        for table in [*tables, c10d._world.tags_to_pg]:
            table.clear()
        c10d._update_default_pg(None)
        c10d._unregister_all_process_groups()
        c10d._world.group_count = 0


def _portable(error: BaseException, rank: int) -> BaseException:
    story = f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error))}"
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = AssertionError(f"{type(error).__name__}: {error}")
    copy.add_note(story)
    return copy
