"""`offload="nvme"` in an engine, on real files."""

import errno
import fcntl
import functools
import multiprocessing
import os
import re
import resource
import signal
import stat
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

import zcore
from support import Capacities, prepared, spawn_on_sim, stack, train
from zcore import ZcoreError
from zcore_optim_nvme._disk.file import ScratchFile
from zcore_optim_nvme._disk.queue import BLOCK, SMALL, Queue
from zcore_optim_nvme._disk.tier import DiskSlot, DiskTier
from zcore_zoo import Case, compare, conformance, live_bytes, model_zoo, spawn

WIDTH = 1024  # so that a rank's shards of the weight and the bias are whole pages
LAYER = (WIDTH + 1) * WIDTH * 4

test_conforms = pytest.mark.sample(2)(
    conformance("offload", {"name": "nvme", "fraction": 0.5}, models="custom_simple_net")
)
test_conforms_on_a_device = pytest.mark.sample(1)(conformance("offload", "nvme", models="nested_model", device="sim"))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def open_files(folder, process="self"):
    return [link for link in Path(f"/proc/{process}/fd").iterdir() if str(folder) in os.path.realpath(link)]


def pytest_generate_tests(metafunc):
    if "entry" in metafunc.fixturenames:
        some = ["adafactor", "rolled_back", "state_read_and_edited", "accumulate_and_clip", "evaluated_by_rank_zero"]
        entries = list(model_zoo) if metafunc.config.getoption("--zcore-all") else some
        metafunc.parametrize(("entry", "stage"), [(name, 3 - index % 3) for index, name in enumerate(entries)])


