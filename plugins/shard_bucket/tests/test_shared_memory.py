"""Ranks on one machine share memory, and get the bits that they get over sockets."""

import os
import shutil
import stat
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import zcore
from support import run, torchrun
from zcore_shard_bucket import BucketTensorShardStrategy
from zcore_zoo import spawn

SOCKETS = {"name": "bucket", "shared_memory": False}


def trained(steps=3, **settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 301), nn.Linear(301, 301), nn.Linear(301, 5))
    engine = zcore.launch(**settings)
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9))
    torch.manual_seed(engine.rank)
    for step in range(steps):
        for _ in range(2):
            model(torch.randn(3, 7)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 1:  # this one leaves the shared memory, and its neighbour stays
            model[1].bias.data = model[1].bias * 2
        model[1].weight.data.mul_(0.99)
    return engine, model


def arenas():
    return [link for link in Path("/proc/self/fd").iterdir() if "memfd:zcore" in os.path.realpath(link)]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stage", "reduce_dtype", "ranks"), [(3, "fp32", 2), (3, "bf16", 3), (2, "fp32", 3), (1, "fp32", 2)]
)
def test_the_bits_are_those_of_the_sockets(stage, reduce_dtype, ranks):
    def rank():
        options = {"stage": stage, "reduce_dtype": reduce_dtype, "unit_size": 0}
        (shared, ours), (apart, theirs) = trained(4, **options), trained(4, sharding=SOCKETS, **options)
        assert (shared.sharding.shares_memory, apart.sharding.shares_memory) == (True, False)
        assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)

    spawn(rank, ranks)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_no_rank_reads_the_weights_before_a_slow_one_has_updated_them(stage):
    class Slow(zcore.OffloadStrategy):
        def update(self, step):
            time.sleep(0.2 * torch.distributed.get_rank())
            step.run(step.shards)

    def rank():
        engine, model = zcore.launch(stage=stage, offload=Slow()), nn.Linear(2, 1, bias=False)
        nn.init.ones_(model.weight)
        model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 1))
        model(torch.ones(2)).backward()
        optimizer.step()
        assert (model.weight.sum().item(), model(torch.ones(2)).item()) == (0, 0)

    spawn(rank, 2)


@pytest.mark.parametrize("ranks", [2, 3])
def test_strategies_follow_each_other_on_a_group_with_many_sums_under_way(ranks):
    def rank(rank):
        group = torch.distributed.group.WORLD
        for _ in range(3):
            strategy = BucketTensorShardStrategy()
            strategy.allocate([1], torch.float32, torch.device("cpu"), group)
            assert strategy.shares_memory
            tensors = [zcore.ShardedTensor(torch.full((ranks,), float(index + rank))) for index in range(100)]
            waits = [strategy.start_reduce([tensor], group, None) for tensor in tensors]
            for wait in waits[:: -1 if rank else 1]:
                wait()
            assert [each.payload.item() for each in tensors] == [ranks * i + sum(range(ranks)) for i in range(100)]
            strategy.close()

    spawn(rank, ranks)


def test_it_holds_one_copy_stays_flat_is_private_and_goes_at_close():
    def used(steps):
        engine, _ = trained(steps)
        statuses = [link.stat() for link in arenas()]
        assert [(stat.S_IMODE(status.st_mode), status.st_nlink) for status in statuses] == [(0o600, 0)] * 2
        engine.close()
        assert not arenas() and "memfd:zcore" not in Path("/proc/self/maps").read_text()
        return sum(status.st_blocks * 512 for status in statuses)

    weights = 4 * (8 * 301 + 302 * 301 + 302 * 5)
    for few, many in spawn(lambda: (used(3), used(30)), 2):
        assert weights < few and many < 4.5 * weights  # the weights, the gradients, and those that are on their way


KILLED = """
import os, torch, zcore
engine, model = zcore.launch(device="cpu"), torch.nn.Linear(5000, 5000)
engine.prepare(model)[0](torch.ones(5000)).sum().backward()
arena = next(line for line in open("/proc/self/maps") if "memfd:zcore" in line).split()[5]
os.write(1, f"{engine.sharding.shares_memory} {arena}\\n".encode())
torch.distributed.barrier()
os.kill(os.getpid(), 9)
"""


@pytest.mark.slow
def test_a_model_larger_than_dev_shm_is_shared_and_a_kill_leaves_nothing(tmp_path):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && "$@"'
    small = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"]
    if not shutil.which("unshare") or run([*small, "true"], check=False).returncode:
        pytest.skip("needs a mount namespace")
    (tmp_path / "job.py").write_text(KILLED)
    then_list = ["sh", "-c", '"$@"; ls -A /dev/shm', "-"]
    first, second = run([*small, *then_list, *torchrun(tmp_path / "job.py")]).stdout.splitlines()
    assert first.split()[0] == second.split()[0] == "True"
    holders = run(["sh", "-c", 'grep -ls "$0" /proc/[0-9]*/maps', first.split()[1]], check=False)
    assert holders.stdout == ""


@pytest.mark.parametrize("obstacle", ["no memfd", "another machine", "a budget"])
def test_all_ranks_use_sockets_if_one_cannot_share(obstacle):
    def rank(rank):
        settings = {"host_memory": "10GB"} if rank == 1 and obstacle == "a budget" else {}
        if rank == 1 and obstacle == "no memfd":
            del os.memfd_create
        if rank == 1 and obstacle == "another machine":
            os.readlink = lambda path: "/dev/null"
        engine, model = trained(**settings)
        assert not engine.sharding.shares_memory
        assert_close(model.state_dict(), trained(sharding=SOCKETS)[1].state_dict(), rtol=0, atol=0)

    spawn(rank, 2)


def test_a_bad_option_is_named():
    with pytest.raises(zcore.ZcoreError, match="shared_memory='no' is not valid"):
        zcore.launch(sharding={"name": "bucket", "shared_memory": "no"})
