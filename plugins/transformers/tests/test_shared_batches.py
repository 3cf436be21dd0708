"""The front ends on ranks that share batches, against the stock ones on one rank for each distinct batch."""

import functools
import itertools
import random
import runpy
import sys

import accelerate
import numpy
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import zcore
from front_end_support import QUIET, let_the_stock_trainer_resume, rows, save_model, save_rows, zcore_run
from parallel_support import CONTEXT, TENSOR, language_model
from support import ROOT, run, torchrun
from zcore._cli import main
from zcore_transformers import Accelerator, Trainer, from_pretrained, trainer_class
from zcore_zoo import spawn

pytestmark = pytest.mark.needs("zcore-context", "zcore-tensor")

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
TOPOLOGIES = pytest.mark.parametrize("topology", [CONTEXT, TENSOR], ids=["context", "tensor"])
TOKENS = torch.randint(3, 61, (22, 9), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row.masked_fill(row < 12, -100)} for row in TOKENS]
COMMON = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "gradient_accumulation_steps": 2}
COMMON |= {"optim": "sgd", "learning_rate": 0.2, "max_grad_norm": 0.5, "logging_steps": 1, "bf16": False}
COMMON |= {"use_cpu": True, "disable_tqdm": True, "report_to": "none", "dataloader_pin_memory": False}


@pytest.fixture(autouse=True)
def quiet(monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.arange(21.0))


def noisy(samples):
    """It draws from each of the three generators, as masking and augmentation do."""
    return torch.stack(samples) + (random.random() + numpy.random.rand() + torch.rand(())) / 4


def loaders(accelerator):
    """Each kind under each of Accelerate's options."""
    config = accelerator.dataloader_config
    for is_stream, *options in itertools.product([False, True], repeat=4):
        config.dispatch_batches, config.split_batches, config.even_batches = options
        data, shuffle = (Stream(), False) if is_stream else (torch.arange(21.0), True)
        yield accelerator.prepare(DataLoader(data, 4, shuffle, collate_fn=noisy))
    config.dispatch_batches, config.split_batches, config.even_batches = None, False, True
    yield accelerator.prepare(DataLoader(torch.arange(21.0), 4, True, collate_fn=noisy, num_workers=1))
    config.use_seedable_sampler = True
    yield accelerator.prepare(DataLoader(torch.arange(21.0), 4, True, collate_fn=noisy))


def read(accelerator, seed):
    """Two epochs of each loader, and the rest of a third."""
    batches = []
    accelerate.utils.set_seed(seed)
    for loader in loaders(accelerator):
        for each in (loader, loader, accelerate.skip_first_batches(loader, 1)):
            accelerate.utils.set_seed(seed)
            batches.append([batch.tolist() for batch in each])
        if not isinstance(loader.dataset, IterableDataset):
            batches.append(len(loader))
    return batches


@pytest.mark.parametrize("groups", [2, 1])
@pytest.mark.slow(keep=1)
def test_a_group_reads_what_one_process_would_whatever_its_other_rank_is_seeded_with(groups):
    def ours(rank):
        engine = zcore.launch(topology=CONTEXT)
        return read(Accelerator(engine=engine), 100 + rank if rank % 2 else engine.data_rank)

    expected = spawn(lambda rank: read(accelerate.Accelerator(cpu=True), rank), groups)
    assert spawn(ours, 2 * groups) == [each for each in expected for _ in range(2)]


def test_an_accelerator_counts_gathers_and_schedules_by_groups():
    def rank(rank):
        recipe = {"train_micro_batch_size_per_gpu": 3, "train_batch_size": 6}
        accelerator, share = Accelerator(engine=zcore.launch(topology=CONTEXT, recipe=recipe)), rank // 2
        assert (accelerator.num_processes, accelerator.process_index) == (2, share)
        assert (accelerator.is_main_process, accelerator.is_last_process) == (rank == 0, rank == 3)
        value = torch.tensor(share + 1.0)
        assert accelerator.gather({"value": value})["value"].tolist() == [1, 2]
        assert [accelerator.reduce(value, kind) for kind in ("sum", "mean", "max")] == [3, 1.5, 2]
        with accelerator.split_between_processes([0, 1, 2]) as part:
            assert part == [[0, 1], [2]][share]
        if rank == 3:
            accelerator.set_trigger()
        assert accelerator.check_trigger()

        for accelerator.dataloader_config.dispatch_batches in (False, True):
            loader = accelerator.prepare(DataLoader(torch.arange(9), 3))
            assert torch.cat([accelerator.gather_for_metrics(batch) for batch in loader]).tolist() == [*range(9)]
            names = [accelerator.gather_for_metrics([f"{each}" for each in batch.tolist()]) for batch in loader]
            assert "".join(itertools.chain(*names)) == "012345678"

        optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters(), 1.0)
        *_, scheduler = accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
        optimizer.step()
        scheduler.step()
        assert scheduler.get_last_lr() == [0.25]
        assert (accelerator.state.num_processes, accelerator.state.process_index) == (4, rank)

    spawn(rank, 4)


