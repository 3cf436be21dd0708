"""Other libraries' trainers through `trainer_class` on 2 ranks, against the stock ones on the same ranks."""

import copy
import functools
import math
import os

import pytest
import torch
import transformers
from torch.testing import assert_close

import zcore
import zcore_transformers
from front_end_support import QUIET, let_the_stock_trainer_resume, rows, save_model
from zcore_transformers import trainer_class
from zcore_zoo import spawn

COMMON = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "save_steps": 2}
COMMON |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "logging_steps": 1, "use_cpu": True, "bf16": False}
COMMON |= {"disable_tqdm": True, "report_to": "none"}


def data(*columns):
    import datasets

    return datasets.Dataset.from_list(rows(*columns))


def lora(wanted, **options):
    import peft

    return peft.LoraConfig(r=2, **options) if wanted else None


def sft(folder, has_lora, options):
    import trl

    name, arguments = save_once(folder), functools.partial(trl.SFTConfig, **options)
    return (
        trl.SFTTrainer,
        arguments,
        lambda: {"model": name, "train_dataset": data("text"), "peft_config": lora(has_lora)},
    )


def dpo(folder, has_lora, options):
    import trl

    options |= {} if has_lora else {"sync_ref_model": True, "ref_model_sync_steps": 2}
    name, pairs = save_once(folder), data("prompt", "chosen", "rejected")
    parts = {"model": name, "train_dataset": pairs}
    return trl.DPOTrainer, functools.partial(trl.DPOConfig, **options), lambda: parts | {"peft_config": lora(has_lora)}


def grpo(folder, has_lora, options):
    import trl

    options |= {"num_generations": 2, "max_completion_length": 6, "beta": 0.1}
    judge = save_once(folder / "judge", "LlamaForSequenceClassification", num_labels=1)
    parts = {"model": save_once(folder), "reward_funcs": judge, "train_dataset": data("prompt")}
    arguments = functools.partial(trl.GRPOConfig, **options)
    return trl.GRPOTrainer, arguments, lambda: parts | {"peft_config": lora(has_lora)}


def reward(folder, has_lora, options):
    import trl

    parts = {"model": save_once(folder), "train_dataset": data("chosen", "rejected")}
    arguments = functools.partial(trl.RewardConfig, **options)
    return trl.RewardTrainer, arguments, lambda: parts | {"peft_config": lora(has_lora, task_type="SEQ_CLS")}


def seq2seq(folder, has_lora, options):
    import peft

    sizes = {"d_kv": 8, "d_ff": 24, "num_layers": 2, "decoder_start_token_id": 0}
    name = save_once(folder, "T5ForConditionalGeneration", **sizes)
    tokens = torch.randint(3, 61, (32, 2, 5), generator=torch.Generator().manual_seed(0))
    pairs = [{"input_ids": source, "labels": target} for source, target in tokens]
    options |= {"predict_with_generate": True, "generation_max_length": 5, "eval_strategy": "steps", "eval_steps": 2}

    def parts():
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
        model = peft.get_peft_model(model, lora(True, task_type="SEQ_2_SEQ_LM")) if has_lora else model
        return {"model": model, "train_dataset": pairs, "eval_dataset": pairs[:5], "compute_metrics": total}

    def total(prediction):
        return {"generated": int(prediction.predictions.sum())}

    return transformers.Seq2SeqTrainer, functools.partial(transformers.Seq2SeqTrainingArguments, **options), parts


def sentences(folder, has_lora, options):
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    name = save_once(folder, "BertModel")

    def parts():
        model = library.SentenceTransformer(name, device="cpu")
        if has_lora:
            model.add_adapter(lora(True))
        return {
            "model": model,
            "train_dataset": data("anchor", "positive"),
            "loss": MultipleNegativesRankingLoss(model),
        }

    options |= {"ddp_find_unused_parameters": True}  # BERT's pooler
    arguments = functools.partial(library.SentenceTransformerTrainingArguments, **options)
    return library.SentenceTransformerTrainer, arguments, parts


