"""DeepSpeed's settings in the Trainer, and Accelerate's YAML. The expected rates are worked out by hand."""

import json
import math

import pytest
import torch
import transformers
from torch.testing import assert_close

import zcore
from front_end_support import save_model
from zcore_transformers import Trainer, _deepspeed
from zcore_transformers._schedules import make_scheduler
from zcore_zoo import spawn

DATA = [{"input_ids": row, "labels": row} for row in torch.arange(3, 51).view(8, 6)]
CONFIG = {
    "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto"},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": "auto", "weight_decay": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto", "warmup_type": "linear"}},
    "gradient_clipping": 0.5,
    "train_batch_size": 4,
}


def arguments(folder, **changes):
    _deepspeed.keep_deepspeed_out(transformers.TrainingArguments)  # as if DeepSpeed were not installed
    options = {"per_device_train_batch_size": 2, "max_steps": 5, "warmup_steps": 2, "max_grad_norm": 0.5}
    options |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "weight_decay": 0.1, "use_cpu": True}
    return transformers.TrainingArguments(str(folder), save_strategy="no", **options | changes)


@pytest.mark.needs("zcore-shard-bucket")
@pytest.mark.parametrize("form", ["path", "dict", "text"])
def test_the_trainer_follows_the_configs_optimizer_and_scheduler(form, tmp_path):
    name = save_model(tmp_path / "base")
    (tmp_path / "ds.json").write_text(json.dumps(CONFIG))
    config = {"path": str(tmp_path / "ds.json"), "dict": CONFIG, "text": json.dumps(CONFIG)}[form]

    def rank():
        plain, model = (transformers.AutoModelForCausalLM.from_pretrained(name) for _ in range(2))
        optimizer = torch.optim.AdamW(plain.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [0, 0, 0.5, 1, 1, 1].__getitem__)
        transformers.Trainer(plain, arguments(tmp_path), train_dataset=DATA, optimizers=(optimizer, scheduler)).train()
        Trainer(model, arguments(tmp_path, deepspeed=config), train_dataset=DATA).train()
        assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize(
    ("recipe", "rates"),
    [
        ({"type": "WarmupLR", "warmup_num_steps": 4}, [0, 0, 0.5, math.log(3, 4), 1, 1, 1]),
        (
            {"type": "WarmupDecayLR", "warmup_type": "linear", "warmup_min_lr": 1, "warmup_max_lr": 3},
            [1, 1, 2, 3, 2.5, 2, 1.5, 1, 1],
        ),
        ({"type": "WarmupCosineLR", "cos_min_ratio": 0, "total_num_steps": 5}, [0, 0, 1, 0.75, 0.25, 0, 0]),
    ],
)
def test_deepspeeds_schedules(recipe, rates, tmp_path):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    two_steps = type("Arguments", (), {"get_warmup_steps": lambda steps: 2})
    scheduler, seen = make_scheduler(recipe, optimizer, two_steps, steps=6), []
    for _ in rates:
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert seen == pytest.approx(rates)


def test_arguments_that_contradict_the_config_are_refused_by_name(tmp_path):
    name = save_model(tmp_path / "base")

    def rank():
        def train(config, **options):
            model = transformers.AutoModelForCausalLM.from_pretrained(name)
            Trainer(model, arguments(tmp_path, deepspeed=config), train_dataset=DATA, **options).train()

        for config, message in [
            ({"gradient_clipping": 1}, r"gradient_clipping=1, but the Trainer has 0.5"),
            ({"train_batch_size": 4}, "train_batch_size=4, but the Trainer has 2"),
            ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, r"lr=0.1, but the script's has 0.01"),
        ]:
            with pytest.raises(zcore.ZcoreError, match=message):
                train(config)
        with pytest.raises(zcore.ZcoreError, match=r"the engine has its settings already.* zcore.launch"):
            train(CONFIG, engine=zcore.launch())

    spawn(rank, 1)


YAML = """
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: none
  zero3_init_flag: true
  gradient_clipping: auto
mixed_precision: 'bf16'
num_processes: 8
fsdp_config: {}
use_cpu: false
"""


def test_accelerates_yaml_is_a_settings_file(tmp_path, caplog):
    assert zcore.load_settings("job.yaml", YAML) == {"stage": 3, "offload": "host", "precision": "bf16"}
    assert caplog.messages[0].endswith("job.yaml: zero3_init_flag, compute_environment, num_processes.")
    assert zcore.load_settings("job.YML", "distributed_type: NO\nmixed_precision: no") == {}
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 1}}')
    linked = f"distributed_type: DEEPSPEED\ndeepspeed_config:\n  deepspeed_config_file: {tmp_path / 'ds.json'}"
    assert zcore.load_settings("job.yaml", linked) == {"stage": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (YAML.replace("DEEPSPEED", "FSDP"), "cannot honour distributed_type: FSDP"),
        (YAML.replace("'bf16'", "fp8"), "cannot honour mixed_precision: fp8"),
        (YAML.replace("zero_stage", "zero_stag"), 'key zero_stag, .* Did you mean "zero_stage"'),
        ("stage: 3", "Write zcore's own settings in TOML"),
        ("a: [", "not valid YAML"),
        ("- a", "not a table"),
        ("", "it is empty"),
    ],
)
def test_yaml_that_cannot_be_honoured_is_refused(text, message):
    with pytest.raises(zcore.ZcoreError, match=f"(?s)job.yaml: .*{message}"):
        zcore.load_settings("job.yaml", text)


def test_the_files_that_trl_publishes():
    from importlib.resources import files

    for stage in (1, 2, 3):
        settings = zcore.load_settings(files("trl") / f"accelerate_configs/zero{stage}.yaml")
        assert (settings["stage"], settings["precision"]) == (stage, "bf16")
