"""`zcore run` on real scripts and 2 ranks, against the same commands under torchrun."""

import json
import re

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from front_end_support import save_model, save_rows, stock_run, zcore_run
from support import ROOT, python_blocks
from zcore._cli import main

pytestmark = pytest.mark.needs("zcore-shard-bucket")

# On the path of an unchanged script, it counts what rank 1 holds at one step, and then kills it.
PROBE = """
import json, os, signal, sys
import wrapt

def watch(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    def stepped(optimizer, args, kwargs):
        engine = sys.modules["zcore_transformers._ambient"].engine()
        report = engine.report()
        if engine.rank == 1 and report["step"] == int(os.environ["KILL_AFTER"]):
            with open("held.json", "w") as file:
                json.dump(report["memory"]["host"], file)
            os.kill(os.getpid(), signal.SIGKILL)

    register_optimizer_step_post_hook(stepped)

if "RANK" in os.environ:
    wrapt.register_post_import_hook(watch, "torch")
"""


def run_until_killed(folder, *command, after):
    (folder / "probe").mkdir()
    (folder / "probe/sitecustomize.py").write_text(PROBE)
    env = {"PYTHONPATH": str(folder / "probe"), "KILL_AFTER": str(after)}
    done = zcore_run(*command, cwd=folder, env=env, check=False)
    assert done.returncode == 1 and (folder / "held.json").exists(), done.stderr
    return json.loads((folder / "held.json").read_text())


def size_of(path):
    return sum(tensor.nbytes for tensor in load_file(path).values())


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("script", ["dpo", "sft", "grpo"])
def test_trls_own_script_matches_holds_half_and_resumes_after_a_kill(script, tmp_path):
    columns = {"sft": ["text"], "dpo": ["prompt", "chosen", "rejected"], "grpo": ["prompt"]}[script]
    command = f"""
        -m trl.scripts.{script} --model_name_or_path {save_model(tmp_path / "base")}
        --dataset_name {save_rows(tmp_path / "data", *columns)} --use_cpu --bf16 false --max_steps 4 --save_steps 2
        --per_device_train_batch_size 2 --learning_rate 0.01 --adam_epsilon 1e-3
    """.split()
    models = [tmp_path / "base"] * (1 if script == "sft" else 2)  # with the reference
    if script == "grpo":
        models.append(save_model(tmp_path / "judge", "LlamaForSequenceClassification", num_labels=1))
        command += ["--reward_model_name_or_path", models[-1], "--beta", "0.1"]
        command += ["--num_generations", "2", "--max_completion_length", "6"]
    stock_run(*command, "--output_dir", "stock", cwd=tmp_path)

    held = run_until_killed(tmp_path, *command, "--output_dir", "ours", after=3)
    assert held["weights"] == pytest.approx(sum(size_of(f"{each}/model.safetensors") for each in models) / 2, rel=0.01)
    assert held["states"] == pytest.approx(size_of(tmp_path / "base/model.safetensors"), rel=0.01)  # two halves

    zcore_run(*command, "--output_dir", "ours", "--resume_from_checkpoint", "ours/checkpoint-2", cwd=tmp_path)
    ours, stock, base = (load_file(tmp_path / name / "model.safetensors") for name in ("ours", "stock", "base"))
    assert_close(ours, stock)
    assert not ours["lm_head.weight"].allclose(base["lm_head.weight"], atol=1e-3)


@pytest.mark.slow
@pytest.mark.sample(0)
def test_the_pages_diffusion_script_matches_holds_half_and_resumes_after_a_kill(tmp_path):
    (tmp_path / "train.py").write_text(python_blocks("docs/accelerate.md")[0])
    stock_run("train.py", "stock", cwd=tmp_path)
    held = run_until_killed(tmp_path, "train.py", "ours", after=5)
    size = size_of(tmp_path / "stock/average/model.safetensors")
    assert held["states"] == pytest.approx(size, rel=0.01)
    assert "Resuming" in zcore_run("train.py", "ours", cwd=tmp_path).stdout
    for name in ("trained", "average"):
        ours, stock = (load_file(tmp_path / each / name / "model.safetensors") for each in ("ours", "stock"))
        assert_close(ours, stock)


