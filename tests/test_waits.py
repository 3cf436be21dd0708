"""Closing does not outwait a frozen rank, and a shortage that passes does no harm."""

import contextlib
import multiprocessing
import os
import resource
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from support import prepared, stack, train
from zcore_zoo import spawn


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("leave", ["close", "exit"])
def test_a_rank_leaves_although_rank_zero_is_frozen(leave, tmp_path):
    """`spawn` would not do, since it waits for every rank."""

    def rank(rank):
        os.environ.update(GLOO_SOCKET_IFNAME="lo")
        torch.set_num_threads(1)
        dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=rank, world_size=2)
        engine, model, optimizer = prepared(timeout=3)
        train(model, optimizer)
        dist.barrier()
        if rank == 0:
            os.kill(os.getpid(), signal.SIGSTOP)
        if leave == "close":
            engine.close()

    ranks = [multiprocessing.get_context("fork").Process(target=rank, args=(index,)) for index in range(2)]
    try:
        for process in ranks:
            process.start()
        ranks[1].join(120)
        assert ranks[1].exitcode == 0
    finally:
        for process in ranks:
            process.kill()
            process.join()


@contextlib.contextmanager
def no_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    with contextlib.ExitStack() as taken:
        with contextlib.suppress(OSError):
            while True:
                taken.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def test_a_rank_serves_again_after_a_shortage_of_descriptors():
    """Ranks 1 and 2 have had no need to connect to each other before."""

    def rank(rank):
        _, model, _ = prepared(sharding="tensor", timeout=30)
        if rank == 1:
            with no_descriptors():
                dist.barrier()
                time.sleep(1)
        else:
            dist.barrier()
        assert_close(model.state_dict(), stack().state_dict())

    spawn(rank, 3)
