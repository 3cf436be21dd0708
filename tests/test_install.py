"""Real installs, outside the checkout. Each environment borrows torch and the like, but nothing of zcore's."""

import json
import re
import shutil
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import ROOT, run, torchrun

pytestmark = pytest.mark.install

PLUGINS = [
    "plugins/shard_tensor",
    "plugins/shard_bucket",
    "plugins/optim_nvme",
    "plugins/gemini",
    "plugins/moe_ep",
    "plugins/transformers",
    "plugins/lightning",
    "plugins/quantized",
    "plugins/context",
    "plugins/tensor",
]
TRAIN = """
import torch, zcore
model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
zcore.launch(device="cpu").prepare(model, optimizer)
model(torch.ones(1)).backward()
optimizer.step()
print(model.weight.item())
try:
    zcore.launch(sharding="bucket")
except zcore.ZcoreError as error:
    print(error)
"""


class Environment:
    def __init__(self, folder):
        self.folder, self.python = folder, folder / "bin" / "python"
        venv.create(folder, symlinks=True)
        borrowed = folder / "borrowed"
        borrowed.mkdir()
        for entry in Path(sysconfig.get_path("purelib")).iterdir():
            if "zcore" not in entry.name:
                (borrowed / entry.name).symlink_to(entry)
        next(folder.glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text(str(borrowed))

    def run(self, *arguments, **options):
        return run([self.python, *arguments], cwd=self.folder, **options)

    def install(self, *arguments, **options):
        self.run("-m", "pip", "install", "--no-index", "--no-build-isolation", "--no-cache-dir", *arguments, **options)

    def plugins(self):
        listing = run([self.folder / "bin" / "zcore", "plugins", "--json"], cwd=self.folder)
        return {plugin["distribution"]: plugin for plugin in json.loads(listing.stdout)["plugins"]}

    def sources(self, package):
        folder = next(self.folder.glob(f"lib/*/site-packages/{package}"))
        files = [path for path in folder.rglob("*.*") if path.suffix != ".pyc"]
        return {path.relative_to(folder): path.suffix == ".so" or path.read_bytes() for path in files}

    def run_example(self, ranks):
        for name in ("finetune.py", "zcore.toml"):
            shutil.copy(ROOT / "examples" / name, self.folder)
        arguments = ["finetune.py", "--steps", "15", "--settings", "zcore.toml", "--losses", "losses"]
        command = torchrun(*arguments, python=self.python) if ranks == 2 else [self.python, *arguments]
        assert "A sample" in run(command, cwd=self.folder).stdout
        losses = list(map(float, (self.folder / "losses").read_text().split()))
        assert len(losses) == 15 and losses[-1] < losses[0] - 1


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, with no build products."""
    folder = tmp_path_factory.mktemp("repository")
    ignored = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    shutil.copytree(ROOT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".git", *ignored))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run(["git", *command], cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    sources = [repository / package for package in [".", *PLUGINS, "model_zoo", "examples/plugin"]]
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", folder, *sources])
    return folder


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def test_the_kernel_and_one_plugin_train_and_the_rest_adds_to_them(environment, wheels):
    environment.install("--find-links", wheels, "zcore-shard-tensor")
    assert list(environment.plugins()) == ["zcore-kernel", "zcore-shard-tensor"]
    assert environment.run("-c", TRAIN).stdout.splitlines() == [
        "0.75",
        'sharding "bucket" is not installed (installed: tensor). It is in zcore-shard-bucket.',
    ]
    environment.install("--find-links", wheels, "zcore-shard-bucket", "zcore-optim-nvme", "zcore-gemini")
    assert "auto" in environment.plugins()["zcore-gemini"]["provides"]["placement"]
    assert environment.plugins()["zcore-optim-nvme"]["status"] == "native Adam kernel"
    environment.run_example(ranks=2)


def test_from_a_git_url_with_no_compiler_the_example_runs_on_torchs_adam(environment, repository):
    url = f"git+{repository.as_uri()}"
    environment.install(url, *(f"{url}#subdirectory={plugin}" for plugin in PLUGINS[1:3]), env={"CC": "/no/compiler"})
    assert environment.plugins()["zcore-optim-nvme"]["status"].startswith("torch's fused Adam, because no compiler")
    environment.run_example(ranks=1)


def test_one_command_installs_the_usual_set(environment, repository):
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir"]
    run([environment.python, "-m", "pip", "install", *options, "-r", "requirements.txt"], cwd=repository)
    usual = {f"zcore-{Path(plugin).name}".replace("_", "-") for plugin in PLUGINS} | {"zcore-kernel"}
    assert environment.plugins().keys() == usual - {"zcore-shard-tensor", "zcore-lightning"}


@pytest.mark.sample(3)
@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_stands_on_the_kernel_alone(plugin, environment, wheels, repository, tmp_path, request):
    """With `--zcore-all`, it also comes out the same from a git URL, and passes its own tests, which need the zoo."""
    package = f"zcore_{Path(plugin).name}"
    name = package.replace("_", "-")
    environment.install("--find-links", wheels, name)
    assert list(environment.plugins()) == sorted(["zcore-kernel", name])
    environment.run("-c", f"from {package} import *")
    if request.config.getoption("--zcore-all"):
        other, url = Environment(tmp_path / "from-git"), f"git+{repository.as_uri()}"
        other.install(url, f"{url}#subdirectory={plugin}")
        assert other.plugins().keys() == environment.plugins().keys()
        assert other.sources(package) == environment.sources(package)
        environment.install("--find-links", wheels, "zcore-zoo")
        print(environment.run("-m", "pytest", "-q", "-rs", repository / plugin).stdout)


def test_the_example_plugin_is_selected_by_name_and_passes_the_kit(environment, wheels, repository):
    environment.install("--find-links", wheels, "zcore-example-int8", "zcore-zoo")
    shutil.copy(repository / "examples/plugin/tests/test_int8.py", environment.folder)
    report = environment.run("-m", "pytest", "-v", "test_int8.py", env={"PYTEST_ADDOPTS": ""}).stdout
    assert "test_int8[sharding-int8-gather_restores_current_values-3ranks] PASSED" in report
    assert re.search(r"sharding-int8-llama-stage\S* PASSED", report) and "sharding-int8-mixtral] SKIPPED" in report
    assert list((environment.folder).glob("lib/*/site-packages/zcore_zoo/simdevice/*.cpp"))
