"""Ranks that srun or mpirun starts, on hosts that differ, inside the limits that a scheduler sets."""

import contextlib
import os
import pty
import shutil
import socket
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import zcore
from support import Capacities, free_port, prepared, run
from zcore._runtime.storage import capacities, host_memory
from zcore_zoo import spawn

TASK = """
import os, torch, zcore
try:
    engine = zcore.launch(timeout=60)
except zcore.ZcoreError as error:
    raise SystemExit(print(error))
model, _ = engine.prepare(torch.nn.Linear(1, 1, bias=False))
model(torch.tensor([float(engine.rank)])).backward()
os.write(1, f"{engine.rank} of {engine.world_size}: {model.weight.grad.item()}\\n".encode())
"""
TOGETHER = ["0 of 2: 0.5", "1 of 2: 0.5"]
ALONE = ["0 of 1: 0.0"]


def outputs_of(environments, **options):
    command = [sys.executable, "-c", TASK]
    with contextlib.ExitStack() as stack:
        tasks = []
        for variables in environments:
            environment = os.environ | {name: str(value) for name, value in variables.items()}
            tasks.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True, **options))
            stack.callback(tasks[-1].kill)
        return [task.communicate(timeout=120)[0].strip() for task in tasks]


def under_srun(rank, size=2):
    job = {"SLURM_JOB_ID": os.getpid(), "SLURM_NTASKS": size, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": size}
    return job | {"SLURM_PROCID": rank, "SLURM_LOCALID": 0, "SLURM_STEP_NODELIST": "127.0.0.[1-2,7],other"}


@pytest.mark.slow
def test_the_tasks_of_srun_train_together():
    assert outputs_of([under_srun(0), under_srun(1)]) == TOGETHER


@pytest.mark.slow
def test_the_tasks_of_a_pmi_launcher_train_together_if_they_are_told_where_to_meet():
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PMI_SIZE": 2}
    assert outputs_of([meeting | {"PMI_RANK": rank} for rank in range(2)]) == TOGETHER


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["mpirun.openmpi", "mpirun.mpich"])
def test_the_tasks_of_a_real_mpirun_train_together(launcher):
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    allowed = {f"OMPI_{name}": "1" for name in ("ALLOW_RUN_AS_ROOT", "ALLOW_RUN_AS_ROOT_CONFIRM")}
    options = (
        ["--oversubscribe", "--mca", "oob_tcp_if_include", "lo"] if "openmpi" in launcher else ["-host", "localhost"]
    )
    environment = allowed if "openmpi" in launcher else {"MASTER_PORT": str(free_port())}
    done = run([launcher, *options, "-n", 2, sys.executable, "-c", TASK], env=environment)
    assert sorted(done.stdout.splitlines()) == TOGETHER


@pytest.mark.slow
def test_one_process_inside_an_allocation_is_one_process():
    batch_script = {"SLURM_JOB_ID": 7, "SLURM_NTASKS": 4, "SLURM_PROCID": 0, "SLURM_JOB_NODELIST": "127.0.0.[1-2]"}
    told_to_be_alone = under_srun(3, size=4) | {"RANK": 0, "WORLD_SIZE": 1}
    under_mpiruns_daemon = under_srun(1) | {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 1}
    assert outputs_of([batch_script, under_srun(0, size=1), told_to_be_alone, under_mpiruns_daemon]) == ALONE * 4


