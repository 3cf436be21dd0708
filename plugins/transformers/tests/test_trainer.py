"""The Trainer on 2 ranks, against the stock one on the same ranks."""

import functools
import os
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

import zcore
from front_end_support import let_the_stock_trainer_resume
from zcore._builtin.checkpoints.format import SafetensorsFormat
from zcore._cli import main
from zcore_transformers import Trainer, from_pretrained, trainer_class
from zcore_zoo import model_zoo, spawn

CAUSAL = transformers.AutoModelForCausalLM
TOKENS = torch.randint(3, 61, (26, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row.masked_fill(row < 12, -100)} for row in TOKENS]


@pytest.fixture
def base(tmp_path):
    model_zoo["gpt2"].model_fn().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


class Counter(transformers.TrainerCallback):
    steps = 0

    def on_step_end(self, *args, **kwargs):
        self.steps += 1


def trainer(cls, model, folder, engine=None, **changes):
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 6, "use_cpu": True}
    options |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "max_grad_norm": 0.5, "weight_decay": 0.1}
    options |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(folder), **options | changes)
    return cls(model, arguments, train_dataset=DATA, eval_dataset=DATA[:7], **({"engine": engine} if engine else {}))


def figures(trainer):
    keys = ("loss", "eval_loss", "grad_norm", "learning_rate")
    return [row[key] for row in trainer.state.log_history for key in keys if key in row]


@pytest.mark.parametrize("stage", [3, 1])
def test_it_logs_what_the_stock_trainer_logs_and_saves_the_same_model(stage, base, tmp_path):
    def rank():
        engine, counter = zcore.launch(stage=stage), Counter()
        stock = trainer(transformers.Trainer, CAUSAL.from_pretrained(base), tmp_path / "stock")
        stock.train()
        ours = trainer(Trainer, from_pretrained(engine, CAUSAL, base), tmp_path / "ours", engine)
        ours.add_callback(counter)
        ours.train()
        assert figures(ours) == pytest.approx(figures(stock), rel=1e-4) and counter.steps == 6
        assert_close(ours.predict(DATA[:5]).predictions, stock.predict(DATA[:5]).predictions, rtol=1e-4, atol=1e-4)
        ours.save_model(tmp_path / "final")
        ours.accelerator.wait_for_everyone()
        assert_close(CAUSAL.from_pretrained(tmp_path / "final").state_dict(), stock.model.state_dict())

    spawn(rank, 2)


def test_it_resumes_bit_for_bit_past_an_unfinished_checkpoint_and_loads_the_best(base, tmp_path):
    def rank(rank):
        runs = []
        for resume in (None, True):
            engine, best = zcore.launch(), {"load_best_model_at_end": True, "greater_is_better": True}
            runs.append(trainer(Trainer, from_pretrained(engine, CAUSAL, base), tmp_path / "run", engine, **best))
            runs[-1].train(resume_from_checkpoint=resume)
            assert runs[-1].evaluate()["eval_loss"] == runs[-1].state.best_metric
            if rank == 0:
                (tmp_path / "run/checkpoint-4/trainer_state.json").write_text("")
                (tmp_path / "run/checkpoint-6/trainer_state.json").unlink()
            runs[-1].accelerator.wait_for_everyone()
        assert figures(runs[1]) == figures(runs[0])
        assert runs[1].state.best_model_checkpoint.endswith("checkpoint-2")

    spawn(rank, 2)


class OwnFiles:
    def train(self, **options):
        return super().train(**options)

    def _save(self, output_dir):
        os.makedirs(output_dir, exist_ok=True)
        torch.save(self.model.state_dict(), f"{output_dir}/own.pt")

    def _load_from_checkpoint(self, folder):
        self.model.load_state_dict({key: 0.9 * value for key, value in torch.load(f"{folder}/own.pt").items()})

    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            torch.save(self.state.global_step, f"{output_dir}/step.pt")

    def _load_optimizer_and_scheduler(self, checkpoint):
        super()._load_optimizer_and_scheduler(checkpoint)
        self.optimizer.param_groups[0]["weight_decay"] = torch.load(f"{checkpoint}/step.pt")


class OtherWeights:
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, {key: 0.9 * value for key, value in self.model.state_dict().items()})


