"""The code in the docs runs, and its strategies train as plain PyTorch does."""

import importlib
import inspect
import re
import sys
import tomllib

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import zcore
from front_end_support import save_model
from parallel_support import Decoder, check_parity, decoder_loss
from support import ROOT, guide, prepared, python_blocks, run, spawn_on_sim, stack, torchrun, train
from zcore_zoo import compare, model_zoo, simdevice, spawn

PLUGINS = [f"zcore_{path.name}" for path in sorted(ROOT.glob("plugins/*"))]


@pytest.mark.slow
def test_the_readmes_loop_runs(tmp_path):
    (tmp_path / "train.py").write_text(python_blocks("README.md")[0])
    assert "loss" in run(torchrun("train.py"), cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_tutorials_three_runs_print_the_same_falling_losses(tmp_path):
    def losses(command):
        return [float(loss) for loss in re.findall(r"loss (\S+)", run(command, cwd=tmp_path).stdout)]

    budget = re.search(r"```toml\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)[1]
    files = dict(zip(["job.py", "plain.py", "train.py"], python_blocks("docs/tutorial.md"), strict=True))
    for name, text in (files | {"budget.toml": budget, "tight.toml": budget.rstrip().rpartition("\n")[0]}).items():
        (tmp_path / name).write_text(text)
    expected = losses([sys.executable, "plain.py"])
    assert expected == sorted(expected, reverse=True) and len(expected) == 3
    assert losses(torchrun("train.py")) == pytest.approx(expected, abs=2e-4)
    assert losses(torchrun("train.py", "budget.toml")) == pytest.approx(expected, abs=2e-4)
    refusal = run(torchrun("train.py", "tight.toml"), cwd=tmp_path, check=False).stderr
    assert "device_memory=80MB is too small" in refusal


def test_the_index_has_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)\)", (ROOT / "docs/README.md").read_text()))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")} - {"README.md"}


def test_the_files_that_the_architecture_names_exist():
    for name in re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()):
        assert any((ROOT / folder / name).exists() for folder in (".", "zcore", "zcore/_runtime")), name


@pytest.mark.parametrize("page", ["api", "deepspeed", "nvme", "planning", "quantization", "report", "transformers"])
def test_a_pages_code_runs(page, tmp_path, monkeypatch):
    def rank():
        save_model("base")
        tokens = torch.arange(3, 12)
        names = {"name": "base", "dataset": [{"input_ids": tokens, "labels": tokens}] * 8}
        for block in python_blocks(f"docs/{page}.md"):
            exec(block, names)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    model_zoo["llama"].preload()
    assert python_blocks(f"docs/{page}.md")
    spawn(rank, 1)


@pytest.mark.slow
def test_the_page_on_sharing_a_batch_trains_each_group_to_one_loss():
    def rank():
        exec(python_blocks("docs/parallelism.md")[0], names := {})
        return names["loss"].item()

    model_zoo["llama"].preload()
    assert len(set(spawn(rank, 4))) == 1


def test_the_accelerate_pages_code_makes_an_accelerator():
    def rank():
        exec(python_blocks("docs/accelerate.md")[1], names := {})
        return names["accelerator"].engine.precision

    assert spawn(rank, 2) == ["bf16-mixed"] * 2


@pytest.mark.slow
def test_the_checkpoint_pages_code_and_command_run(tmp_path):
    run([sys.executable, "-c", python_blocks("docs/checkpoints.md")[0]], cwd=tmp_path)
    command = re.search(r"(?m)^zcore export .*", (ROOT / "docs/checkpoints.md").read_text())[0]
    run([sys.executable, "-m", *command.split()], cwd=tmp_path)
    assert load_file(tmp_path / "out/model.safetensors")["weight"].dtype == torch.bfloat16


