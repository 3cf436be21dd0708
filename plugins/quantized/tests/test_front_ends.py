"""QLoRA with transformers, peft, TRL and Lightning on 2 ranks, against the stock libraries."""

import json
import warnings

import bitsandbytes as bnb
import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from torchao.quantization import Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

import zcore
from front_end_support import QUIET, let_the_stock_trainer_resume, save_model, save_rows, stock_run, zcore_run
from zcore._cli import main
from zcore_zoo import live_bytes, spawn

pytestmark = pytest.mark.needs("zcore-transformers")

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "num_key_value_heads": 2}
CONFIGS = {
    "nf4": lambda: BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True),
    "int8": lambda: BitsAndBytesConfig(load_in_8bit=True),
    "torchao": lambda: TorchAoConfig(Int8WeightOnlyConfig()),
}
TOKENS = torch.randint(3, 61, (16, 1, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def base(tmp_path, monkeypatch):
    """Qwen 2's attention has biases."""
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    return save_model(tmp_path / "base", "Qwen2ForCausalLM", initializer_range=0.05, **SIZES)


def loaded(name, kind=None, engine=None):
    import zcore_transformers

    options = {"quantization_config": CONFIGS[kind]()} if kind else {}
    if engine is None:
        return AutoModelForCausalLM.from_pretrained(name, **options)
    return zcore_transformers.from_pretrained(engine, AutoModelForCausalLM, name, **options)


def with_lora(model):
    torch.manual_seed(0)
    model = peft.prepare_model_for_kbit_training(model)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def train(model, optimizer, ranks):
    for step in range(2):
        for rank in ranks:
            (model(TOKENS[2 * step + rank], labels=TOKENS[2 * step + rank]).loss / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.slow(keep=1)
@pytest.mark.parametrize("kind", CONFIGS)
def test_a_streamed_model_is_never_whole_and_trains_and_merges_as_unsharded(kind, base):
    def rank(rank):
        warnings.filterwarnings("ignore", "Merge lora module")
        engine, before, sizes = zcore.launch(), live_bytes(), []
        register = torch.nn.modules.module.register_module_parameter_registration_hook
        with register(lambda module, name, parameter: None if parameter.is_meta else sizes.append(live_bytes())):
            model = loaded(base, kind, engine)
        whole, plain = live_bytes(), loaded(base, kind)
        whole, largest = live_bytes() - whole, 4 * 128 * 256
        assert max(sizes) - before < whole / 2 + 2 * largest
        assert sizes[-1] - before < 0.65 * whole + largest

        model, plain = with_lora(model), with_lora(plain)
        train(*engine.prepare(model, torch.optim.SGD(model.parameters(), 0.5)), [rank])
        train(plain, torch.optim.SGD(plain.parameters(), 0.5), [0, 1])
        assert_close(peft.get_peft_model_state_dict(model), peft.get_peft_model_state_dict(plain))
        peft.set_peft_model_state_dict(plain, peft.get_peft_model_state_dict(model))  # a last bit could change a code
        assert_close(model.merge_and_unload()(TOKENS[0]).logits, plain.merge_and_unload()(TOKENS[0]).logits)

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", CONFIGS)
def test_files_that_are_quantized_already_are_streamed_too(kind, base, tmp_path):
    def rank(rank):
        plain = loaded(base, kind).train()
        if rank == 0:
            plain.save_pretrained(tmp_path / "quantized")
        dist.barrier()
        engine, before = zcore.launch(), live_bytes()
        model = loaded(tmp_path / "quantized", engine=engine).train().requires_grad_(False)
        assert live_bytes() - before < 0.65 * (tmp_path / "quantized/model.safetensors").stat().st_size
        engine.prepare(model)
        assert_close(model(TOKENS[rank]).logits, plain(TOKENS[rank]).logits)

    spawn(rank, 2)


@pytest.mark.slow
def test_the_trainer_matches_with_an_8_bit_optimizer_and_resumes(base, tmp_path):
    import zcore_transformers

    def run(cls, output, model, resume=None, **engine):
        options = {"per_device_train_batch_size": 2, "max_steps": 4, "save_steps": 2, "optim": "adamw_bnb_8bit"}
        options |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "use_cpu": True, "report_to": "none"}
        arguments = transformers.TrainingArguments(tmp_path / output, disable_tqdm=True, **options)
        rows = [{"input_ids": tokens[0], "labels": tokens[0]} for tokens in TOKENS]
        cls(with_lora(model), arguments, train_dataset=rows, **engine).train(resume)
        dist.barrier()
        return load_file(tmp_path / output / "checkpoint-4/adapter_model.safetensors")

    def rank():
        let_the_stock_trainer_resume()
        expected = run(transformers.Trainer, "stock", loaded(base, "nf4"))
        for output, resume in (("ours", None), ("resumed", str(tmp_path / "ours/checkpoint-2"))):
            model = loaded(base, "nf4", engine := zcore.launch())
            assert_close(run(zcore_transformers.Trainer, output, model, resume, engine=engine), expected)

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("kind", ["nf4", "torchao"])
def test_the_trainer_saves_a_quantized_model_that_is_large_for_its_budget(kind, base, tmp_path, monkeypatch):
    import zcore_transformers

    monkeypatch.setattr("zcore_transformers._whole_model._WHOLE_SHARE", 10**9)

    def rank():
        model = loaded(base, kind, engine := zcore.launch()).requires_grad_(False)
        engine.prepare(model)
        arguments = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, report_to="none")
        trainer = zcore_transformers.Trainer(with_lora(loaded(base, kind)), arguments, engine=engine)
        trainer.model = model  # the Trainer refuses to be made for one with no adapter
        trainer.save_model()
        assert_close(loaded(tmp_path / "out")(TOKENS[0]).logits, loaded(base, kind)(TOKENS[0]).logits)

    spawn(rank, 1)


@pytest.mark.slow
@pytest.mark.sample(0)
def test_trls_own_qlora_script_matches_under_zcore_run(base, tmp_path):
    command = f"""
        -m trl.scripts.sft --model_name_or_path {base} --dataset_name {save_rows(tmp_path / "data", "text")}
        --use_cpu --bf16 false --max_steps 3 --per_device_train_batch_size 2 --learning_rate 0.01 --logging_steps 1
        --optim sgd --use_peft --lora_dropout 0 --load_in_4bit --save_steps 3
    """.split()
    stock_run(*command, "--output_dir", "stock", cwd=tmp_path)
    zcore_run(*command, "--output_dir", "ours", cwd=tmp_path)
    states = [
        json.loads((tmp_path / name / "checkpoint-3/trainer_state.json").read_text()) for name in ("ours", "stock")
    ]
    ours, stock = ([row["loss"] for row in state["log_history"]] for state in states)
    assert ours == pytest.approx(stock, rel=1e-3)
    manifest = json.loads((tmp_path / "ours/checkpoint-3/manifest.json").read_text())
    assert any(key.endswith("absmax") for key in manifest["objects"]["model"]["tensors"])


@pytest.mark.slow
@pytest.mark.needs("zcore-lightning")
def test_lightnings_trainer_matches_ddp(tmp_path):
    import lightning

    from zcore_lightning import ZcoreStrategy

    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.base = torch.nn.Linear(64, 64), bnb.nn.LinearNF4(64, 64).requires_grad_(False)

        def training_step(self, batch):
            return self.base(self.first(batch)).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.first.parameters(), 0.5)

    def fit(strategy):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False)
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet)
        rows = torch.randn(12, 64, generator=torch.Generator().manual_seed(1))
        trainer.fit(model := Job(), torch.utils.data.DataLoader(rows, batch_size=2))
        return model.state_dict()

    spawn(lambda: assert_close(fit("ddp"), fit(ZcoreStrategy())), 2)


