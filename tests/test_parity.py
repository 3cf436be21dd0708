"""Every zoo entry against plain PyTorch, with all plugins composed."""

import itertools
import random

import pytest
import torch

from support import PartlyPrefetched, spawn_on_sim, spawn_on_strict_sim
from zcore_zoo import compare, model_zoo, spawn

AXES = {
    "stage": (3, 2, 1),
    "sharding": ("bucket", "tensor"),
    "ranks": (2, 3, 1),
    "init": (False, True),
    "offload": ("none", "host"),
}
PRODUCT = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
VARIANTS = [{"precision": "bf16"}, {"precision": "fp16"}, {"device": "sim"}, {"precision": "bf16-mixed"}]
PLACED = [{"placement": name, "device": device} for device in ("sim", "cpu") for name in ("auto", "host", "static")]
STRICT = [
    {"stage": 3},
    {"stage": 1, "offload": "host"},
    {"stage": 3, "placement": "host", "precision": "bf16"},
    {"stage": 2, "sharding": "tensor", "precision": "fp16"},
    {"stage": 3, "placement": "auto", "init": True},
]


def applies(entry, variant):
    needs = {"fp32_only": "precision" in variant, "cpu_only": variant.get("device") == "sim"}
    return not any(needs[tag] for tag in needs.keys() & entry.tags)


def combinations(exhaustive):
    """By default each entry runs once at stage 3 on several ranks, and every third in another combination too.

    The combinations take turns, so all are used. Every other run has a variant or a placement.
    """
    shuffled = random.Random(0).sample(PRODUCT, len(PRODUCT))
    hardest = [settings for settings in shuffled if settings["stage"] == 3 and settings["ranks"] > 1]
    hard, others = itertools.cycle(hardest), itertools.cycle(s for s in shuffled if s not in hardest)
    extras = itertools.cycle([each for extra in VARIANTS * 2 + PLACED[:4] for each in ({}, extra)] + [{}])
    for index, (name, entry) in enumerate(model_zoo.items()):
        first = next(hard)
        if exhaustive:
            runs = [(settings, {}) for settings in PRODUCT]
            runs += [(first | {"stage": stage}, variant) for variant in VARIANTS for stage in AXES["stage"]]
            runs += [(first if place % 2 else next(others), extra) for place, extra in enumerate(PLACED, index)]
            chosen = [settings | extra for settings, extra in runs if applies(entry, extra)]
        else:
            runs = [(settings, next(extras)) for settings in ([first] if index % 3 else [first, next(others)])]
            chosen = [settings | extra if applies(entry, extra) else settings for settings, extra in runs]
        jobs = {}  # those with the same ranks and device share processes
        for settings in chosen:
            jobs.setdefault((settings["ranks"], settings.get("device", "cpu")), []).append(settings)
        for (ranks, device), job in jobs.items():
            label = "-".join(f"{k}={v}" for k, v in job[0].items()) if len(job) == 1 else f"ranks={ranks}-{device}"
            yield pytest.param(name, job, id=f"{name}-{label}")


def strict_combinations(exhaustive):
    """By default each entry runs in one of the settings, which take turns."""
    on_a_device = [entry for entry in model_zoo.values() if "cpu_only" not in entry.tags]
    for index, entry in enumerate(on_a_device):
        for place in range(len(STRICT)) if exhaustive else [index % len(STRICT)]:
            settings = STRICT[place] | ({} if applies(entry, STRICT[place]) else {"precision": "fp32"})
            yield pytest.param(entry.name, settings, id=f"{entry.name}-{place}")


def pytest_generate_tests(metafunc):
    exhaustive = metafunc.config.getoption("--zcore-all")
    if "job" in metafunc.fixturenames:
        metafunc.parametrize(("name", "job"), list(combinations(exhaustive)))
    if "strict_settings" in metafunc.fixturenames:
        metafunc.parametrize(("name", "strict_settings"), list(strict_combinations(exhaustive)))


@pytest.mark.slow(keep=50)
@pytest.mark.sample(110)
def test_trains_as_plain_pytorch(name, job):
    def rank():
        for settings in job:
            print(settings)  # the last one printed is the one that failed
            compare(name, **{key: value for key, value in settings.items() if key != "ranks"})

    model_zoo[name].preload()
    (spawn_on_sim if job[0].get("device") == "sim" else spawn)(rank, job[0]["ranks"])


@pytest.mark.slow(keep=10)
@pytest.mark.sample(25)
def test_trains_as_plain_pytorch_on_a_strict_device(name, strict_settings):
    """With a late default stream, a device index for each rank, and collectives that hold up only their stream."""
    model_zoo[name].preload()
    spawn_on_strict_sim(lambda: compare(name, device="sim", timeout=60, **strict_settings), 2)


@pytest.mark.slow(keep=2)
@pytest.mark.sample(8)
@pytest.mark.parametrize("answers", [(True, False), (False, True, True)], ids=["every other", "two in three"])
@pytest.mark.parametrize("name", model_zoo)
def test_any_of_the_units_may_be_prefetched(name, answers):
    device = "cpu" if "cpu_only" in model_zoo[name].tags else "sim"
    settings = {"placement": PartlyPrefetched(*answers), "unit_size": 0, "device": device, "timeout": 60}
    model_zoo[name].preload()
    (spawn if device == "cpu" else spawn_on_strict_sim)(lambda: compare(name, **settings), 2)


@pytest.mark.sample(2)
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
