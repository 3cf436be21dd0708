"""The example as a whole job: on two machines, and through a crash."""

import contextlib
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
    """Two network namespaces with one link between them."""
    names = [f"zcore-test-{os.getpid()}-{index}" for index in range(2)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
    for index, name in enumerate(names):
        commands += [f"-n {name} {rest}" for rest in (f"addr add 10.9.0.{index + 1}/24 dev wire", "link set wire up")]
        commands.append(f"-n {name} link set lo up")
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


def test_a_killed_rank_is_restarted_and_ends_with_the_undisturbed_weights(undisturbed, tmp_path):
    with started(torchrun("--max-restarts=1", *JOB, "--output", tmp_path / "run")) as job:
        while not (tmp_path / "run").exists() and job.poll() is None:
            time.sleep(0.005)
        ranks = " ".join(path.read_text() for path in Path(f"/proc/{job.pid}/task").glob("*/children")).split()
        os.kill(int(ranks[-1]), signal.SIGKILL)
        printed, _ = job.communicate(timeout=300)
    assert job.returncode == 0 and int(re.search(r"Resuming from .* after step (\d+)", printed)[1]) < 12, printed
    assert_close(weights(tmp_path / "run"), undisturbed, rtol=0, atol=0)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_hybrid_sharding_trains_as_plain_pytorch(stage):
    def rank():
        for name in ("accumulate_and_clip", "order_differs_by_rank", "gradient_logged_by_rank_zero", "adafactor"):
            compare(name, topology={"name": "hybrid", "size": 2}, stage=stage, init=stage == 3)

    spawn(rank, 4)