@pytest.mark.slow
def test_the_guides_package_gives_its_strategy_a_name(tmp_path):
    page, blocks = (ROOT / "docs/writing-a-plugin.md").read_text(), python_blocks("docs/writing-a-plugin.md")
    entries = tomllib.loads(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])["project"]["entry-points"]["zcore"]
    files = {
        "my_package/plugin.py": f"import zcore\n{blocks[-1]}",
        "my_package/strategy.py": "".join(blocks[:2]),
        "mine-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: mine\nVersion: 1",
        "mine-1.dist-info/entry_points.txt": "[zcore]\n" + "\n".join(map(" = ".join, entries.items())),
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    code = "import zcore; print(zcore.launch(placement={'name': 'host_tail', 'fraction': 0.25}).placement.fraction)"
    assert run([sys.executable, "-c", code], cwd=tmp_path).stdout == "0.25\n"


def test_the_settings_files_in_the_docs_launch(tmp_path):
    def rank():
        for page in ("settings", "nvme"):
            text = re.search(r"```toml\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.DOTALL)[1]
            (tmp_path / "zcore.toml").write_text(text.replace("/scratch", str(tmp_path)))
            zcore.launch(tmp_path / "zcore.toml").close()

    spawn(rank, 1)


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*/README.md"), *ROOT.glob("*/*/README.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                page,
                anchor,
            )


@pytest.mark.parametrize("package", ["zcore", "zcore_zoo", "zcore_zoo.simdevice", *PLUGINS])
def test_every_public_name_is_documented(package):
    text = "".join(page.read_text() for page in [*ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/README.md")])
    module = importlib.import_module(package)
    names = set(module.__all__)
    for cls in filter(inspect.isclass, [getattr(module, name) for name in names]):
        foreign = [base for base in cls.__mro__ if not base.__module__.startswith("zcore")]
        own = {name for name in [*vars(cls), *inspect.get_annotations(cls)] if not name.startswith("_")}
        names |= {name for name in own if not any(hasattr(base, name) for base in foreign)}
    assert [name for name in sorted(names) if not re.search(rf"[`.(]{name}\b", text)] == []


def test_the_guides_topology_that_shares_a_batch():
    spawn(lambda: check_parity(Decoder(), guide()["Columns"](), loss_of=decoder_loss) and None, 4)


def test_the_guides_sharding():
    spawn(lambda: compare("awkward_shapes", sharding=guide()["AllReduce"]()), 3)


@pytest.mark.sample(1)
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


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", ["custom_simple_net", "rolled_back", "state_read_and_edited"])
def test_the_guides_offload(name):
    spawn(lambda: compare(name, offload=guide()["FileOffload"]()), 2)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("stage", [1, 3])
def test_placement_may_put_everything_in_an_offloads_tier(stage):
    class AllInFiles(zcore.PlacementStrategy):
        def place(self, units, budget):
            return [zcore.UnitPlacement(weights="file", gradients="file", optimizer="file")] * len(units)

    def rank():
        for name in ("accumulate_and_clip", "written_in_every_way", "adafactor", "evaluated_by_rank_zero"):
            compare(name, offload=guide()["FileOffload"](), placement=AllInFiles(), stage=stage, precision="bf16")

    spawn(rank, 2)


def test_the_guides_transform():
    def rank():
        model = model_zoo["simple_net"].model_fn()
        zcore.launch(transforms=[guide()["FreezeEmbeddings"]()]).prepare(model)
        model(**model_zoo["simple_net"].data_fn()).sum().backward()
        return [name for name, parameter in model.named_parameters() if parameter.grad is None]

    assert spawn(rank, 2) == [["embedding.weight"]] * 2


def test_the_guides_observer():
    def rank():
        traffic = guide()["Traffic"]()
        model = prepared(stack(2), observers=[traffic], unit_size=0)[1]
        model(torch.ones(8))
        return traffic.gathered

    assert spawn(rank, 2) == [{"0.0": 72 * 4 // 2, "1.0": 72 * 4 // 2}] * 2


def test_the_guides_checkpoint_format(tmp_path):
    def rank():
        engine, model, optimizer = prepared(checkpoints=guide()["WholeWeights"]())
        engine.save(tmp_path / "weights.pt", model=model)
        train(model, optimizer)
        engine.load(tmp_path / "weights.pt", model=model)
        assert_close([model.state_dict(), torch.load(tmp_path / "weights.pt")["model"]], [stack().state_dict()] * 2)

    spawn(rank, 2)


def test_the_guides_topology():
    spawn(lambda: compare("accumulate_and_clip", topology=guide()["Pairs"]()), 4)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        (lambda rank: zcore.Mesh([[rank]]), r"the mesh \(\(\d,\),\), which must .* name each of the 2 ranks once"),
        (lambda rank: zcore.Mesh([[rank, 1 - rank]]), "disagree at prepare, on the topology's meshes"),
        (lambda rank: zcore.Mesh([[0, 1]], parts=3), "do not divide into 3 parts"),
        (lambda rank: zcore.Mesh([[0, 1]], parts=2), r"cuts 0.0.weight, which is \[7, 7\] torch.float32, into 2"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, message):
    class Faulty(zcore.TopologyStrategy):
        def mesh(self, name, parameter):
            return mesh(self.world.rank)

    def rank():
        with pytest.raises(zcore.ZcoreError, match=message):
            zcore.launch(topology=Faulty()).prepare(stack(width=7))

    spawn(rank, 2)