@pytest.mark.slow
def test_what_an_interactive_shell_starts_is_one_process_unless_it_is_another_srun():
    ours, terminal = pty.openpty()
    with open(ours), open(terminal) as typed, subprocess.Popen(["sleep", "120"], stdin=typed) as shell:
        inherited = {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": shell.pid}
        assert outputs_of([under_srun(0, size=4) | inherited], stdin=subprocess.DEVNULL) == ALONE
        shell.kill()
    with subprocess.Popen(["sleep", "120"], stdin=subprocess.PIPE) as wrapper:
        inherited = {"SLURM_PTY_PORT": 1, "SLURM_TASK_PID": wrapper.pid}
        assert outputs_of([under_srun(rank) | inherited for rank in range(2)]) == TOGETHER
        wrapper.kill()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (
            {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2},
            "task 0 of 4 under Open MPI, .* Export MASTER_ADDR .* and MASTER_PORT",
        ),
        ({"PMI_RANK": 1, "PMI_SIZE": 2}, "task 1 of 2 under a PMI launcher"),
        ({"PMIX_RANK": 3}, "PMIX_RANK=3 says that this is one of several tasks.* Export RANK, WORLD_SIZE"),
        ({"SLURM_PROCID": 2, "SLURM_STEP_NUM_TASKS": 2}, "SLURM_PROCID=2 is not below SLURM_STEP_NUM_TASKS=2"),
        ({"PMI_RANK": "x", "PMI_SIZE": 2}, "PMI_RANK='x' is not a whole number"),
    ],
    ids=["Open MPI on two hosts", "PMI", "no size", "out of range", "no number"],
)
def test_a_task_that_cannot_find_the_others_says_what_to_set(variables, message):
    def task():
        dist.destroy_process_group()
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        os.environ.update({name: str(value) for name, value in variables.items()})
        with pytest.raises(zcore.ZcoreError, match=message):
            zcore.launch()

    spawn(task, 1)


# What the ranks share

GB = 10**9


