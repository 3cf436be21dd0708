"""Settings in the forms that people type."""

import datetime

import pytest
import torch

import zcore
from support import Capacities, prepared, spawn_on_sim, train
from zcore import ZcoreError
from zcore._kernel.settings import Settings
from zcore_zoo import spawn


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *(("precision", each, "bf16") for each in ("bfloat16", torch.bfloat16, "BF16", "torch.bfloat16", " bf16 ")),
        *(("precision", each, "fp16") for each in ("Float16", torch.half, "half")),
        ("precision", "BF16_mixed", "bf16-mixed"),
        ("reduce_dtype", torch.bfloat16, "bf16"),
        ("stage", "2", 2),
        ("host_memory", "20G", 20 * 10**9),
        ("host_memory", "20Gi", 20 * 2**30),
        ("host_memory", "2e9", 2 * 10**9),
        ("unit_size", "1_000_000", 10**6),
        *(("timeout", each, 90) for each in ("90", "90 s", "1.5min", datetime.timedelta(seconds=90))),
        ("device", "CPU", torch.device("cpu")),
        ("keep_fp32", "router", ("router",)),
    ],
    ids=str,
)
def test_another_spelling_means_the_same(name, typed, meant):
    assert getattr(Settings(**{name: typed}), name) == meant


def test_names_and_options_may_be_in_any_case_and_quoted(tmp_path):
    text = (
        'Stage = "2"\nSHARDING = {Name = "Bucket", Shared_Memory = "False"}\ntopology = {name = "HYBRID", size = "2"}'
    )
    (tmp_path / "zcore.toml").write_text(text)

    def rank():
        engine, model, optimizer = prepared(path=tmp_path / "zcore.toml")
        train(model, optimizer)
        assert not engine.sharding.shares_memory

    spawn(rank, 2)


def test_a_percentage_is_of_all_the_devices_memory():
    def rank():
        zcore.launch(device="sim", device_memory="25%", placement=(placement := Capacities()))
        return placement.seen["device"], torch.accelerator.get_memory_info()[1] // 4

    [(capacity, quarter)] = spawn_on_sim(rank, 1)
    assert capacity == quarter


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_memory": "120%"}, "percentage above 0 and up to 100"),
        ({"unit_size": "10%"}, "unit_size='10%' is not a size"),
        ({"timeout": "soon"}, "positive number of seconds"),
        ({"timeout": float("nan")}, "positive number of seconds"),
        ({"precision": torch.float64}, "precision=torch.float64 is not valid"),
        ({"keep_fp32": [torch.nn.LayerNorm]}, "patterns of parameter names"),
    ],
    ids=str,
)
def test_what_has_no_meaning_is_named(settings, message):
    with pytest.raises(ZcoreError, match=message):
        zcore.launch(**settings)


@pytest.mark.parametrize("timeout", [1e7, 1e30, datetime.timedelta(days=365)], ids=str)
def test_a_very_long_timeout_does_not_overflow(timeout):
    def rank(rank):
        engine, model, optimizer = prepared(timeout=timeout)
        train(model, optimizer)
        if rank:
            model.state_dict()
        engine.close()

    spawn(rank, 2)