def through_an_accelerator(model, optimizer):
    import zcore_transformers

    accelerator = zcore_transformers.Accelerator(engine=zcore.launch())
    return *accelerator.prepare(model, optimizer), accelerator.backward


def through_fabric(model, optimizer):
    import lightning

    from zcore_lightning import ZcoreFabricStrategy

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=ZcoreFabricStrategy())
    fabric.launch()
    return *fabric.setup(model, optimizer), fabric.backward


@pytest.mark.slow
@pytest.mark.parametrize(
    "set_up", [through_an_accelerator, pytest.param(through_fabric, marks=pytest.mark.needs("zcore-lightning"))]
)
def test_a_loop_on_a_front_end_trains_the_adapter_as_unsharded(set_up, base):
    def rank(rank):
        plain, model = (with_lora(loaded(base, "nf4")) for _ in range(2))
        train(plain, torch.optim.SGD(plain.parameters(), 0.5), range(2))
        wrapped, optimizer, backward = set_up(model, torch.optim.SGD(model.parameters(), 0.5))
        for batch in TOKENS[rank:4:2]:
            backward(wrapped(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        assert_close(*(peft.get_peft_model_state_dict(each) for each in (model, plain)))

    spawn(rank, 2)


@pytest.mark.slow
@pytest.mark.needs("zcore-gemini")
@pytest.mark.parametrize(("kind", "option"), [("nf4", "4bit-double"), ("int8", "8bit")])
def test_the_plan_counts_the_bytes_that_the_engine_holds(kind, option, base, tmp_path, capsys):
    def rank():
        engine = zcore.launch()
        engine.prepare(with_lora(loaded(base, kind, engine)))
        return engine.report()["memory"]["host"]["weights"]

    held = spawn(rank, 2)[0]
    capsys.readouterr()
    command = f"plan {base} --ranks 2 --device cpu --quantize {option} --lora 2 --sequence 8 --quick --json"
    assert main([*command.split(), "-o", str(tmp_path / "zcore.toml")]) == 0
    options = json.loads(capsys.readouterr().out)["options"]
    (planned,) = (each for each in options if (each["stage"], each["placement"]) == (3, "device"))
    assert planned["holds"]["host"]["weights"] == held