@pytest.mark.slow
@pytest.mark.parametrize("dispatch", [True, False])
def test_a_stateful_loader_has_the_state_of_one_process_for_each_group(dispatch):
    def resumed(make):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch, use_stateful_dataloader=True)
        accelerator = make(dataloader_config=config)
        first, second = (accelerator.prepare(StatefulDataLoader(torch.arange(24), 2)) for _ in range(2))
        second.load_state_dict([first.state_dict() for _ in first][1])
        return [batch.tolist() for batch in second]

    expected = spawn(lambda: resumed(lambda **options: accelerate.Accelerator(cpu=True, **options)), 2)
    actual = spawn(lambda: resumed(lambda **options: Accelerator(engine=zcore.launch(topology=CONTEXT), **options)), 4)
    assert actual == [expected[0]] * 2 + [expected[1]] * 2


def test_one_rank_alone_may_look_into_a_loader():
    def rank(rank):
        accelerator = Accelerator(engine=zcore.launch(topology=CONTEXT, timeout=30))
        loader = accelerator.prepare(DataLoader(torch.arange(4), 2))
        if rank == 0:
            assert next(iter(loader)).tolist() == [0, 1]
        accelerator.wait_for_everyone()

    spawn(rank, 2)


def figures(trainer):
    """All that it has logged, but for times and rates."""
    history = trainer.state.log_history
    return [{key: row[key] for key in row if not key.endswith(("time", "per_second"))} for row in history]


def outcome(trainer):
    return figures(trainer), {key: value.numpy() for key, value in trainer.model.state_dict().items()}


def masking(samples):
    batch = transformers.default_data_collator(samples)
    is_hidden = torch.rand(batch["labels"].shape) < 0.2 * random.random()
    return batch | {"labels": batch["labels"].masked_fill(is_hidden, -100)}


@pytest.mark.slow(keep=1)
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("topology", "changes"),
    [
        (TENSOR, {}),
        (CONTEXT, {}),
        (CONTEXT, {"average_tokens_across_devices": False, "dataloader_num_workers": 1}),
        (CONTEXT, {"accelerator_config": {"dispatch_batches": True, "split_batches": True}}),
        (TENSOR, {"train_sampling_strategy": "batch_rebalance"}),
    ],
    ids=["tensor", "context", "workers", "dispatch", "rebalance"],
)
def test_a_trainer_on_two_groups_logs_predicts_resumes_and_saves_as_the_stock_one_on_two_ranks(
    topology, changes, tmp_path
):
    language_model().save_pretrained(tmp_path / "base")
    options = COMMON | {"num_train_epochs": 2, "eval_strategy": "epoch", "save_steps": 4, "warmup_steps": 1}
    options |= {"include_num_input_tokens_seen": "all"} | changes

    def train(cls, model, folder, resume, **engine):
        arguments = transformers.TrainingArguments(str(tmp_path / folder), **options)
        collator = None if resume else masking  # a Trainer collates a step's batches before it restores random states
        trainer = cls(model, arguments, collator, DATA, DATA[:7], compute_metrics=count, **engine)
        trainer.train(resume and str(tmp_path / folder / "checkpoint-4"))
        return trainer

    def count(prediction):
        return {"samples": len(prediction.predictions)}

    def results(trainer):
        return outcome(trainer), trainer.predict(DATA[:5]).predictions, trainer.get_total_train_batch_size(trainer.args)

    def stock():
        let_the_stock_trainer_resume()
        load = functools.partial(transformers.LlamaForCausalLM.from_pretrained, tmp_path / "base")
        return [results(train(transformers.Trainer, load(), "stock", resume)) for resume in (None, True)]

    def ours():
        for resume, wanted in zip((None, True), expected, strict=True):
            engine = zcore.launch(topology=topology, recipe={"train_batch_size": 8})
            model = from_pretrained(engine, transformers.LlamaForCausalLM, tmp_path / "base")
            trainer = train(Trainer, model, "ours", resume, engine=engine)
            assert_close(results(trainer), wanted, **CLOSE)
        trainer.save_model(tmp_path / "final")
        if engine.rank == 0:
            model.save_pretrained(tmp_path / "alone")
        trainer.accelerator.wait_for_everyone()
        return trainer.state.global_step

    expected = spawn(stock, 2)[0]
    main(["export", str(tmp_path / f"ours/checkpoint-{spawn(ours, 4)[0]}"), str(tmp_path / "exported")])
    weights = {key: torch.from_numpy(value) for key, value in expected[1][0][1].items()}
    for folder in ("final", "alone", "exported"):
        assert_close(load_file(tmp_path / folder / "model.safetensors"), weights, **CLOSE)


