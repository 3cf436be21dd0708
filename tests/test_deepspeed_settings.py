"""DeepSpeed's JSON as a settings file. No key is dropped: it becomes a setting, is listed, or is refused."""

import json
import tomllib

import pytest
import torch

import zcore
from support import prepared, stack, train
from zcore._cli import main
from zcore_zoo import spawn

ZERO = "zero_optimization"
TYPICAL = {
    ZERO: {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "sub_group_size": 1e9},
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "initial_scale_power": 8, "hysteresis": 2},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": "auto"}},
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "_comment": "mine",
}


def read(config):
    return zcore.load_settings("ds.json", json.dumps(config))


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {"stage": 1}),
        ({ZERO: {"stage": "auto"}}, {}),
        ({ZERO: {"stage": "2", "cpu_offload": True}}, {"stage": 2, "offload": "host"}),
        ({ZERO: {"stage": 2, "offload_param": {"device": "cpu"}}}, {"stage": 2}),
        ({ZERO: {"stage": 3, "offload_param": {"device": "CPU"}}}, {"stage": 3, "placement": "host"}),
        (
            {ZERO: {"stage": 3, "offload_param": {"device": "nvme", "nvme_path": "/d"}, "offload_optimizer": None}},
            {"stage": 3, "placement": "auto", "offload": {"name": "nvme", "dir": "/d"}},
        ),
        ({ZERO: {"stage": 3, "mics_shard_size": 2}}, {"stage": 3, "topology": {"name": "hybrid", "size": 2}}),
        ({"bfloat16": {"enabled": True}, "fp16": {"hysteresis": 2}}, {"stage": 1, "precision": "bf16"}),
        ({"bf16": {"enabled": False}, "fp16": {"enabled": "false"}}, {"stage": 1, "precision": "fp32"}),
        ({"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}, {"stage": 1, "precision": "bf16-mixed"}),
        ({"torch_autocast": {"enabled": False, "dtype": "bfloat16"}, "amp": {"enabled": False}}, {"stage": 1}),
        (
            {"fp16": {"enabled": True, "loss_scale": 128}, "communication_data_type": "bf16"},
            {"stage": 1, "precision": "fp16", "loss_scale": {"initial": 128, "window": 0}, "reduce_dtype": "bf16"},
        ),
        (
            {"optimizer": {"type": "adam", "params": {"lr": "3e-4", "adam_w_mode": False, "betas": "auto"}}},
            {"stage": 1, "recipe": {"optimizer": {"type": "Adam", "lr": 3e-4, "eps": 1e-8, "weight_decay": 0}}},
        ),
    ],
    ids=lambda value: None,
)
def test_keys_become_settings(config, settings):
    assert read(config) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ({"tensor_parallel": {"autotp_size": 2}}, "cannot honour tensor_parallel.autotp_size=2.*topology=.*tensor"),
        ({ZERO: {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights=true"),
        ({"fp8": {"enabled": True}}, "nothing for the key fp8.enabled"),
        ({"gradient_cliping": 1}, 'Did you mean "gradient_clipping"'),
        ({ZERO: {"stage": 4}}, "stage=4. Give 0, 1, 2 or 3"),
        ({ZERO: 3}, "nothing for the key zero_optimization"),
        ({ZERO: {"offload_optimizer": {"device": "nvme"}}}, "nvme_path"),
        ({"optimizer": {"type": "OneBitAdam"}}, 'optimizer.type="OneBitAdam"'),
        ({"optimizer": {"type": "Adam", "params": {"betas": 0.9}}}, "betas=0.9. Give 2 numbers"),
        ({"optimizer": {"type": "Adam", "params": {"amsgrad": True}}}, "optimizer.params.amsgrad"),
        ({"scheduler": {"params": {"warmup_num_steps": 1}}}, "scheduler does not say what it is"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both true"),
        ({"bf16": {"enabled": "maybe"}}, "true or false"),
        ({"gradient_accumulation_steps": 1.5}, "recipe.gradient_accumulation_steps=1.5 is not valid"),
        ('{"bf16": {}, "bf16": {}}', '"bf16" is there twice'),
        ('{"bf16": {},}', "not valid JSON: .* line 1 column 13"),
        ("[]", "not a JSON object"),
    ],
    ids=lambda value: None,
)
def test_what_would_change_the_result_is_refused_by_name(text, message):
    with pytest.raises(zcore.ZcoreError, match=message):
        zcore.load_settings("ds.json", text if isinstance(text, str) else json.dumps(text))


def test_the_command_prints_toml_with_the_same_settings_and_lists_the_rest(tmp_path, capsys, caplog):
    (tmp_path / "DS.JSON").write_text(json.dumps(TYPICAL, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert main(["settings", str(tmp_path / "DS.JSON")]) == 0
    assert caplog.messages[0].endswith(f"{ZERO}.offload_optimizer.pin_memory, {ZERO}.sub_group_size, _comment.")
    assert tomllib.loads(capsys.readouterr().out) == read(TYPICAL)
    assert read(TYPICAL)["loss_scale"] == {"initial": 256, "window": 1000, "hysteresis": 2}


def test_the_command_prints_any_toml_as_it_reads(tmp_path, capsys):
    text = 'observers = ["a", {name = "b", "odd key" = [1.5, true]}]\n[offload]\nname = "nvme"\ndir = \'C:\\é "x"\'\n'
    (tmp_path / "a.toml").write_text(text, encoding="utf-8")
    assert main(["settings", str(tmp_path / "a.toml")]) == 0
    assert tomllib.loads(capsys.readouterr().out) == tomllib.loads(text)


def test_launch_takes_the_file_and_only_rank_0_lists_its_keys(tmp_path, caplog):
    def rank():
        engine = zcore.launch(tmp_path / "ds.json", precision="bf16")
        model = stack()
        train(*engine.prepare(model, torch.optim.AdamW(model.parameters(), betas=(0.8, 0.9))))
        with pytest.raises(zcore.ZcoreError, match=r"optimizer betas=\[0.8, 0.9\], but the script's has \(0.9"):
            engine.prepare(model, torch.optim.AdamW(model.parameters()))
        return type(engine.offload).__name__, sum("does not need" in each for each in caplog.messages)

    (tmp_path / "ds.json").write_text(json.dumps(TYPICAL))
    offload = zcore.installed("offload")["host"].__name__
    assert spawn(rank, 2) == [(offload, 1), (offload, 0)]


@pytest.mark.parametrize(
    "config",
    [
        {"gradient_clipping": 1.0},
        {"gradient_accumulation_steps": 2},
        {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2},
        {"scheduler": {"type": "WarmupLR"}},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_loop_of_ones_own_must_take_on_what_the_engine_cannot_do(config):
    def rank():
        engine = zcore.launch(**read(config))
        with pytest.raises(zcore.ZcoreError, match=f"{next(iter(config))}.* engine.take_recipe"):
            engine.prepare(stack())
        assert getattr(engine.take_recipe(), next(iter(config)))
        engine.prepare(stack())

    spawn(rank, 2)


@pytest.mark.parametrize(
    ("rule", "scales"),
    [
        ({"initial": 8, "window": 2}, [4, 2, 2, 4, 2]),
        ({"initial": 8, "window": 2, "hysteresis": 2, "minimum": 5}, [8, 5, 5, 10, 10]),
        ({"initial": 8, "window": 0}, [8] * 5),
    ],
)
def test_the_loss_scale_follows_its_setting(rule, scales):
    def rank():
        (engine, model, optimizer), seen = prepared(precision="fp16-mixed", loss_scale=rule), []
        for factor in (torch.inf, torch.inf, 1, 1, torch.inf):
            engine.backward(model(torch.ones(8)).sum() * factor)
            optimizer.step()
            optimizer.zero_grad()
            seen.append(engine.loss_scale)
        return seen, engine.skipped_steps

    assert spawn(rank, 1) == [(scales, 3)]
