"""The registry and `zcore plugins`, with real entry points on the path."""

import json
import re
import sys

import pytest

import zcore
from support import prepared, run, train
from zcore import ZcoreError
from zcore._cli import main
from zcore._kernel.registry import Registry
from zcore_zoo import compare, spawn

GOOD = """
import zcore

@zcore.hookimpl
def zcore_sharding():
    return {"mine": "zcore_shard_tensor:TensorShardStrategy"}
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(distribution, source):
        module = f"{distribution}_{tmp_path.name}".replace("-", "_")
        (tmp_path / f"{module}.py").write_text(source)
        info = tmp_path / f"{distribution.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[zcore]\nplugin = {module}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


def report(capsys, distribution):
    status = main(["plugins", "--json"])
    return status, next(p for p in json.loads(capsys.readouterr().out)["plugins"] if p["distribution"] == distribution)


def test_an_installed_plugin_is_listed_and_can_be_named(install, capsys):
    install("third-party", GOOD)
    status, plugin = report(capsys, "third-party")
    assert (status, plugin["provides"], plugin["errors"]) == (0, {"sharding": ["mine"]}, [])
    spawn(lambda: train(*prepared(sharding="mine")[1:]), 1)


@pytest.mark.parametrize(
    ("names", "ranks", "outcome"),
    [
        (["tensor", "bucket"], 2, "BucketTensorShardStrategy"),
        (["tensor"], 2, "TensorShardStrategy"),
        ([], 1, "Alone"),
        (["tensor", "mine"], 1, "Alone"),
        ([], 2, "2 ranks need a sharding plugin: .* It is in zcore-shard-bucket"),
        (["tensor", "mine"], 2, 'Several shardings are installed: mine, tensor. Name one, as sharding="mine"'),
    ],
)
def test_the_default_sharding(install, monkeypatch, names, ranks, outcome):
    install("third-party", GOOD)
    plugins = [p for p in Registry().plugins if p.provides.get("sharding", {}).keys() <= set(names)]
    monkeypatch.setattr(Registry, "__init__", lambda registry: setattr(registry, "plugins", plugins))

    def rank():
        try:
            engine = zcore.launch()
        except ZcoreError as error:
            return str(error)
        compare("accumulate_and_clip", precision="bf16")
        return type(engine.sharding).__name__

    assert all(re.match(outcome, result) for result in spawn(rank, ranks))


@pytest.mark.parametrize("options", [{}, {"level": 1}])
def test_a_missing_option_is_named(install, options):
    install("third-party", GOOD.replace('"zcore_shard_tensor:TensorShardStrategy"', "lambda size, level=0: None"))
    with pytest.raises(ZcoreError, match=r"missing a required argument: 'size'\. Its options: size, level"):
        Registry().create("sharding", "mine", options)


def test_an_observer_is_found_by_name_and_named_when_it_raises(install):
    source = """
import zcore

@zcore.hookimpl
def zcore_observers():
    return {"faulty": lambda: type("Any", (zcore.Observer,), {"prepared": lambda *_: 1 / 0})()}
"""
    install("third-party", source)
    with pytest.raises(ZcoreError, match=r'The observer "faulty" failed in prepared\(\)'):
        spawn(lambda: prepared(observers=["faulty"]), 1)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "failed to load .*no_such_module"),
        (GOOD.replace("zcore_shard_tensor:", "no_such_module:"), "failed to load .*no_such_module"),
        (GOOD.replace("zcore_sharding", "zcore_shardng"), 'implements zcore_shardng, .* mean "zcore_sharding"'),
        (GOOD.replace("@zcore.hookimpl", ""), "defines zcore_sharding without marking it"),
        (GOOD.replace("zcore_sharding()", "zcore_sharding(engine)"), "failed to load .*PluginValidationError"),
        (GOOD.replace("return {", "return 1, {"), "returns .* It must return a dict"),
        (GOOD + "ZCORE_PLUGIN_API = 2", "is written for plugin API 2"),
    ],
    ids=["import", "factory", "misspelt", "unmarked", "signature", "result", "version"],
)
def test_a_faulty_plugin_spoils_only_launches_that_name_it(install, capsys, source, message):
    install("third-party", source)
    with pytest.raises(ZcoreError, match=f"(?s)third-party {message}"):
        zcore.launch(sharding="mine")
    status, plugin = report(capsys, "third-party")
    assert status == 1 and "third-party" in plugin["errors"][0]
    spawn(lambda: train(*prepared()[1:]), 1)


def test_two_plugins_with_one_name_are_both_named(install, capsys):
    install("second", GOOD)
    install("first", GOOD)
    with pytest.raises(ZcoreError, match='sharding "mine" is claimed by first and second'):
        zcore.launch(sharding="mine")
    assert main(["plugins"]) == 1
    assert "claimed by first and second" in capsys.readouterr().out


def test_the_listing_keeps_each_kind_apart_from_its_names(capsys):
    main(["plugins"])
    assert "  checkpoints safetensors" in capsys.readouterr().out.splitlines()


def test_a_plugin_adds_a_command(install, capsys):
    source = """
import zcore

class Greet:
    def add_arguments(self, parser):
        parser.add_argument("name")

    def run(self, arguments):
        print(arguments.name, arguments.json)
        return 3

@zcore.hookimpl
def zcore_commands():
    return {"greet": Greet}
"""
    install("third-party", source)
    assert (main(["greet", "world", "--json"]), capsys.readouterr().out) == (3, "world True\n")


@pytest.mark.slow
def test_a_plugin_adds_a_model_to_the_zoo(install, tmp_path):
    source = """
import zcore

def register(zoo):
    import torch
    zoo.register("tiny", lambda: torch.nn.Linear(2, 2), lambda: torch.randn(3, 2), torch.mean, tags=["theirs"])

@zcore.hookimpl
def zcore_models():
    return {"theirs": register}
"""
    install("third-party", source)
    command = [sys.executable, "-m", "zcore", "check", "topology", "data", "--models", "theirs", "--json"]
    result = json.loads(run(command, env={"PYTHONPATH": str(tmp_path)}).stdout)
    assert result["failed"] == 0
    assert "topology-data-tiny-stage3-2ranks" in [check["id"] for check in result["checks"]]


def test_entry_modules_import_no_torch():
    code = "import sys, zcore; print(list(zcore.installed('sharding')), 'torch' in sys.modules)"
    assert run([sys.executable, "-c", code]).stdout == "['bucket', 'tensor'] False\n"


def test_every_public_name_exists():
    assert all(hasattr(zcore, name) for name in zcore.__all__)