def trl_job(kind, folder, **options):
    import datasets
    import trl

    columns = {"SFT": ["text"], "DPO": ["prompt", "chosen", "rejected"], "Reward": ["chosen", "rejected"]}
    data = datasets.Dataset.from_list(rows(*columns.get(kind, ["prompt"]), count=14))
    arguments = getattr(trl, f"{kind}Config")(str(folder / "out"), **COMMON | {"save_strategy": "no"} | options)
    return {"model": str(folder / "base"), "args": arguments, "train_dataset": data, "eval_dataset": data.take(5)}


@pytest.mark.slow(keep=1)
@pytest.mark.sample(3)
@TOPOLOGIES
@pytest.mark.parametrize("kind", ["SFT", "DPO", "Reward"])
def test_trls_trainers_on_two_groups_log_and_train_as_on_two_ranks(kind, topology, tmp_path):
    import trl

    save_model(tmp_path / "base", vocab_size=62)
    cls = getattr(trl, f"{kind}Trainer")

    def train(cls, **engine):
        transformers.set_seed(0)
        trainer = cls(**trl_job(kind, tmp_path, max_steps=3, eval_strategy="epoch"), **engine)
        trainer.train()
        return outcome(trainer)

    expected, ours = spawn(lambda: train(cls), 2)[0], trainer_class(cls)
    assert_close(spawn(lambda: train(ours, engine=zcore.launch(topology=topology)), 4), [expected] * 4, **CLOSE)


@pytest.mark.slow
@pytest.mark.sample(0)
@TOPOLOGIES
def test_trls_own_script_writes_on_one_group_the_adapter_that_it_writes_in_one_process(topology, tmp_path):
    name, data = save_model(tmp_path / "base", vocab_size=62), save_rows(tmp_path / "data", "text")
    (tmp_path / "zcore.toml").write_text(f'topology = {{ name = "{topology["name"]}", size = 2 }}')
    command = f"-m trl.scripts.sft --model_name_or_path {name} --dataset_name {data} --use_peft --lora_dropout 0"
    command += " --use_cpu --bf16 false --optim sgd --learning_rate 0.2 --max_steps 3 --report_to none --output_dir"
    run([sys.executable, *command.split(), "stock"], cwd=tmp_path, env={"HF_DATASETS_CACHE": "cache"})
    zcore_run("--settings", "zcore.toml", *command.split(), "ours", cwd=tmp_path)
    assert_close(*(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("ours", "stock")), **CLOSE)


@pytest.mark.slow
def test_cut_parameters_are_saved_file_by_file_and_as_an_accelerators_state(tmp_path):
    def rank():
        engine, expected = zcore.launch(topology=TENSOR, device_memory="200KB"), language_model().state_dict()
        accelerator = Accelerator(engine=engine)
        model = accelerator.prepare(language_model())
        accelerator.save_state(tmp_path / "state")
        model.load_state_dict({key: torch.zeros_like(value) for key, value in expected.items()})
        accelerator.load_state(tmp_path / "state")
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
        (trainer := Trainer(model, arguments, engine=engine)).save_model(tmp_path / "final")
        trainer.accelerator.wait_for_everyone()
        opened = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "final")
        assert_close(opened.state_dict(), expected, rtol=0, atol=0)

    spawn(rank, 4)
    assert len(list(tmp_path.glob("final/*.safetensors"))) > 4


