"""The simulated device: several indices, overheads and counts, and all that is strict."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

from sim_support import SIM, full, on_sim, unwritten
from zcore import ZcoreError
from zcore_zoo import simdevice, spawn


def on_ranks(fn, world_size=1, devices=lambda rank: None, backend="simccl"):
    simdevice.build()
    return spawn(
        fn, world_size, backend=backend, setup=lambda rank: simdevice.install(devices=devices(rank), strict=True)
    )


def returns_within(seconds, action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(seconds)
    return not thread.is_alive()


def test_each_index_has_its_own_memory_and_each_thread_its_own_index():
    def rank():
        torch.accelerator.set_device_index(1)
        here, there, seen = full(1), torch.ones(8, device="sim:0", requires_grad=True), []
        assert (here.device.index, simdevice.used(), torch.accelerator.memory_allocated(0)) == (1, 16, 32)
        returns_within(10, lambda: seen.append(torch.accelerator.current_device_index()))
        (there.to(here.device) * 3).sum().backward()
        assert seen == [0] and there.grad.device.index == 0 and there.grad.tolist() == [3] * 8

    on_ranks(rank, devices=lambda rank: [4, 5])


def test_the_wrong_index_is_an_error():
    def rank():
        first, second, event = torch.ones(2, device="sim:0"), torch.ones(2, device="sim:1"), torch.Event()
        with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
            first + second
        event.record(torch.accelerator.current_stream(1))
        with pytest.raises(RuntimeError, match="index 1 does not match recording stream's device index 0"):
            event.record()
        with pytest.raises(RuntimeError, match="there is no device sim:2"):
            torch.ones(2, device="sim:2")
        dist.all_reduce(first)
        with pytest.raises(dist.DistBackendError, match="works on sim:0, and got a tensor on sim:1"):
            dist.all_reduce(second)
        with pytest.raises(ZcoreError, match="installed with other options"):
            simdevice.install(devices=[0])

    on_ranks(rank, devices=lambda rank: [0, 1])


def test_the_default_stream_is_late():
    def rank():
        made = full(1)
        with torch.Stream(SIM):
            assert unwritten(made)
        assert made.tolist() == [1] * 4

    on_ranks(rank)


@pytest.mark.parametrize("pinned", [True, False])
def test_only_a_pageable_copy_blocks(pinned):
    def rank():
        source, target = torch.ones(4, pin_memory=pinned), torch.zeros(4, pin_memory=pinned)
        before = simdevice.counts()
        target.copy_(source.to(SIM, non_blocking=True), non_blocking=True)
        assert simdevice.counts().since(before).blocking_copies == (0 if pinned else 2)
        assert target.tolist() == [0 if pinned else 1] * 4
        torch.accelerator.synchronize()
        assert target.tolist() == [1] * 4

    on_ranks(rank)


@on_sim()
def test_operators_blocking_copies_waits_and_collectives_are_counted():
    x, host = full(1), torch.ones(4, pin_memory=True)
    mask = x > 0
    expected = [
        (lambda: x.view(2, 2).t(), (0, 0, 0, 0)),
        (lambda: (x * x).sum(), (2, 0, 0, 0)),
        (lambda: x.clone(), (0, 0, 0, 0)),
        (lambda: x.half(), (1, 0, 0, 0)),
        (lambda: x.view(2, 2).t().contiguous(), (1, 0, 0, 0)),
        (lambda: x.copy_(host, non_blocking=True), (0, 0, 0, 0)),
        (lambda: x.cpu(), (0, 1, 0, 0)),
        (lambda: float(x[0]), (0, 0, 1, 0)),
        (lambda: x[mask], (1, 0, 1, 0)),
        (lambda: x.nonzero(), (0, 0, 1, 0)),
        (torch.accelerator.synchronize, (0, 0, 1, 0)),
        (lambda: torch.accelerator.current_stream().record_event().synchronize(), (0, 0, 1, 0)),
        (lambda: torch.accelerator.current_stream().wait_stream(torch.Stream(SIM)), (0, 0, 0, 0)),
        (lambda: dist.all_reduce(x), (0, 0, 0, 1)),
    ]
    for index, (action, counts) in enumerate(expected):
        before = simdevice.counts()
        action()
        assert simdevice.counts().since(before) == counts, index


def test_segments_libraries_and_communicators_take_memory_that_no_tensor_has():
    def rank():
        simdevice.set_capacity(1000)
        simdevice.set_overheads(segment=100, communicator=300)
        tensor = full(1)
        assert (simdevice.used(), torch.accelerator.memory_reserved()) == (16, 100)
        dist.all_reduce(tensor)
        simdevice.occupy(550)
        assert torch.accelerator.get_memory_info() == (50, 1000)
        with pytest.raises(torch.OutOfMemoryError):
            full(1)
        with pytest.raises(RuntimeError, match="300 bytes cannot be taken outside the allocator, as 50 are free"):
            dist.all_reduce(tensor, group=dist.new_group())
        dist.destroy_process_group()
        assert torch.accelerator.get_memory_info() == (350, 1000)

    on_ranks(rank)


def test_a_collective_holds_up_its_stream_and_not_the_host():
    def rank(rank):
        store, total, other = dist.group.WORLD.get_group_store(), full(1 + rank), torch.Stream(SIM)
        if rank == 1:
            store.wait(["queued"])
        dist.all_reduce(total)
        dist.all_reduce(doubled := total * 2)
        if rank == 0:
            assert not returns_within(0.2, lambda: float(doubled[0]))
            with other:
                assert full(5).tolist() == [5] * 4
            store.set("queued", "")
        return doubled.tolist()

    assert on_ranks(rank, 2) == [[12] * 4] * 2


def test_a_shutdown_waits_for_a_collective_that_nobody_joins_until_it_is_aborted():
    def rank(rank):
        group = dist.new_group()
        if rank == 0:
            dist.all_reduce(total := full(1), group=group)
            ending = threading.Thread(target=group.shutdown)
            ending.start()
            time.sleep(0.2)
            assert ending.is_alive()
            group.abort()
            ending.join()
            assert total.tolist() == [1] * 4
        dist.barrier()

    on_ranks(rank, 2)


def test_two_ranks_on_one_device_are_refused():
    def rank():
        with pytest.raises(dist.DistBackendError, match="duplicate device detected: ranks 0 and 1"):
            dist.all_reduce(full(1))

    on_ranks(rank, 2, devices=lambda rank: [3])