LOADS = """
import pickle, sys
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

def is_sharded(model):
    return type(next(model.parameters())) is not torch.nn.Parameter

load = AutoModelForCausalLM.from_pretrained
model, teacher = load("base"), load("base", device_map="auto")
config = {"zero_optimization": {"stage": 2, "overlap_comm": True}, "gradient_clipping": "auto"}
arguments = TrainingArguments("run", max_steps=2, save_strategy="no", deepspeed=config)
assert is_sharded(model) and is_sharded(teacher) and "deepspeed" not in sys.modules

with arguments.main_process_first():
    in_turn = load("base")
assert not is_sharded(in_turn)

class Mine(Trainer):
    def compute_loss(self, model, inputs, **options):
        return (model(**inputs).logits - teacher(**inputs).logits.roll(1, 0)).square().mean()

tokens = torch.arange(3, 51).view(8, 6)
if arguments.process_index == 0:
    model(tokens)
trainer = Mine(model, arguments, train_dataset=[{"input_ids": row} for row in tokens])
trainer.train()
assert trainer.model_wrapped is model and is_sharded(model) and not is_sharded(teacher)
assert trainer.engine.report()["memory"]["host"]["weights"] == sum(each.nbytes for each in model.parameters())
torch.testing.assert_close(pickle.loads(pickle.dumps(teacher))(tokens).logits, in_turn(tokens).logits)
if arguments.process_index == 0:
    assert not is_sharded(load("base"))
    print("arguments:", sys.argv)
"""


@pytest.mark.slow
def test_models_that_are_loaded_early_in_turn_by_one_rank_or_never_prepared(tmp_path):
    save_model(tmp_path / "base")
    (tmp_path / "train.py").write_text(LOADS)
    done = zcore_run("train.py", "--settings", "mine", "-m", cwd=tmp_path)
    assert "arguments: ['train.py', '--settings', 'mine', '-m']" in done.stdout
    assert done.stderr.count("does not need these keys") == 1 and "Rank 0 loads LlamaForCausalLM" in done.stderr
    assert "without preparing" not in done.stderr


CHILD = """
import subprocess, sys
import accelerate, beside
code = "import accelerate; print('child:', type(accelerate.Accelerator.__new__(accelerate.Accelerator)).__module__)"
subprocess.run([sys.executable, "-c", code], check=True)
print("script:", type(accelerator := accelerate.Accelerator()).__module__, accelerator.mixed_precision)
"""


@pytest.mark.slow
def test_a_script_that_prepares_nothing_is_told_and_its_children_are_left_alone(tmp_path):
    (tmp_path / "train.py").write_text(CHILD)
    (tmp_path / "beside.py").touch()
    (tmp_path / "ds.json").write_text('{"bf16": {"enabled": true}}')
    done = zcore_run("--settings", tmp_path / "ds.json", tmp_path / "train.py", ranks=1)
    assert "train.py ended without preparing a model" in done.stderr
    assert "child: accelerate" in done.stdout and "script: zcore_transformers._accelerator bf16" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.py", "There is no script absent.py"),
        ("--no-python ls", "--no-python does not go"),
        ("--settings absent.toml -m any", "absent.toml cannot be read"),
    ],
)
def test_a_bad_command_is_refused_before_any_rank_starts(arguments, message, capsys):
    assert main(["run", *arguments.split()]) == 2 and message in capsys.readouterr().err


@pytest.mark.slow
def test_the_pages_command_runs_with_trls_defaults(tmp_path):
    command = re.search(r"(?m)^zcore run --nproc-per-node 2 (.*)", (ROOT / "docs/run.md").read_text())[1]
    save_model(tmp_path / "MODEL")
    save_rows(tmp_path / "DATA", "text")
    zcore_run(*command.split(), "--use_cpu", "--max_steps", "2", cwd=tmp_path)
    assert (
        load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "MODEL/model.safetensors").keys()
    )