@pytest.mark.sample(2)
def test_a_loop_trains_as_plain_pytorch_with_everything_on_disk(entry, stage):
    class AllOnDisk(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="disk", gradients="disk", optimizer="disk")] * len(units)

    model_zoo[entry].preload()
    spawn(lambda: compare(entry, offload="nvme", placement=AllOnDisk(), stage=stage), 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("optimizer", "precision"),
    [
        (functools.partial(torch.optim.AdamW, lr=0.01, eps=1e-3), "bf16"),
        (functools.partial(torch.optim.NAdam, lr=0.01, eps=1e-3), "fp32"),
        (functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, dampening=0.5), "fp32"),
    ],
    ids=["AdamW", "NAdam", "SGD"],
)
def test_a_tensor_of_several_blocks_is_updated_in_pieces(optimizer, precision):
    class Wide(Case):
        clip = 0.1

        def model(self):
            return torch.nn.Linear(7, BLOCK // 4 * 2 // 7 + 9)

    spawn(lambda: compare(Wide, optimizer=optimizer, offload="nvme", precision=precision), 1)


@pytest.mark.parametrize(("fraction", "stage"), [(0, 3), (0.25, 1), (1, 2)])
@pytest.mark.needs("zcore-shard-bucket")
def test_that_share_is_on_disk_and_each_byte_of_it_moves_once_each_way(fraction, stage):
    def rank():
        model = stack(5, WIDTH)
        model[0].requires_grad_(False)
        before, offload = live_bytes() - 5 * LAYER, {"name": "nvme", "fraction": fraction}
        engine, model, optimizer = prepared(model, adam, offload=offload, stage=stage, unit_size=0, sharding="bucket")
        buffers, state = 16 * BLOCK, 2 * 4 * LAYER
        train(model, optimizer, width=WIDTH)
        assert (engine.offload.bytes_read, engine.offload.bytes_written) == (0, fraction * state)
        train(model, optimizer, width=WIDTH)
        assert (engine.offload.bytes_read, engine.offload.bytes_written) == (fraction * state, 2 * fraction * state)
        engine._releaser._rebalancer.free_idle_buffers()
        assert live_bytes() - before <= buffers + (5 + 4) * LAYER + (1 - fraction) * state + 1000

    spawn(rank, 1)


def test_a_transfer_lets_go_of_its_memory_before_it_is_said_to_be_done(tmp_path):
    queue, start, freed = Queue(ScratchFile(tmp_path)), threading.Event(), []
    queue.file.transfer = lambda *_: start.wait()
    buffer = queue.take_buffer(1)
    storage = StorageWeakRef(buffer.untyped_storage())
    queue.read(buffer, 0, 1).add_done_callback(lambda _: freed.append(storage.expired()))
    del buffer
    start.set()
    queue.close()
    assert freed == [True]


def test_small_writes_do_not_pile_up_in_front_of_a_slow_disk(tmp_path):
    queue, may_write = Queue(file := ScratchFile(tmp_path)), threading.Event()
    file.transfer = lambda *_: may_write.wait()

    def write_many():
        for _ in range(4 * BLOCK // SMALL):
            queue.write(queue.take_buffer(SMALL), 0, SMALL)

    (writer := threading.Thread(target=write_many)).start()
    writer.join(0.3)
    waiting = queue.bytes_written
    may_write.set()
    writer.join()
    queue.close()
    assert waiting <= BLOCK and queue.bytes_written == 4 * BLOCK


def test_a_per_tensor_optimizers_state_is_on_disk_too():
    def muon(model):
        return torch.optim.Muon([param for param in model.parameters() if param.dim() == 2])

    def rank():
        reference, (engine, model, optimizer) = stack(4, 64), prepared(stack(4, 64), muon, offload="nvme")
        own = muon(reference)
        for each in (reference, own), (model, optimizer):
            train(*each, steps=2, width=64)
        assert (engine.offload.bytes_read, engine.offload.bytes_written) == (2 * 64 * 64 * 4, 4 * 64 * 64 * 4)
        assert_close(optimizer.state_dict()["state"], own.state_dict()["state"])
        assert all(s["momentum_buffer"]._zcore_source.whole is None for s in optimizer.state.values())

    spawn(rank, 2)


@pytest.mark.needs("zcore-gemini")
@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_auto_spills_weights_and_gradients_to_stay_within_the_host(device):
    def rank():
        reference, layer = stack(24, 512), 513 * 512 * 4
        train(reference, adam(reference), steps=3, width=512)
        expected = reference.state_dict()
        with zcore.launch(offload="nvme", placement=Capacities()) as probe:
            overhead = probe.placement.memory.overhead()
        margin = overhead // 64 if device == "cpu" else 0  # the watcher keeps it only where the host is the device
        budget = overhead + margin + 36 * layer
        limits = {"host_memory": budget, "device_memory": 8 * layer if device == "sim" else None}
        engine = zcore.launch(offload="nvme", placement="auto", unit_size=0, **limits)
        with engine.init():
            model = stack(24, 512)
        model, optimizer = engine.prepare(model, adam(model))
        train(model, optimizer, steps=2, width=512)
        written = engine.offload.bytes_written
        train(model, optimizer, width=512)
        assert engine.offload.bytes_written - written >= (2 + 1) * 24 * layer
        assert_close(model.state_dict(), expected)

    (spawn if device == "cpu" else spawn_on_sim)(rank, 1)


class WeightsOnDisk(zcore.PlacementStrategy):
    def __init__(self, prefetch=True):
        self.prefetch = prefetch

    def place(self, units, budget):
        return [zcore.UnitPlacement(weights="disk", prefetch=self.prefetch)] * len(units)


def test_weights_are_read_two_units_ahead_and_once_for_each_gather():
    engine, model, optimizer = prepared(stack(6, WIDTH), adam, offload="nvme", placement=WeightsOnDisk(), unit_size=0)
    with engine:
        train(model, optimizer, steps=2, width=WIDTH, ranks=[0])
        start, read = engine.offload.bytes_read, []
        for block in model:
            block.register_forward_hook(lambda *_: read.append((engine.offload.bytes_read - start) / LAYER))
        model(torch.ones(1, WIDTH))
        assert read == [3, 4, 5, 6, 6, 6]
        train(plain := stack(6, WIDTH), adam(plain), steps=2, width=WIDTH, ranks=[0])
        assert_close(model.state_dict(), plain.state_dict())


def test_with_no_room_to_prefetch_the_disk_is_asked_for_a_whole_unit_and_no_more(monkeypatch):
    plain, placement = stack(3, WIDTH), WeightsOnDisk(prefetch=False)
    engine, model, _ = prepared(stack(3, WIDTH), adam, offload="nvme", placement=placement, unit_size=0)
    with engine:
        model(torch.ones(1, WIDTH))  # which waits for the writes
        start, read, asked_for = engine.offload.bytes_read, DiskSlot.read, []

        def noting(slot):
            asked_for.append((engine.offload.bytes_read - start) / LAYER)
            return read(slot)

        monkeypatch.setattr(DiskSlot, "read", noting)
        assert_close(model(torch.ones(1, WIDTH)), plain(torch.ones(1, WIDTH)))
        assert asked_for == [1, 1, 2, 2, 3, 3]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs huge pages")
def test_a_large_read_asks_for_huge_pages(tmp_path):
    values = torch.arange(BLOCK, dtype=torch.float32)
    found = DiskTier(tmp_path).put(values).read()
    assert torch.equal(found, values)
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    [flags] = [flags for start, stop, flags in regions if int(start, 16) <= found.data_ptr() < int(stop, 16)]
    assert "hg" in flags.split()


def test_a_write_replaces_what_was_read_ahead(tmp_path):
    slot = DiskTier(tmp_path).put(torch.ones(WIDTH))
    slot.settle()
    slot.read_ahead()
    slot.write(torch.full((WIDTH,), 2.0))
    assert slot.read().tolist() == [2.0] * WIDTH


def raising(number):
    def call(*arguments):
        raise OSError(number, os.strerror(number))

    return call


def shorten_writes(folder):
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096 * 2, -1))


