"""The example as a whole job: on two machines, and through a crash."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from support import ROOT, run, torchrun
from zcore._cli import main
from zcore_zoo import compare, spawn

pytestmark = pytest.mark.slow

JOB = [ROOT / "examples" / "finetune.py", "--steps=12", "--batch=2", "--length=16", "--save-every=2"]


def weights(checkpoint):
    assert main(["export", str(checkpoint), f"{checkpoint}.out"]) == 0
    return load_file(f"{checkpoint}.out/model.safetensors")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed") / "run"
    run(torchrun(*JOB, "--output", folder))
    return weights(folder)


@contextlib.contextmanager
def started(command, **environment):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(map(str, command), env=os.environ | {"OMP_NUM_THREADS": "1"} | environment, **options) as job:
        try:
            yield job
        finally:
            job.terminate()


@pytest.fixture
def machines():
    """Two network namespaces with two links between them: "wire" is 10.9.0.x, and "fast0" is 10.9.1.x."""
    names = [f"zcore-test-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    for network, link in enumerate(("wire", "fast0")):
        commands.append(f"-n {names[0]} link add {link} type veth peer name {link} netns {names[1]}")
        for index, name in enumerate(names):
            commands.append(f"-n {name} addr add 10.9.{network}.{index + 1}/24 dev {link}")
            commands += [f"-n {name} link set {each} up" for each in (link, "lo")]
    if not shutil.which("ip"):
        pytest.skip("network namespaces cannot be made: iproute2 is not installed")
    try:
        for command in commands:
            if (done := run(["ip", *command.split()], check=False)).returncode:
                pytest.skip(f"network namespaces cannot be made: {done.stderr}")
        yield names
    finally:
        for name in names:
            run(["ip", "netns", "delete", name], check=False)


def test_two_machines_give_the_result_of_one(machines, undisturbed, tmp_path):
    """Each has its own network, process ids, shared memory and temporary folder."""
    with contextlib.ExitStack() as stack:
        jobs = []
        for index, name in enumerate(machines):
            (tmp_path / name).mkdir()
            machine = ["ip", "netns", "exec", name, "unshare", "--ipc", "--pid", "--mount-proc", "--kill-child"]
            launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--node-rank={index}"]
            command = [*machine, *launcher, "--master-addr=10.9.0.1", *JOB, "--output", tmp_path / "run"]
            jobs.append(stack.enter_context(started(command, GLOO_SOCKET_IFNAME="wire", TMPDIR=str(tmp_path / name))))
        for job in jobs:
            printed, _ = job.communicate(timeout=300)
            assert job.returncode == 0, printed
    assert_close(weights(tmp_path / "run"), undisturbed, rtol=0, atol=0)


NODE = """
import json, os, subprocess, torch, zcore
engine = zcore.launch(timeout=30)
model, _ = engine.prepare(torch.nn.Linear(2, 1, bias=False))
model(torch.full([2], float(engine.rank))).backward()
listening = subprocess.run(["ss", "-Hltn"], capture_output=True, text=True).stdout.split()[3::5]
addresses = {each.rpartition(":")[0] for each in listening if not each.endswith(os.environ["MASTER_PORT"])}
print(json.dumps([model.weight.grad.tolist(), sorted(addresses)]))
torch.distributed.barrier()
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("variables", "network"),
    [({}, 0), ({"NCCL_SOCKET_IFNAME": "fast"}, 1), ({"NCCL_SOCKET_IFNAME": "^fast", "GLOO_SOCKET_IFNAME": "fast0"}, 1)],
    ids=["nothing is set", "NCCL's is set", "gloo's wins"],
)
def test_hosts_whose_names_resolve_to_loopback_find_each_other(machines, variables, network, tmp_path):
    """As on Debian and Ubuntu, each has its own name at 127.0.1.1. So on the first, MASTER_ADDR is loopback."""
    with contextlib.ExitStack() as stack:
        jobs = []
        for index, name in enumerate(machines):
            other = 1 - index
            (hosts := tmp_path / name).write_text(f"127.0.1.1 node{index}\n10.9.0.{other + 1} node{other}\n")
            become = f'hostname node{index} && mount --bind {hosts} /etc/hosts && exec "$@"'
            machine = ["ip", "netns", "exec", name, "unshare", "--uts", "--mount", "sh", "-c", become, "sh"]
            ranks = {"MASTER_ADDR": "node0", "MASTER_PORT": "29500", "RANK": str(index), "WORLD_SIZE": "2"}
            jobs.append(stack.enter_context(started([*machine, sys.executable, "-c", NODE], **ranks, **variables)))
        for index, job in enumerate(jobs):
            printed, _ = job.communicate(timeout=120)
            assert json.dumps([[[0.5, 0.5]], [f"10.9.{network}.{index + 1}"]]) in printed, printed


def test_a_killed_rank_is_restarted_and_ends_with_the_undisturbed_weights(undisturbed, tmp_path):
    with started(torchrun("--max-restarts=1", *JOB, "--output", tmp_path / "run")) as job:
        while not (tmp_path / "run").exists() and job.poll() is None:
            time.sleep(0.005)
        ranks = " ".join(path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/children")).split()
        os.kill(int(ranks[-1]), signal.SIGKILL)
        printed, _ = job.communicate(timeout=300)
    assert job.returncode == 0 and int(re.search(r"Resuming from .* after step (\d+)", printed)[1]) < 12, printed
    assert_close(weights(tmp_path / "run"), undisturbed, rtol=0, atol=0)


@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_hybrid_sharding_trains_as_plain_pytorch(stage):
    def rank():
        for name in ("accumulate_and_clip", "order_differs_by_rank", "gradient_logged_by_rank_zero", "adafactor"):
            compare(name, topology={"name": "hybrid", "size": 2}, stage=stage, init=stage == 3)

    spawn(rank, 4)
