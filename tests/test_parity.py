"""Every zoo entry against plain PyTorch, with all plugins composed."""

import itertools
import random

import pytest
import torch

from support import spawn_on_sim
from zcore_zoo import compare, model_zoo, spawn

AXES = {
    "stage": (3, 2, 1),
    "sharding": ("bucket", "tensor"),
    "ranks": (2, 3, 1),
    "init": (False, True),
    "offload": ("none", "host"),
}
PRODUCT = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
VARIANTS = [{"precision": "bf16"}, {"precision": "fp16"}, {"device": "sim"}]


def applies(entry, variant):
    return not {"fp32_only" if "precision" in variant else "cpu_only"} & entry.tags


def combinations(exhaustive):
    """By default each entry runs twice: at stage 3 on several ranks, and in another combination.

    The combinations take turns, so all are used. Two thirds of the entries have a variant in one of their runs.
    """
    shuffled = random.Random(0).sample(PRODUCT, len(PRODUCT))
    hardest = [settings for settings in shuffled if settings["stage"] == 3 and settings["ranks"] > 1]
    turns = zip(itertools.cycle(hardest), itertools.cycle(s for s in shuffled if s not in hardest))
    for index, ((name, entry), turn) in enumerate(zip(model_zoo.items(), turns, strict=False)):
        variants = [variant for variant in VARIANTS if applies(entry, variant)]
        chosen = list(turn)
        if exhaustive:
            chosen = PRODUCT + [turn[0] | variant | {"stage": s} for variant in variants for s in AXES["stage"]]
        elif variants and index % 3:
            chosen[index % 3 - 1] = chosen[index % 3 - 1] | variants[index // 3 % len(variants)]
        for settings in chosen:
            yield pytest.param(name, settings, id="-".join([name, *(f"{k}={v}" for k, v in settings.items())]))


def pytest_generate_tests(metafunc):
    if "settings" in metafunc.fixturenames:
        metafunc.parametrize(("name", "settings"), list(combinations(metafunc.config.getoption("--zcore-all"))))


def test_trains_as_plain_pytorch(name, settings):
    model_zoo[name].preload()
    options = {key: value for key, value in settings.items() if key != "ranks"}
    run = spawn_on_sim if settings.get("device") == "sim" else spawn
    run(lambda: compare(name, **options), settings["ranks"])


@pytest.mark.parametrize("unit_size", [0, 600, "1MB"])
@pytest.mark.parametrize("name", ["gpt2_checkpointed", "order_differs_by_rank"])
def test_any_unit_size_gives_the_same_result(name, unit_size):
    model_zoo[name].preload()
    spawn(lambda: compare(name, unit_size=unit_size), 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_gradients_may_travel_in_bf16(stage):
    spawn(lambda: compare("simple_net", stage=stage, reduce_dtype="bf16"), 3)


@pytest.mark.parametrize("name", ["accumulate_and_clip", "evaluated_by_rank_zero", "gradient_logged_by_rank_zero"])
def test_no_wait_is_missing_when_the_loop_runs_on_a_side_stream(name):
    """There the simulated device defers all work, so a read that does not wait for it sees stale values."""

    def rank():
        with torch.Stream("sim"):
            compare(name, device="sim", offload="host")

    spawn_on_sim(rank, 2)
