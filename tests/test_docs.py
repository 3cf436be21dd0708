"""The code in the docs runs, and its strategies train as plain PyTorch does."""

import functools
import re

import pytest
import torch

import zcore
from support import ROOT, run, spawn_on_sim, stack, torchrun
from zcore_zoo import compare, simdevice, spawn


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@functools.cache
def guide():
    names = {}
    for block in python_blocks("docs/writing-a-strategy.md"):
        if "conformance(" not in block:
            exec(block, names)
    return names


def test_the_readmes_loop_runs(tmp_path):
    (tmp_path / "train.py").write_text(python_blocks("README.md")[0])
    assert "loss" in run(torchrun(tmp_path / "train.py")).stdout


def test_every_public_name_is_documented():
    text = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in zcore.__all__ if not re.search(rf"[`.]{name}\b", text)] == []


def test_the_guides_sharding():
    spawn(lambda: compare("awkward_shapes", sharding=guide()["AllReduce"]()), 3)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_guides_placement(stage):
    def rank():
        compare("simple_net", placement=guide()["HostTail"](), device="sim", stage=stage, precision="bf16")
        compare("weights_edited_between_steps", placement=guide()["HostTail"](), device="sim", stage=stage)

    spawn_on_sim(rank, 2)


def test_the_guides_placement_keeps_its_share_off_the_device():
    def rank():
        zcore.launch(placement=guide()["HostTail"](fraction=0.25), unit_size=0).prepare(model := stack(8))
        return simdevice.used() / sum(parameter.numel() * 4 for parameter in model.parameters())

    assert spawn_on_sim(rank, 2) == [0.75 / 2] * 2


@pytest.mark.parametrize("name", ["custom_simple_net", "rolled_back", "state_read_and_edited"])
def test_the_guides_offload(name):
    spawn(lambda: compare(name, offload=guide()["FileOffload"]()), 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_placement_may_put_everything_in_an_offloads_tier(stage):
    class AllInFiles(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="file", gradients="file", optimizer="file")] * len(units)

    def rank():
        for name in ("accumulate_and_clip", "written_in_every_way", "adafactor", "evaluated_by_rank_zero"):
            compare(name, offload=guide()["FileOffload"](), placement=AllInFiles(), stage=stage, precision="bf16")

    spawn(rank, 2)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_the_guides_topology(stage):
    def rank():
        for name in ("accumulate_and_clip", "order_differs_by_rank", "gradient_logged_by_rank_zero", "adafactor"):
            compare(name, topology=guide()["Pairs"](), stage=stage, init=stage == 3)

    spawn(rank, 4)


def test_a_topology_may_give_each_rank_parameters_of_its_own():
    """As expert parallelism does. Their gradient is the sum over their holders, divided by the world size."""

    class OwnHead(zcore.TopologyStrategy):
        def mesh(self, name, parameter):
            return zcore.Mesh([[self.world.rank] if name == "1.weight" else range(self.world.size)])

    def rank(rank):
        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
        for layer, value in zip(model, (2.0, 1.0 + 2 * rank), strict=True):
            torch.nn.init.constant_(layer.weight, value)
        engine = zcore.launch(topology=OwnHead())
        engine.prepare(model)
        model(torch.ones(1)).backward()
        norm = engine.clip_grad_norm_(model, 100).item()
        return [layer.weight.grad.item() for layer in model], model[1].weight.item(), norm

    assert spawn(rank, 2) == [([2.0, 1.0], own, pytest.approx(6**0.5)) for own in (1.0, 3.0)]


def test_a_topology_whose_ranks_contradict_each_other_is_refused():
    class Lopsided(zcore.TopologyStrategy):
        def mesh(self, name, parameter):
            return zcore.Mesh([range(self.world.rank + 1)])

    def rank():
        with pytest.raises(zcore.ZcoreError, match=r"gave rank 1 the mesh \(\(0, 1\),\), which is not the one"):
            zcore.launch(topology=Lopsided()).prepare(stack())

    spawn(rank, 2)
