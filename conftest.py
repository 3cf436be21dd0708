"""Seeds every test, and lets a plugin's tests run where no other plugin is installed."""

import functools
import importlib.metadata
import runpy
import sys
from pathlib import Path

import pytest
import torch

import zcore
from zcore._kernel.registry import Registry

if "bucket" not in zcore.installed("sharding"):
    _source = Path(__file__).parent / "plugins/shard_tensor/zcore_shard_tensor/_strategy.py"
    _strategy, _launch = runpy.run_path(str(_source))["TensorShardStrategy"], zcore.launch

    @functools.wraps(_launch)
    def _launch_with_a_stand_in(path=None, **settings):
        return _launch(path, **{"sharding": _strategy()} | settings)

    zcore.launch = _launch_with_a_stand_in


@pytest.fixture(autouse=True, scope="session")
def plugins_found_once():
    """A launch reads the metadata of every installed package. Tests that add a plugin do so by changing the path."""
    path, read, found = list(sys.path), Registry.__init__, Registry().plugins

    def remembering(registry):
        if sys.path == path:
            registry.plugins = list(found)
        else:
            read(registry)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Registry, "__init__", remembering)
        yield


@pytest.fixture(autouse=True)
def seeded():
    """torch starts from a random seed, and a failure must be one that can be repeated."""
    torch.default_generator.manual_seed(0)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not list(importlib.metadata.distributions(name=name)):
                pytest.skip(f"needs {name}")