def save_once(folder, *args, **options):
    return str(folder) if (folder / "config.json").exists() else save_model(folder, *args, **options)


def figures(trainer):
    keys = ("loss", "grad_norm", "reward", "kl", "eval_loss", "eval_generated")
    return [row[key] for row in trainer.state.log_history for key in keys if key in row]


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow(keep=1)
@pytest.mark.sample(9)
@pytest.mark.parametrize("has_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("job", [sft, dpo, grpo, reward, seq2seq, sentences])
def test_it_trains_as_the_stock_one_and_resumes(job, has_lora, tmp_path):
    cls, arguments, parts = job(tmp_path / "base", has_lora, dict(COMMON))
    ours = trainer_class(cls)

    def train(cls, output, resume=None, **engine):
        transformers.set_seed(0)
        trainer = cls(args=arguments(str(tmp_path / output)), **parts(), **engine)
        trainer.train(resume)
        return trainer

    def rank():
        stock, engine = train(cls, "stock"), zcore.launch()
        trained = train(ours, "ours", engine=engine)
        assert figures(trained) == pytest.approx(figures(stock), rel=1e-4, abs=1e-6)
        assert_close(trained.model.state_dict(), stock.model.state_dict())
        others = [getattr(stock, "ref_model", None), *getattr(stock, "reward_funcs", ())]
        whole = sum(each.nbytes for model in [stock.model, *filter(None, others)] for each in model.parameters())
        assert engine.report()["memory"]["host"]["weights"] < 0.6 * whole + window(trained)

        let_the_stock_trainer_resume()
        stock = train(cls, "stock again", str(tmp_path / "stock/checkpoint-2"))
        resumed = train(ours, "ours again", str(tmp_path / "ours/checkpoint-2"), engine=zcore.launch())
        assert_close(resumed.model.state_dict(), stock.model.state_dict())

    def window(trainer):
        """What the last read may have left resident."""
        return 2 * max(each.nbytes for each in trainer.model.parameters())

    spawn(rank, 2, timeout=600)


def precomputed_dpo(folder, options):
    import trl

    parts = {"model": save_once(folder, vocab_size=32768), "train_dataset": data("prompt", "chosen", "rejected")}
    options |= {"precompute_ref_log_probs": True, "precompute_ref_batch_size": 32}
    return trl.DPOTrainer, trl.DPOConfig(str(folder / "output"), **options), parts


def distillation(folder, options):
    import trl

    teacher = save_once(folder / "teacher", vocab_size=32768, initializer_range=0.3)
    parts = {"model": save_once(folder, vocab_size=32768), "teacher_model": teacher, "train_dataset": data("prompt")}
    options |= {"max_completion_length": 24}
    return trl.DistillationTrainer, trl.DistillationConfig(str(folder / "output"), **options), parts


@pytest.mark.slow
@pytest.mark.parametrize("job", [precomputed_dpo, distillation])
def test_trls_other_tiles_fit_the_budget_too(job, tmp_path):
    cls, arguments, parts = job(tmp_path, COMMON | {"max_steps": 1, "save_strategy": "no"})

    def train(cls, **engine):
        transformers.set_seed(0)
        trainer = cls(args=copy.deepcopy(arguments), **parts, **engine)
        weights = trainer.engine.report()["memory"]["host"]["weights"] if engine else None
        trainer.train()
        return trainer.model.state_dict(), weights

    def rank():
        expected, _ = train(cls)
        engine = zcore.launch(placement="auto", device_memory="80MB")
        trained, weights = train(trainer_class(cls), engine=engine)
        assert weights  # so what ran as the trainer was built, ran inside the budget
        assert_close(trained, expected)

    spawn(rank, 1)


@pytest.mark.slow
def test_an_evaluation_before_training_prepares_the_model_as_it_does_the_reference(tmp_path):
    cls, arguments, parts = dpo(tmp_path / "base", False, dict(COMMON))

    def rank():
        trainer = trainer_class(cls)(args=arguments(str(tmp_path)), **parts(), engine=zcore.launch(precision="bf16"))
        loss = trainer.evaluate(parts()["train_dataset"])["eval_loss"]
        assert trainer.model.dtype == torch.bfloat16
        assert loss == pytest.approx(math.log(2), rel=1e-6)  # the two are equal

    spawn(rank, 1)


def test_a_model_that_the_trainer_loads_by_name_is_streamed(tmp_path):
    cls, arguments, parts = sft(tmp_path / "base", False, dict(COMMON))

    def rank():
        model = trainer_class(cls)(args=arguments(str(tmp_path)), **parts(), engine=(engine := zcore.launch())).model
        assert engine.undo_init(model)
        ordinary = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        assert not engine.undo_init(ordinary)
        assert_close(model.state_dict(), ordinary.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize(("precision", "expected"), [("bf16", "bf16-mixed"), ("fp16", "fp16-mixed")])
def test_the_arguments_choose_the_precision_and_a_bf16_file_gets_fp32_masters(precision, expected, tmp_path):
    cls, arguments, parts = sft(tmp_path / "base", False, COMMON | {precision: True, "save_strategy": "no"})

    def rank():
        arguments_ = arguments(str(tmp_path), model_init_kwargs={"dtype": torch.bfloat16})
        trainer = trainer_class(cls)(args=arguments_, **parts(), engine=zcore.launch())
        trainer.train()
        weight = trainer.model.state_dict()["lm_head.weight"]
        assert trainer.engine.precision == expected and not torch.equal(weight, weight.bfloat16().float())

    spawn(rank, 2)


def test_the_wrong_order_of_bases_is_explained():
    class Library(transformers.Trainer):
        def __init__(self, model, args):
            super().__init__(model, args)

    class Resuming(transformers.Trainer):
        def _load_from_checkpoint(self, path):
            super()._load_from_checkpoint(path)

    with pytest.raises(zcore.ZcoreError, match=r"Write class Mine\(zcore_transformers.Trainer, Library\)"):
        type("Mine", (Library, zcore_transformers.Trainer), {})
    with pytest.warns(UserWarning, match="may resume without its weights"):
        type("Mine", (Resuming, zcore_transformers.Trainer), {})
    with pytest.raises(zcore.ZcoreError, match="trainer_class takes"):
        trainer_class(dict)
    assert trainer_class(trainer_class(Library)) is trainer_class(Library)


def test_a_private_method_that_has_gone_is_named_at_import():
    def rank():
        import importlib

        del transformers.Trainer._save_rng_state
        with pytest.raises(zcore.ZcoreError, match=r"Trainer has no _save_rng_state.* tested with: 5"):
            importlib.reload(zcore_transformers._trainer)

    trainer_class(transformers.Trainer)
    spawn(rank, 1)


def test_a_model_that_the_host_has_no_room_for_is_saved_file_by_file(tmp_path):
    name = save_model(tmp_path / "base", tie_word_embeddings=True)

    def rank():
        engine, expected = zcore.launch(device_memory="60KB"), transformers.AutoModelForCausalLM.from_pretrained(name)
        model, _ = engine.prepare(transformers.AutoModelForCausalLM.from_pretrained(name))
        trainer = zcore_transformers.Trainer(model, transformers.TrainingArguments(name, use_cpu=True), engine=engine)
        trainer.save_model(tmp_path / "final")
        trainer.accelerator.wait_for_everyone()
        opened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
        assert_close(opened.state_dict(), expected.state_dict(), rtol=0, atol=0)

    spawn(rank, 2)
    assert sum(name.endswith(".safetensors") for name in os.listdir(tmp_path / "final")) > 4
