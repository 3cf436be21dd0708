"""`make gpu-check` on a cluster's node: with the torch that is there, and no way to install anything."""

import importlib
import importlib.metadata
import json
import os
import re
import time
import venv
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

import zcore
from support import ROOT, run
from zcore_zoo import simdevice

REQUIRED = ("torch", "pluggy", "attrs", "importlib-metadata", "numpy")
OFFLINE = {"PIP_NO_INDEX": "1", "MAKEFLAGS": ""}


def environment_with(folder, names):
    """It has these distributions and what they require, and nothing else: not even pip."""
    venv.create(folder, symlinks=True)
    site, queue = next(folder.glob("lib/*/site-packages")), list(names)
    for name in queue:
        distribution = importlib.metadata.distribution(name)
        needs = map(Requirement, distribution.requires or ())
        queue += {each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})} - {*queue}
        for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(distribution.locate_file(top))
    return folder / "bin" / "python"


def contents(folder):
    return sorted(Path(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)


@pytest.mark.install
def test_the_packages_run_from_source_and_leave_the_environment_as_it_was(tmp_path):
    python = environment_with(tmp_path / "node", REQUIRED)
    before = contents(tmp_path / "node")
    command = [python, ROOT / "benchmarks/from_source.py", "-m", "zcore", "plugins", "--json"]
    *skipped, listing = run(command, cwd=tmp_path, env=OFFLINE).stdout.split("\n", 2)
    plugins = {plugin["distribution"]: plugin for plugin in json.loads(listing)["plugins"]}
    assert skipped[0].startswith("Skipping zcore-lightning: lightning>=2.6,<3 is not installed")
    assert skipped[1].startswith("Skipping zcore-transformers: transformers>=5.17,<6 is not installed")
    assert len(plugins) == 10 and plugins["zcore-optim-nvme"]["status"] == "native Adam kernel"
    assert contents(tmp_path / "node") == before


def test_all_that_is_missing_is_named_and_nothing_is_installed(tmp_path):
    python = environment_with(tmp_path / "node", ["attrs", "numpy"])
    old = next(tmp_path.glob("node/lib/*/site-packages")) / "torch-2.9.1.dist-info"
    old.mkdir()
    (old / "METADATA").write_text("Metadata-Version: 2.1\nName: torch\nVersion: 2.9.1+cu128\n")
    done = run(["make", "gpu-check", f"PYTHON={python}"], cwd=ROOT, env=OFFLINE, check=False)
    wanted = "torch>=2.11 is needed, and 2.9.1+cu128 is installed; pluggy>=1.5 is not installed; importlib-metadata>=7"
    assert done.returncode and wanted in done.stderr and "pip" not in done.stdout


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    simdevice.build()
    return importlib.import_module("gpu_check")


def test_every_failure_is_reported_and_the_checks_after_it_run(gpu_check, capsys):
    def check(title):
        def body(settings):
            if title.startswith("dies") and torch.distributed.get_rank() == 1:
                os._exit(3)
            assert not title.startswith("fails")

        return gpu_check.Check(title, body)

    machine = gpu_check.describe_machine()
    checks = [check(title) for title in ("first", "fails", "second", "dies", "fails too", "last")]
    failures = gpu_check.run_checks(machine, next(gpu_check.arrangements(machine)), checks, time.monotonic() + 120)
    assert [failure.partition(": ")[2] for failure in failures] == ["fails", "dies", "fails too"]
    assert re.findall(r"(?m)^ok +(.*)", capsys.readouterr().out) == ["first", "second", "last"]


def test_one_gpu_gets_a_rank_through_nccl_and_two_over_gloo(gpu_check):
    arrangements = gpu_check.arrangements(gpu_check.Machine("cuda", 1, "nccl", ""))
    assert [(list(each.devices), each.backend) for each in arrangements] == [([0], "nccl"), ([0, 0], "gloo")]


@pytest.mark.slow
def test_the_budgets_check_sees_an_overrun_from_before_the_peak_was_last_reset(gpu_check, capsys):
    def with_an_overrun(settings):
        def greedy(*arguments):
            torch.empty(3 * 10**8, dtype=torch.uint8, device="sim")
            return prepare(*arguments)

        torch.sim.set_per_process_memory_fraction = lambda *_: None
        prepare, zcore.Engine.prepare = zcore.Engine.prepare, greedy
        gpu_check.device_checks.budget("host", settings)

    machine = gpu_check.describe_machine()
    lone = list(gpu_check.arrangements(machine))[1]
    assert gpu_check.run_checks(machine, lone, [gpu_check.Check("budget", with_an_overrun)], time.monotonic() + 120)
    assert re.search(r"The allocator reserved \d+ bytes", capsys.readouterr().out)


def test_the_whole_check_passes_with_only_torch_and_the_requirements(tmp_path, request):
    if not request.config.getoption("--zcore-all"):
        pytest.skip("takes minutes, so it runs with --zcore-all")
    python = environment_with(tmp_path / "node", REQUIRED)
    printed = run(["make", "gpu-check", f"PYTHON={python}"], cwd=ROOT, env=OFFLINE, timeout=3000).stdout
    assert "Skipping the language models" in printed and "times FSDP2's speed" in printed and "\n0 failed" in printed
