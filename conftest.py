"""Seeds every test, and lets a plugin's tests run where no other plugin is installed."""

import functools
import importlib.metadata
import runpy
from pathlib import Path

import pytest
import torch

import zcore

if "bucket" not in zcore.installed("sharding"):
    _source = Path(__file__).parent / "plugins/shard_tensor/zcore_shard_tensor/_strategy.py"
    _strategy, _launch = runpy.run_path(str(_source))["TensorShardStrategy"], zcore.launch

    @functools.wraps(_launch)
    def _launch_with_a_stand_in(path=None, **settings):
        return _launch(path, **{"sharding": _strategy()} | settings)

    zcore.launch = _launch_with_a_stand_in


@pytest.fixture(autouse=True)
def seeded():
    """torch starts from a random seed, and a failure must be one that can be repeated."""
    torch.default_generator.manual_seed(0)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not list(importlib.metadata.distributions(name=name)):
                pytest.skip(f"needs {name}")