FAULTS = {
    "No space left": lambda folder: setattr(os, "pwritev", raising(errno.ENOSPC)),
    "Input/output error": lambda folder: setattr(os, "preadv", raising(errno.EIO)),
    "a short write|File too large": shorten_writes,
    "truncated": lambda folder: os.truncate(open_files(folder)[0], 4096),
}


@pytest.mark.parametrize(("fault", "stage"), list(zip(FAULTS, (3, 2, 1, 3), strict=True)))
def test_a_fault_on_one_rank_stops_all_and_nothing_can_be_saved(fault, stage, tmp_path):
    def rank(rank):
        _, model, optimizer = prepared(stack(2, 64), adam, offload={"name": "nvme", "dir": tmp_path}, stage=stage)
        train(model, optimizer, width=64)
        if rank == 1:
            FAULTS[fault](tmp_path)
        with pytest.raises(ZcoreError, match=f"{tmp_path} .*({fault})"):
            train(model, optimizer, width=64)
        for action in (model.state_dict, optimizer.state_dict):
            with pytest.raises(ZcoreError, match="half-applied"):
                action()
        with pytest.raises(ZcoreError, match="has stopped"):
            train(model, optimizer, width=64)

    spawn(rank, 2)


def test_a_fault_inside_a_pass_reaches_every_rank_at_once(tmp_path):
    class WeightsOnDisk(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="disk")] * len(units)

    def rank(rank):
        _, model, optimizer = prepared(offload={"name": "nvme", "dir": tmp_path}, placement=WeightsOnDisk())
        train(model, optimizer)
        if rank == 1:
            model[1].register_forward_hook(lambda *_: FAULTS["Input/output error"](tmp_path))
        with pytest.raises(ZcoreError, match=f"{tmp_path} .*Input/output error"):
            train(model, optimizer)
        dist.barrier()

    spawn(rank, 3, timeout=60)


