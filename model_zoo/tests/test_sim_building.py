"""The simulated device: building and installing."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import pytest
import torch

from sim_support import full
from zcore import ZcoreError
from zcore_zoo import simdevice, spawn


@pytest.fixture
def compiler(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[[str], None]:
    """An empty cache, and a way to put a shell script, which writes to `$out`, in the compiler's place."""
    script = tmp_path / "compiler"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(script))

    def write(body: str) -> None:
        script.write_text(f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\nout=$2\n{body}\n')
        script.chmod(0o755)

    return write


def test_racing_builds_compile_once_and_load_nothing(compiler: Callable[[str], None], tmp_path: Path) -> None:
    compiler(f'echo run >> "{tmp_path}/runs"; echo half > "$out"; sleep 0.3; echo whole > "$out"')

    def rank() -> None:
        assert simdevice.build().read_text() == "whole\n"
        assert not hasattr(torch, "sim")

    spawn(rank, 3)
    assert (tmp_path / "runs").read_text() == "run\n"


def test_a_killed_build_does_not_spoil_the_next(compiler: Callable[[str], None], tmp_path: Path) -> None:
    started = tmp_path / "started"
    compiler(f'echo half > "$out"; touch "{started}"; sleep 0.3; echo orphan > "$out"')
    builder = os.fork()
    if builder == 0:
        try:
            simdevice.build()
        finally:
            os._exit(0)
    deadline = time.monotonic() + 10
    while not started.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.kill(builder, signal.SIGKILL)
    os.waitpid(builder, 0)
    (tmp_path / "compiler").unlink()  # the orphan is still reading it
    compiler('echo whole > "$out"; sleep 0.4')
    assert simdevice.build().read_text() == "whole\n"


def test_a_missing_or_failing_compiler_is_named(compiler: Callable[[str], None]) -> None:
    with pytest.raises(ZcoreError, match=r"needs a C\+\+ compiler"):
        simdevice.build()
    compiler("echo no such header >&2; exit 1")
    with pytest.raises(ZcoreError, match="no such header"):
        simdevice.build()


def test_a_backend_in_the_devices_slot_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ZcoreError, match='"npu" holds'):
        simdevice.build()


def test_a_gpu_clashes_only_if_it_is_present(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    simdevice.build()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ZcoreError, match='would replace "cuda"'):
        simdevice.build()


def test_counters_need_the_device() -> None:
    with pytest.raises(ZcoreError, match=r"install\(\)"):
        simdevice.used()


def test_backward_works_when_the_parent_ran_one_before_the_fork() -> None:
    simdevice.build()
    torch.ones(1, requires_grad=True).sum().backward()

    def rank() -> None:
        assert simdevice.install() == simdevice.install() == torch.device("sim", 0)
        weight = full(3).requires_grad_()
        weight.square().sum().backward()
        assert weight.grad is not None and weight.grad.tolist() == [6] * 4

    spawn(rank, 1)


@pytest.mark.slow
def test_a_script_can_install_before_its_process_group_and_exit_with_work_queued() -> None:
    simdevice.build()
    script = """
import torch, torch.distributed as dist
from zcore_zoo import simdevice
x = torch.ones(2, device=simdevice.install(), requires_grad=True)
dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1)
x.sum().backward()
dist.all_reduce(x.grad)
dist.barrier()
dist.destroy_process_group()
print(x.grad.tolist())
with torch.Stream("sim"):
    torch.zeros(2).copy_(x.grad * 2, non_blocking=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[1.0, 1.0]\n", "")
