"""What a checkpoint holds, and where it can be loaded."""

import functools
import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import NOTES, Job, Net
from support import ROOT, prepared, spawn_on_sim, stack, train
from zcore._cli import main
from zcore_moe_ep import MoE
from zcore_zoo import live_bytes, model_zoo, spawn

SETTINGS = [
    {"stage": 3},
    {"stage": 1, "sharding": "tensor", "offload": "host", "unit_size": 0},
    {"stage": 2, "offload": "nvme", "placement": "auto"},
    {"stage": 3, "topology": {"name": "hybrid", "size": 1}},
]


@pytest.mark.slow(keep=2)
@pytest.mark.parametrize(
    ("optimizer", "settings"),
    [
        ("adamw", {}),
        ("adamw", {"precision": "fp16", "stage": 2}),
        ("adamw", {"precision": "bf16", "offload": "nvme", "placement": "auto", "device": "sim"}),
        ("adafactor", {"precision": "bf16", "offload": "nvme"}),
        ("whole", {"stage": 1}),
    ],
    ids=str,
)
def test_a_resumed_run_goes_on_bit_for_bit(optimizer, settings, tmp_path):
    def rank(rank):
        first = Job(settings, optimizer, make=functools.partial(Net, dropout=0.3))
        torch.manual_seed(rank), random.seed(rank), np.random.seed(rank)
        first.train(3, randomly=True).save(tmp_path / "run").train(3, randomly=True)
        draw = np.random.rand()
        second = Job(settings, optimizer, seed=5, make=functools.partial(Net, dropout=0.3)).train(1)
        second.load(tmp_path / "run").train(3, randomly=True)
        assert_close(second.state(), first.state(), rtol=0, atol=0)
        assert (second.engine.loss_scale, np.random.rand()) == (first.engine.loss_scale, draw)
        assert second.engine.skipped_steps == first.engine.skipped_steps

    (spawn_on_sim if "device" in settings else spawn)(rank, 3)


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "whole"])
def test_it_trains_on_with_any_ranks_and_settings(optimizer, tmp_path):
    def leg(number, settings):
        job = Job(settings, optimizer, seed=number)
        (job.load(tmp_path) if number else job).train(1).save(tmp_path)
        assert_close(job.state(), Job(None, optimizer).train(number + 1).state())

    for number, (ranks, settings) in enumerate(zip((2, 3, 1, 2, 4), [*SETTINGS, {}], strict=True)):
        spawn(functools.partial(leg, number, settings), ranks)


def test_it_trains_on_with_any_expert_size(tmp_path):
    def make():
        return nn.Sequential(nn.Embedding(11, 11), MoE(11, 3, 4, gated=False))

    def rank():
        topologies = [{"name": "expert", "size": 2}, {"name": "expert", "size": 4}, {"name": "hybrid", "size": 2}]
        for number, topology in enumerate([*topologies, {"name": "expert", "size": 2, "adjacent": False}]):
            job = Job({"topology": topology}, seed=number, make=make)
            (job.load(tmp_path) if number else job).train(1).save(tmp_path)
            assert_close(job.state(), Job(make=make).train(number + 1).state())

    spawn(rank, 4)


def test_each_rank_gets_its_own_objects_and_a_new_rank_gets_rank_0s(tmp_path):
    def notes(rank):
        tensors = {"t": torch.arange(6).view(2, 3).T + rank, "z": torch.ones(1, dtype=torch.complex128)}
        return tensors | {"array": np.arange(3.0), "number": np.float32(2), "sparse": torch.eye(2).to_sparse()}

    def load(rank):
        mine, plain = {"stale": 1}, {}
        zcore.launch().load(tmp_path, mine=mine, plain=plain)
        assert_close(mine, notes(rank % 2))
        assert plain == NOTES and list(map(type, plain.values())) == list(map(type, NOTES.values()))

    spawn(lambda rank: zcore.launch().save(tmp_path, mine=notes(rank), plain=NOTES), 2)
    spawn(load, 3)


def test_a_model_in_another_memory_order_or_not_prepared_loads_too(tmp_path):
    def rank():
        saved = Job({}).train(1).save(tmp_path)

        def make():
            model = Net()
            model.turned = nn.Parameter(model.turned.detach().contiguous())
            return model

        assert_close(Job({}, make=make).load(tmp_path).state(), saved.state())
        plain = Job(seed=1)
        saved.engine.load(tmp_path, **plain.objects)
        assert_close(plain.state(), saved.state())

    spawn(rank, 2)