def fake_system(root, groups, mounts, files):
    files = {
        "proc/meminfo": f"MemAvailable: {64 * GB // 1024} kB",
        "proc/self/cgroup": groups,
        "proc/self/mountinfo": "1 0 8:1 / / rw - ext4 /dev/sda rw\n" + mounts,
        **files,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


def free_host_memory(root, **settings):
    """This rank's capacity, less what it holds already."""
    host_memory._ROOT, capacities.resident_bytes = root, lambda: 0
    return zcore.launch(placement=Capacities(), **settings).placement.seen["host"]


V2 = "2 1 0:2 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw"
V1 = "2 1 0:2 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n3 1 0:3 / /unified rw - cgroup2 none rw"
NO_V1_LIMIT = "9223372036854771712"
LIMITS = {
    "none": ("0::/", V2, {}, 64 * GB),
    "v2, in a container": ("0::/", V2, {"memory.max": f"{9 * GB}", "memory.stat": f"anon {GB}\nfile {5 * GB}"}, 8 * GB),
    "v2, above the task": (
        "0::/slurm/job/task",
        V2,
        {
            "slurm/job/task/memory.max": "max",
            "slurm/job/memory.max": f"{10 * GB}",
            "slurm/job/memory.stat": f"anon {3 * GB}\nshmem {GB}",
            "slurm/memory.max": f"{30 * GB}",
        },
        6 * GB,
    ),
    "v1, nested": (
        "4:cpu,memory:/slurm/job\n0::/",
        V1.format("/"),
        {
            "memory/memory.limit_in_bytes": NO_V1_LIMIT,
            "memory/slurm/job/memory.limit_in_bytes": f"{5 * GB}",
            "memory/slurm/job/memory.stat": f"rss 1\ntotal_rss {GB}\ntotal_cache {3 * GB}",
        },
        4 * GB,
    ),
    "v1, in a container whose parent is hidden": (
        "4:memory:/pods/one",
        V1.format("/pods/one"),
        {"memory/memory.limit_in_bytes": NO_V1_LIMIT, "memory/memory.stat": f"hierarchical_memory_limit {2 * GB}"},
        2 * GB,
    ),
}


@pytest.mark.parametrize("system", LIMITS)
def test_the_tightest_control_group_above_a_rank_is_its_limit(system, tmp_path):
    groups, mounts, files, free = LIMITS[system]
    fake_system(tmp_path, groups, mounts, {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert spawn(lambda: free_host_memory(tmp_path), 2) == [free // 2] * 2


def test_a_control_group_is_divided_among_its_own_ranks_only(tmp_path):
    limits = {"job/memory.max": 30 * GB, "job/first/memory.max": 8 * GB, "job/second/memory.max": 12 * GB}
    for rank, group in enumerate(["first", "first", "second"]):
        fake_system(tmp_path / str(rank), f"0::/job/{group}", V2, {})
        (tmp_path / str(rank) / "sys").symlink_to(tmp_path / "0/shared")
    fake_system(tmp_path / "0", "0::/job/first", V2, {f"shared/fs/cgroup/{k}": str(v) for k, v in limits.items()})
    assert spawn(lambda rank: free_host_memory(tmp_path / str(rank)), 3) == [4 * GB, 4 * GB, 10 * GB]


def test_ranks_outside_the_engines_group_keep_their_share_of_the_host(tmp_path):
    def rank(rank):
        return free_host_memory(tmp_path, group=[dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2])

    fake_system(tmp_path, "0::/", V2, {})
    assert spawn(rank, 4) == [16 * GB] * 4


@pytest.mark.parametrize("claimed", [None, "8"], ids=["unset", "wrong"])
def test_each_disk_is_divided_among_its_ranks_whatever_local_world_size_says(claimed, tmp_path):
    folders = [tmp_path, tmp_path.parent, "/dev/shm"]

    def rank(rank):
        os.chdir(folders[rank])
        os.environ.pop("LOCAL_WORLD_SIZE")
        os.environ.update({"LOCAL_WORLD_SIZE": claimed} if claimed else {})
        with pytest.warns(UserWarning, match="is in RAM") if rank == 2 else contextlib.nullcontext():
            seen = zcore.launch(placement=Capacities(), offload={"name": "nvme", "dir": "."}).placement.seen
        return seen["disk"] / shutil.disk_usage(folders[rank]).free

    assert spawn(rank, 3) == pytest.approx([1 / 2, 1 / 2, 1], rel=0.1)


def test_hybrid_sharding_stays_within_the_ranks_that_say_they_share_a_host():
    def rank(rank, hosts):
        os.environ["LOCAL_WORLD_SIZE"] = "4"
        socket.gethostname = lambda: hosts[rank]
        with mock.patch(
            "zcore._runtime.control.network.is_loopback", return_value=False
        ):  # here it does join the hosts
            topology = prepared(topology="hybrid")[0].topology
        return topology.world.hosts, topology.mesh("", None).rows

    assert spawn(lambda index: rank(index, "aabb"), 4) == [((0, 0, 1, 1), ((0, 1), (2, 3)))] * 4
    with pytest.raises(zcore.ZcoreError, match=r"unequal runs of adjacent ranks \(3, 1\)\. .* give a size"):
        spawn(lambda index: rank(index, "aaab"), 4)


def test_loopback_is_refused_between_hosts():
    def rank(rank):
        socket.gethostname = lambda: f"host-{rank}"
        with pytest.raises(
            zcore.ZcoreError, match="several hosts, but GLOO_SOCKET_IFNAME names loopback on ranks 0, 1"
        ):
            zcore.launch()

    spawn(rank, 2)


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("ib", ["ib0", "ib1"]),
        ("ib1, eth", ["ib1", "eth0", "eth10"]),
        ("=eth1", []),
        ("=eth10,ib0", ["eth10", "ib0"]),
        ("^lo,docker,ib", ["eth0", "eth10"]),
        ("^=eth0,ib", ["lo", "eth10", "ib0", "ib1", "docker0"]),
        ("", []),
    ],
)
def test_interfaces_are_chosen_by_nccls_rules(pattern, chosen):
    from zcore._runtime.control.network import matching_interfaces

    assert matching_interfaces(pattern, ["lo", "eth0", "eth10", "ib0", "ib1", "docker0"]) == chosen