class NoSuperInSaving:
    def save_model(self, output_dir=None, _internal_call=False):
        if self.args.should_save:
            self.model.save_pretrained(output_dir)


class NoSuperInLoading:
    def _load_optimizer_and_scheduler(self, checkpoint):
        if os.path.exists(f"{checkpoint}/optimizer.pt"):
            self.optimizer.load_state_dict(torch.load(f"{checkpoint}/optimizer.pt"))
            self.lr_scheduler.load_state_dict(torch.load(f"{checkpoint}/scheduler.pt"))


@pytest.mark.parametrize(
    ("ways", "comes"),
    [
        (OwnFiles, "after"),
        (OtherWeights, "after"),
        (NoSuperInLoading, "after"),
        (OtherWeights, "before"),
        (NoSuperInSaving, "before"),
    ],
)
def test_a_subclass_saves_and_loads_in_its_own_way(ways, comes, base, tmp_path):
    def run(cls, folder, launch):
        trainer(cls, CAUSAL.from_pretrained(base), folder, launch(), max_steps=2).train()
        resumed = trainer(cls, CAUSAL.from_pretrained(base), folder, launch(), max_steps=4)
        resumed.accelerator.wait_for_everyone()
        resumed.train(resume_from_checkpoint=True)
        return resumed.model.state_dict()

    def rank():
        let_the_stock_trainer_resume()
        own = type("Own", (type("Library", (ways, transformers.Trainer), {}),), {})
        ours = trainer_class(own) if comes == "after" else type("Own", (ways, Trainer), {})
        assert_close(run(ours, tmp_path / "ours", zcore.launch), run(own, tmp_path / "stock", lambda: None))

    spawn(rank, 2)


def test_loading_the_best_model_leaves_the_random_state(base, tmp_path):
    def next_number(cls, folder, engine=None):
        best = {"load_best_model_at_end": True, "greater_is_better": True}
        trainer(cls, CAUSAL.from_pretrained(base), folder, engine, **best).train()
        return torch.rand(())

    def rank():
        expected = next_number(transformers.Trainer, tmp_path / "stock")
        assert next_number(Trainer, tmp_path / "ours", zcore.launch()) == expected

    spawn(rank, 1)


def test_lora_trains_as_in_the_stock_trainer_peft_opens_it_and_its_base_is_stored_once(base, tmp_path):
    CAUSAL.from_config(transformers.AutoConfig.from_pretrained(base, n_positions=2000)).save_pretrained(base)

    def with_lora(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True))

    def rank():
        engine = zcore.launch()
        stock = trainer(transformers.Trainer, with_lora(CAUSAL.from_pretrained(base)), tmp_path / "stock")
        stock.train()
        ours = trainer(Trainer, with_lora(from_pretrained(engine, CAUSAL, base)), tmp_path / "ours", engine)
        ours.train()
        assert figures(ours) == pytest.approx(figures(stock), rel=1e-4)
        ours.save_model(tmp_path / "adapter")
        if engine.rank == 0:
            ours.model.save_pretrained(tmp_path / "by hand")
        ours.accelerator.wait_for_everyone()
        for folder in ("adapter", "by hand", "ours/checkpoint-6"):
            opened = peft.PeftModel.from_pretrained(CAUSAL.from_pretrained(base), tmp_path / folder)
            assert_close(opened.state_dict(), stock.model.state_dict())

    spawn(rank, 2)
    assert main(["export", str(tmp_path / "ours/checkpoint-6"), str(tmp_path / "out")]) == 0
    assert_close(*(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("out", "adapter")))
    frozen = list(tmp_path.glob("ours/*/*/*-frozen.safetensors"))
    assert len(frozen) == 3 * 2 and len({file.stat().st_ino for file in frozen}) == 2


def test_in_fp16_a_skipped_step_does_not_advance_the_schedule(base, tmp_path):
    def rank():
        engine, model = zcore.launch(precision="fp16"), CAUSAL.from_pretrained(base)
        model.transformer.ln_f.weight.data *= 8
        ours = trainer(Trainer, model, tmp_path, engine, save_strategy="no")
        ours.train()
        assert engine.skipped_steps and ours.lr_scheduler.last_epoch == 6 - engine.skipped_steps

    spawn(rank, 1)