@pytest.mark.parametrize("settings", [{}, {"stage": 1, "precision": "bf16"}], ids=str)
def test_a_model_from_the_meta_device_is_refused_until_it_is_filled(settings, tmp_path):
    def on_meta():
        with torch.device("meta"):
            return Net()

    def rank():
        first = Job(settings).train(2).save(tmp_path)
        empty = Job(settings, make=on_meta)
        for use in (lambda: empty.train(1), empty.model.state_dict, lambda: empty.save(tmp_path)):
            with pytest.raises(zcore.ZcoreError, match="built on the meta device and has no values"):
                use()
        assert_close(empty.load(tmp_path).train(2).state(), first.train(2).state(), rtol=0, atol=0)
        _, layer, optimizer = prepared(nn.Linear(8, 8, device="meta"), **settings)
        with pytest.raises(zcore.ZcoreError, match="weight was built on the meta device"):
            train(layer, optimizer)
        layer.load_state_dict({"weight": torch.eye(8), "bias": torch.zeros(8)})
        assert layer(torch.ones(8)).tolist() == [1] * 8

    spawn(rank, 2)


def test_state_on_disk_is_streamed_a_shard_at_a_time(tmp_path):
    class OnDisk(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="disk", gradients="disk", optimizer="disk")] * len(units)

    def rank():
        engine, model, optimizer = prepared(stack(8, 256), offload="nvme", placement=OnDisk())
        train(model, optimizer, width=256)
        seen, slot = [], zcore.Slot.__subclasses__()
        disk = next(cls for cls in slot if cls.__name__ == "DiskSlot")
        for name in ("read", "write"):
            method = getattr(disk, name)
            setattr(disk, name, lambda *args, method=method: seen.append(live_bytes()) or method(*args))
        before = live_bytes()
        engine.save(tmp_path, model=model, optimizer=optimizer)
        engine.load(tmp_path, model=model, optimizer=optimizer)
        assert len(seen) >= 64 and max(seen) - before <= 2 * 256 * 256 * 4 / 2

    spawn(rank, 2)


@pytest.mark.parametrize("version", [1, 2, 4])
def test_a_checkpoint_of_every_released_format_opens(version):
    """Each is a `Job` after two steps on two ranks, with `NOTES` and the weights that it started from.

    Version 3 has small state, and is opened by the tests of that.
    """
    folder = ROOT / f"tests/checkpoints/version-{version}"

    def rank():
        job, plain = Job({}, seed=1).load(folder), Job()
        assert job.objects["notes"] == NOTES
        job.engine.load(folder, start=(start := {}))
        plain.model.load_state_dict(start)
        assert_close(job.train(3).state(), plain.train(5).state())

    spawn(rank, 3)


def test_the_files_are_safetensors_that_hold_each_element_once(tmp_path):
    spawn(lambda: Job({"topology": {"name": "hybrid", "size": 2}}).save(tmp_path) and None, 4)
    entry = json.loads((tmp_path / "manifest.json").read_text())["objects"]["model"]
    files = [load_file(tmp_path / file["path"]) for file in entry["files"]]
    pieces = [file["model/state/embedding.weight"] for file in files if "model/state/embedding.weight" in file]
    assert_close(torch.cat(pieces).view(11, 5), Job().model.embedding.weight.detach())


def test_export_gives_a_file_that_the_plain_model_loads(tmp_path, capsys):
    spawn(lambda: Job({"precision": "fp32"}).train(2).save(tmp_path / "run") and None, 3)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["files"] == ["model.safetensors"]
    (expected,) = spawn(lambda: Job().train(2).model.state_dict(), 1)
    assert_close(load_file(tmp_path / "out" / "model.safetensors"), expected)
    for options, message in ((["out"], "already holds something"), (["new", "--model", "x"], "Name one with")):
        assert main(["export", str(tmp_path / "run"), str(tmp_path / options[0]), *options[1:]]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "topology"), [("bert", "data"), ("gpt2", "data"), ("mixtral", "expert")])
def test_transformers_opens_an_export(name, topology, tmp_path):
    def rank():
        torch.manual_seed(0)
        engine, model, _ = prepared(model_zoo[name].model_fn(), topology=topology)
        engine.save(tmp_path / "run", model=model)

    model_zoo[name].preload()
    spawn(rank, 2)
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out"), "--precision", "bf16"]) == 0
    torch.manual_seed(0)
    plain = model_zoo[name].model_fn().bfloat16()
    opened, report = type(plain).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and len(list(opened.parameters())) == len(list(plain.parameters()))
    assert_close(opened.state_dict(), plain.state_dict(), rtol=0, atol=0)