def test_space_is_reserved_at_prepare_and_a_small_disk_is_refused(tmp_path):
    def rank(rank):
        offload, state = {"name": "nvme", "dir": tmp_path}, 2 * 2 * LAYER // 2
        with prepared(stack(2, WIDTH), adam, offload=offload)[0]:
            assert state <= open_files(tmp_path)[0].stat().st_blocks * 512 < 1.05 * state
        if rank == 1:
            os.fstatvfs = lambda _: os.statvfs_result((1, 1, 0, 0, 1_000_000, 0, 0, 0, 0, 0))
        model = stack(2, WIDTH)
        with pytest.raises(ZcoreError, match=rf"{tmp_path} cannot hold .* needs 8.\d+MB .* 1.004MB .* is free"):
            prepared(model, adam, offload=offload)
        assert all(type(param) is torch.nn.Parameter for param in model.parameters())

    spawn(rank, 2)


def test_jobs_share_a_folder_privately_and_leave_nothing_even_when_killed(tmp_path):
    (tmp_path / "mine").write_text("a user's file")
    context = multiprocessing.get_context("fork")
    ready = context.Semaphore(0)

    def job(steps):
        torch.set_num_threads(1)
        reference, offload = stack(), {"name": "nvme", "dir": tmp_path}
        engines = [prepared(stack(), adam, offload=offload) for _ in range(2)]
        train(reference, adam(reference), steps)
        for _ in range(steps):
            for _, model, optimizer in engines:
                train(model, optimizer)
        assert_close([model.state_dict() for _, model, _ in engines], [reference.state_dict()] * 2)
        ready.release()
        threading.Event().wait()

    jobs = [context.Process(target=job, args=(steps,)) for steps in (2, 3)]
    try:
        for process in jobs:
            process.start()
        assert all(ready.acquire(timeout=60) for _ in jobs)
        files = [link.stat() for process in jobs for link in open_files(tmp_path, process.pid)]
        assert len({file.st_ino for file in files}) == 4
        assert {(stat.S_IMODE(file.st_mode), file.st_nlink) for file in files} == {(0o600, 0)}
    finally:
        for process in jobs:
            os.kill(process.pid, signal.SIGKILL)
            process.join()
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("mine", "a user's file")]


def test_close_gives_back_the_file_and_the_threads(tmp_path):
    def rank():
        before, (engine, model, optimizer) = (
            threading.active_count(),
            prepared(offload={"name": "nvme", "dir": tmp_path}),
        )
        train(model, optimizer)
        engine.close()
        assert (threading.active_count(), open_files(tmp_path)) == (before, [])

    spawn(rank, 1)


def test_without_direct_io_the_cache_is_dropped_behind_every_transfer():
    def rank():
        control, advise, dropped = fcntl.fcntl, os.posix_fadvise, []
        refuse = raising(errno.EINVAL)
        fcntl.fcntl = lambda *given: (refuse if given[2:] and given[2] & os.O_DIRECT else control)(*given)
        os.posix_fadvise = lambda *given: (dropped.append(given[2]), advise(*given))
        reference, (engine, model, optimizer) = stack(), prepared(stack(), adam, offload="nvme")
        for each in (reference, adam(reference)), (model, optimizer):
            train(*each, steps=2)
        assert sum(dropped) == engine.offload.bytes_read + engine.offload.bytes_written > 0
        assert_close(model.state_dict(), reference.state_dict())

    spawn(rank, 1)


@pytest.mark.skipif(not os.path.ismount("/dev/shm"), reason="there is no folder in RAM")
def test_a_folder_in_ram_gets_a_warning():
    def rank():
        with pytest.warns(UserWarning, match="/dev/shm is in RAM"):
            zcore.launch(offload={"name": "nvme", "dir": "/dev/shm"})

    spawn(rank, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"fraction": "half"}, "from 0 to 1"), ({"dir": 7}, "Give a path"), ({"dir": "/dev/null"}, "writable folder")],
)
def test_bad_options_are_named(options, message):
    def rank():
        with pytest.raises(ZcoreError, match=message):
            zcore.launch(offload={"name": "nvme"} | options)

    spawn(rank, 2)
