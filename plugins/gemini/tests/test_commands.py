"""`zcore trace` and `zcore plan`, as a user runs them."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import zcore
from support import spawn_on_sim
from zcore._cli import main
from zcore_zoo import simdevice, spawn

MODELS = """
import torch
from torch import nn

def build():
    blocks = (nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.GELU(), nn.SiLU()) for _ in range(12))
    return nn.Sequential(*blocks), torch.ones(4, 256)

def large():
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24))), torch.ones(4, 1024)

def bare():
    return nn.Linear(2, 2)

def flat():
    return nn.Linear(2, 2), torch.ones(1, 2), torch.sum

def mismatched():
    return nn.Linear(2, 2), torch.ones(1, 3)

def branching():
    return nn.Linear(2, 2), torch.ones(1, 2), lambda y: y.sum() if y.sum() > 0 else y.mean()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    Path("models.py").write_text(MODELS)


@pytest.fixture
def command(capsys):
    def run(line, status=0):
        assert main(line.split()) == status
        printed = capsys.readouterr()
        return printed.err if status == 2 else json.loads(printed.out) if "--json" in line else printed.out

    return run


def test_trace_writes_the_list_and_draws_it(command):
    pytest.importorskip("matplotlib")
    assert "6 periods" in command("trace hanging_param_model --plot timeline.svg")
    report = json.loads(Path("trace.json").read_text())
    assert [period["module"] for period in report["periods"]][:3] == ["HangingParamModel", "first", "second"]
    assert len(report["non_model_data"]) == 6
    assert "HangingParamModel" in Path("timeline.svg").read_text()


def test_trace_takes_a_function_a_batch_and_a_precision(command):
    report = command("trace models.py:flat --batch 10 --precision bf16 --device cpu -o list.json --json")
    assert report == json.loads(Path("list.json").read_text())
    assert report["non_model_data"][0] == 2 * (6 + 20 + 20)


def test_trace_shows_what_a_budget_does_to_each_block():
    line = "trace models.py:build --batch 512 --device cpu --device-memory 26MB --json"
    assert spawn(lambda: main(line.split()), 1) == [0]
    blocks = json.loads(Path("trace.json").read_text())["activations"]
    assert blocks.keys() <= set(map(str, range(12))) and blocks["0"]["recomputed"] % (512 * 256 * 4) == 0


