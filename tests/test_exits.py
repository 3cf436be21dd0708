"""How a script's processes end: when one is done early, raises or is interrupted."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

from support import ROOT, free_port, run, torchrun

SCRIPT = """
import sys, threading, time, torch, zcore
from support import prepared, stack, train

def main():
    engine, model, optimizer = prepared()
    train(model, optimizer)
    if sys.argv[1] == "alone" and engine.rank == 0:
        time.sleep(1)
        print("evaluated", len(model(torch.ones(8))), len(model.state_dict()))
        threading.Timer(0.5, lambda: print("saved later", len(model.state_dict()))).start()
    if sys.argv[1] == "raise" and engine.rank == 1:
        raise ValueError("bad batch")
    if sys.argv[1] == "raise on rank 0":
        assert engine.rank, "bad batch"
        input()
    print("training", flush=True)
    while sys.argv[1] != "alone":
        train(model, optimizer)

main()
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)
    return tmp_path / "job.py"


@contextlib.contextmanager
def bare_ranks(script, mode, rank_zero_has_the_store=False):
    """Two ranks with no torchrun above them, which would otherwise end the second when the first exits."""
    env = os.environ | {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2"}
    env |= {"PYTHONPATH": str(ROOT / "tests"), "OMP_NUM_THREADS": "1"}
    if rank_zero_has_the_store:
        env["MASTER_PORT"] = str(free_port())
    else:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        env |= {"MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  # a background job inherits "ignore"
    command = [sys.executable, script, mode]
    ranks = [subprocess.Popen(command, env=env | {"RANK": str(r)}, preexec_fn=restore, **pipes) for r in range(2)]
    try:
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


@pytest.mark.slow
def test_under_torchrun_rank_0_may_work_on_while_the_other_exits(script):
    done = run(torchrun(script, "alone"), env={"PYTHONPATH": str(ROOT / "tests")})
    assert "evaluated 8 8" in done.stdout and "saved later 8" in done.stdout
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_an_uncaught_exception_reaches_the_other_rank(script):
    with bare_ranks(script, "raise") as ranks:
        assert "rank 1 raised ValueError('bad batch')" in ranks[0].communicate(timeout=60)[1]
        assert [process.wait(60) for process in ranks] == [1, 1]


@pytest.mark.slow
def test_rank_zeros_exception_is_named_though_the_store_has_ended_with_it(script):
    with bare_ranks(script, "raise on rank 0", rank_zero_has_the_store=True) as ranks:
        assert ranks[0].wait(60) == 1
        assert "but rank 0 raised AssertionError('bad batch')" in ranks[1].communicate("\n", timeout=60)[1]


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("interrupted", [(0, 1), (1,)])
def test_ctrl_c_ends_every_rank(script, interrupted):
    with bare_ranks(script, "for ever") as ranks:
        assert [process.stdout.readline() for process in ranks] == ["training\n"] * 2
        for index in interrupted:
            ranks[index].send_signal(signal.SIGINT)
        assert all(process.wait(60) != 0 for process in ranks)