def test_arguments_that_cannot_be_honoured_are_refused(base, tmp_path):
    def rank():
        with pytest.raises(zcore.ZcoreError, match="needs the engine"):
            trainer(Trainer, CAUSAL.from_pretrained(base), tmp_path)
        with pytest.raises(zcore.ZcoreError, match=r"auto_find_batch_size=.* Use `zcore plan`"):
            trainer(Trainer, CAUSAL.from_pretrained(base), tmp_path, zcore.launch(), auto_find_batch_size=True)
        (tmp_path / "checkpoint-4").mkdir()
        (tmp_path / "checkpoint-4" / "model.safetensors").touch()
        for resume, message in ((True, "no finished checkpoint"), (None, "checkpoint-4 is not zcore's")):
            with pytest.raises(zcore.ZcoreError, match=message):
                trainer(Trainer, CAUSAL.from_pretrained(base), tmp_path, zcore.launch()).train(resume)

    spawn(rank, 1)


def test_each_new_model_of_model_init_releases_the_last(base, tmp_path):
    """A search calls it for every trial, and so does each call of `train`."""

    def model_init():
        models.append(CAUSAL.from_pretrained(base))
        return models[-1]

    def rank():
        options = {"save_strategy": "no", "max_steps": 2}
        stock = trainer(transformers.Trainer, CAUSAL.from_pretrained(base), tmp_path / "stock", **options)
        stock.train()
        ours = trainer(functools.partial(Trainer, model_init=model_init), None, tmp_path, zcore.launch(), **options)
        for _ in range(3):
            ours.train()
            assert figures(ours) == pytest.approx(figures(stock), rel=1e-4)
        for model in models[-3:-1]:
            with pytest.raises(zcore.ZcoreError, match="has been released"):
                model.state_dict()
        assert_close(models[-1].state_dict(), stock.model.state_dict())

    models = []
    spawn(rank, 2)


def test_a_frozen_base_that_each_new_model_shares_is_not_released(base, tmp_path):
    def rank():
        frozen, options = CAUSAL.from_pretrained(base).base_model, {"save_strategy": "no", "max_steps": 2}

        def model_init():
            model = CAUSAL.from_pretrained(base)
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
            setattr(model, model.base_model_prefix, frozen.requires_grad_(False))
            return model

        stock = trainer(transformers.Trainer, model_init(), tmp_path / "stock", **options)
        stock.train()
        ours = trainer(functools.partial(Trainer, model_init=model_init), None, tmp_path, zcore.launch(), **options)
        for _ in range(2):
            ours.train()
            assert figures(ours) == pytest.approx(figures(stock), rel=1e-4)

    spawn(rank, 2)


def test_a_signal_to_one_rank_makes_all_save_and_exit_and_the_run_resumes_bit_for_bit(base, tmp_path):
    class Preempting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2 and args.process_index == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def make(folder):
        return trainer(Trainer, from_pretrained(engine := zcore.launch(), CAUSAL, base), tmp_path / folder, engine)

    def rank():
        (calm := make("calm")).train()
        (stopped := make("run")).add_callback(Preempting)
        with pytest.raises(SystemExit, match="143"):
            stopped.train()
        assert sorted(os.listdir(tmp_path / "run")) == ["checkpoint-2", "checkpoint-3"]
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        (resumed := make("run")).train(resume_from_checkpoint=True)
        assert_close(resumed.model.state_dict(), calm.model.state_dict(), rtol=0, atol=0)

    spawn(rank, 2)


def test_a_format_that_keeps_no_series_saves_each_checkpoint_by_itself(base, tmp_path):
    class Folders(zcore.CheckpointFormat):
        load = None

        def codec(self, optimizer):
            return SafetensorsFormat().codec(optimizer)

        def save(self, state, path, objects):
            (path / "own").mkdir(parents=True)

    def rank():
        engine = zcore.launch(checkpoints=Folders())
        trainer(Trainer, CAUSAL.from_pretrained(base), tmp_path, engine, max_steps=1).train()

    spawn(rank, 1)
    assert (tmp_path / "checkpoint-1/own").exists()
