"""Seeds every test, and lets a plugin's tests run where no other plugin is installed."""

import functools
import importlib.metadata
import re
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of two plugins together is skipped if one of them is absent."""
    try:
        return (yield)
    except Exception as error:
        named = re.search(r"is not installed .* It is in (zcore-[\w-]+)", str(error))
        if named and not list(importlib.metadata.distributions(name=named[1])):
            pytest.skip(f"needs {named[1]}")
        raise
