"""Seeds every test, thins the long ones, and lets a plugin's tests run where no other plugin is installed."""

import collections
import functools
import importlib.metadata
import os
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch

import zcore
from zcore._kernel.registry import Registry

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the tests fork their ranks, and the simulated device must be the only one

if not zcore.installed("sharding"):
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


@pytest.fixture(autouse=True, scope="session")
def autograd_without_threads():
    """Autograd starts a thread for each device at its first pass, and a forked rank can then run none.

    On a CUDA build of torch, fake tensors make up a device if there is none. So the first pass has to come before them.
    """
    torch.ones((), requires_grad=True).backward()


@pytest.fixture(autouse=True)
def seeded():
    """torch starts from a random seed, and a failure must be one that can be repeated."""
    torch.default_generator.manual_seed(0)


@pytest.hookimpl(tryfirst=True)  # before `-m` reads the markers
def pytest_collection_modifyitems(config, items):
    """Apply `sample` and the `keep` of `slow`. Both count a test's cases in one seeded order, from its first."""
    by_test, dropped = collections.defaultdict(list), set()
    for item in items:
        by_test[item.nodeid.partition("[")[0]].append(item)
    wants_all = config.getoption("--zcore-all", False) or config.getoption("keyword")
    for first, *others in by_test.values():
        cases = [first, *random.Random(0).sample(others, len(others))]
        if (sample := first.get_closest_marker("sample")) and not wants_all:
            dropped.update(cases[sample.args[0] :])
        if slow := first.get_closest_marker("slow"):
            for case in cases[: slow.kwargs.get("keep", 0)]:
                case.own_markers = [marker for marker in case.own_markers if marker.name != "slow"]
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for name in marker.args:
            if not list(importlib.metadata.distributions(name=name)):
                pytest.skip(f"needs {name}")