def test_plot_says_how_to_get_matplotlib(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "zcore-gemini[plot]" in command("trace simple_net --plot", status=2)


def test_a_name_outside_the_zoo_says_that_it_needs_transformers(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "transformers is not installed" in command("plan simple_nte", status=2)


@pytest.mark.needs("zcore-optim-nvme")
@pytest.mark.slow
def test_a_plans_settings_put_the_state_on_disk_that_it_says(command):
    pytest.importorskip("zcore_optim_nvme")
    line = "plan models.py:large --device cpu --host-memory 740MB --json"
    assert any(remedy.startswith("--disk ") for remedy in command(line, status=1)["would_fit"])
    assert command(f"{line} --disk 1MB", status=1)["best"] is None
    chosen = command(f"{line} --disk 1GB")["best"]

    def rank():
        names = {}
        exec(MODELS, names)
        model, batch = names["large"]()
        engine = zcore.launch("zcore.toml", host_memory="20GB")  # a forked rank is as large as the test's process
        model, optimizer = engine.prepare(model, torch.optim.AdamW(model.parameters()))
        moved = []
        for _ in range(3):
            model(batch).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            moved.append(engine.offload.bytes_read + engine.offload.bytes_written)
        return moved[2] - moved[1]

    assert spawn(rank, 1) == [pytest.approx(2 * chosen["holds"]["disk"]["optimizer state"], rel=0.01)]


def test_the_settings_of_the_best_plan_train_within_the_budget(command):
    printed = command("plan models.py:build --device sim --ranks 2 --device-memory 3MB --host-memory 2GB")
    assert "device peak" in printed and "yes, best" in printed and "no\n" in printed
    settings = tomllib.loads(Path("zcore.toml").read_text())
    assert (settings["stage"], settings["device_memory"], settings["host_memory"]) == (3, "3MB", "2GB")

    def rank():
        names = {}
        exec(MODELS, names)
        model, batch = names["build"]()
        simdevice.set_capacity(3_000_000)
        engine = zcore.launch("zcore.toml")
        _, optimizer = engine.prepare(model, names["torch"].optim.AdamW(model.parameters()))
        for _ in range(3):
            model(batch.to(engine.device)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    spawn_on_sim(rank, 2)


def test_when_nothing_fits_each_remedy_does(command):
    line = "plan models.py:build --ranks 2 --batch 4096 --device-memory 15MB --json"
    report = command(line, status=1)
    assert "--device-memory 15MB is too small" in report["shortfall"] and "activations" in report["shortfall"]
    assert report["best"] is None and not Path("zcore.toml").exists()
    assert [remedy.split()[0] for remedy in report["would_fit"]] == ["--device-memory", "--batch"]
    for remedy in report["would_fit"]:
        assert command(f"{line} {remedy}")["best"]["fits"]


def test_a_plan_says_what_is_done_to_the_activations(command):
    report = command("plan models.py:build --ranks 2 --batch 512 --device-memory 15MB --json")
    assert report["settings"]["placement"] == "auto" and report["best"]["peak"]["device"] == 15_000_000
    saved = 12 * 3 * 512 * 256 * 4
    assert saved - 15_000_000 < report["best"]["activations"]["evicted"] < saved


def test_more_ranks_are_a_remedy_for_too_much_state(command):
    line = "plan models.py:build --device cpu --host-memory 356MB --json"
    (ranks,) = (remedy for remedy in command(line, status=1)["would_fit"] if "--ranks" in remedy)
    assert command(f"{line} {ranks}")["settings"]["device"] == "cpu"


def test_plan_reads_a_transformers_config_as_a_file_or_a_folder(command):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, n_positions=16, vocab_size=50)
    config.save_pretrained("tiny")
    expected = transformers.GPT2LMHeadModel(config).num_parameters()
    for name in ("tiny", "tiny/config.json"):
        assert command(f"plan {name} --batch 3 --sequence 8 --json")["parameters"] == expected
    assert "has 16 positions" in command("plan tiny --sequence 17", status=2)


def test_plan_overwrites_only_its_own_settings_unasked(command):
    Path("zcore.toml").write_text("stage = 1\n")
    assert "--output" in command("plan models.py:flat", status=2)
    assert Path("zcore.toml").read_text() == "stage = 1\n"
    command("plan models.py:flat --output zcore.toml")
    command("plan models.py:flat")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("plan missing.py:build", "no file missing.py"),
        ("plan models.py", "Say which function"),
        ("plan models.py:biuld", "It defines: build, large, bare"),
        ("plan models.py:bare", "must return (model, input)"),
        ("plan models.py:mismatched", "runs in plain PyTorch"),
        ("trace models.py:mismatched", "runs in plain PyTorch"),
        ("plan models.py:branching", "depends on its weights' values"),
        ("plan models.py:flat --sequence 4", "no sequence dimension"),
        ("plan models.py:flat --checkpointing", "no ModuleList"),
        ("plan models.py:flat --ranks 0", "--ranks 0 is not valid"),
        ("plan models.py:flat --host-memory lots", "not a size"),
        ("plan models.py:flat --device cpu --device-memory 1GB", "Give --host-memory"),
        ("plan models.py:flat -o missing/zcore.toml", "cannot be written"),
        ("trace models.py:flat --device nowhere", "not available"),
    ],
)
def test_bad_input_is_refused_with_its_cause(command, line, message):
    assert message in command(line, status=2)