def test_what_would_count_a_batch_twice_is_refused_and_other_parallelism_points_to_the_topology(tmp_path):
    import trl

    class Contrastive(transformers.Trainer):
        loss = nn.Sequential(nn.Identity())
        loss[0].gather_across_devices = True

    def rank():
        engine = zcore.launch(topology=CONTEXT)
        with pytest.raises(zcore.ZcoreError, match=r"GRPOTrainer does not go with ranks that share .* only 1 distinct"):
            grpo(**trl_job("GRPO", tmp_path, num_generations=2), engine=engine)
        arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
        with pytest.raises(zcore.ZcoreError, match="gather_across_devices=True does not go with"):
            trainer_class(Contrastive)(nn.Linear(2, 2), arguments, engine=engine)
        arguments.parallelism_config = accelerate.ParallelismConfig(tp_size=2)
        with pytest.raises(zcore.ZcoreError, match=r"parallelism_config.* setting topology"):
            Trainer(nn.Linear(2, 2), arguments, engine=engine)
        with pytest.raises(zcore.ZcoreError, match=r"parallelism_config.* setting topology"):
            Accelerator(engine=engine, parallelism_config=arguments.parallelism_config)

    grpo = trainer_class(trl.GRPOTrainer)
    spawn(rank, 2)
    with pytest.raises(zcore.ZcoreError, match=r"parallelism_config.* setting topology"):
        zcore.load_settings("accelerate.yaml", "parallelism_config:\n  parallelism_config_tp_size: 2")


SCRIPT = """
import torch
from accelerate import Accelerator
from accelerate.utils import gather, gather_object, reduce, set_seed

accelerator = Accelerator(cpu=True)
set_seed(0)
model = torch.nn.Linear(3, 3)
loader = torch.utils.data.DataLoader(torch.rand(8, 4, 3), 2)
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
set_seed(1, device_specific=True)
for batch in loader:
    output = model(batch + torch.rand_like(batch))
    accelerator.backward(output.square().mean())
    optimizer.step()
    optimizer.zero_grad()
results = gather(output.detach()), gather_object([accelerator.process_index]), reduce(torch.ones(()), "sum")
accelerator.save([accelerator.get_state_dict(model), *results], "results.pt")
"""


@pytest.mark.slow
def test_an_unchanged_script_on_one_group_does_what_it_does_in_one_process(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "zcore.toml").write_text('topology = { name = "context", size = 2 }')
    run([sys.executable, "train.py"], cwd=tmp_path)
    expected = torch.load(tmp_path / "results.pt")
    (tmp_path / "results.pt").unlink()
    zcore_run("--settings", "zcore.toml", "train.py", cwd=tmp_path)
    assert_close(torch.load(tmp_path / "results.pt"), expected)


@pytest.mark.slow
@TOPOLOGIES
def test_the_fine_tuning_example_on_two_groups_follows_one_plain_process(topology, tmp_path, monkeypatch):
    name = save_model(tmp_path / "base", vocab_size=62)
    (tmp_path / "text").write_text(text := "".join(row["text"] for row in rows("text")))
    options = (
        f"--model {name} --text {tmp_path}/text --losses {tmp_path}/losses --steps 3 --batch 3 --length 9 --lr .01"
    )
    monkeypatch.setattr(sys, "argv", ["finetune.py", *options.split()])
    example = runpy.run_path(str(ROOT / "examples/finetune.py"))

    def rank():
        with zcore.launch(topology=topology) as engine:
            example["main"](example["parse_arguments"](), engine)

    spawn(rank, 4)
    model, expected = transformers.AutoModelForCausalLM.from_pretrained(name), []
    windows = torch.tensor(transformers.AutoTokenizer.from_pretrained(name).encode(text)).unfold(0, 9, 1)
    optimizer, sampler = torch.optim.AdamW(model.parameters(), 0.01), torch.Generator().manual_seed(0)
    for _ in range(3):
        batch = windows[torch.randint(len(windows), (3,), generator=sampler)]
        (loss := model(input_ids=batch, labels=batch).loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert_close([float(line) for line in (tmp_path / "losses").read_text().split()], expected, **CLOSE)


@pytest.mark.slow
@pytest.mark.sample(0)
@pytest.mark.needs("zcore-moe-ep", "zcore-shard-bucket")
def test_the_experts_example_prints_on_one_group_what_it_prints_in_one_process():
    command = [str(ROOT / "examples/moe.py"), "--steps", "3"]
    assert run(torchrun(*command, "--context", "2")).stdout == run([sys.executable, *command]).stdout
