"""`engine.load_weights` starts a model from a checkpoint or from safetensors."""

import json
import os
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import zcore
from checkpoint_support import Job
from front_end_support import save_model
from support import prepared, stack, train
from zcore import ZcoreError
from zcore._builtin.checkpoints.tensorfile import TensorFile
from zcore_zoo import live_bytes, spawn


def layers(count, seed, width=8):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))


@pytest.mark.parametrize(
    "source", ["checkpoint", "one/model.safetensors", "one", "many", "many/model.safetensors.index.json"]
)
def test_a_transformers_model_with_tied_weights_loads_from_any_form(source, tmp_path):
    plain = transformers.LlamaForCausalLM.from_pretrained(save_model(tmp_path / "one", tie_word_embeddings=True))
    plain.save_pretrained(tmp_path / "many", max_shard_size="5KB")

    def rank():
        engine = zcore.launch(precision="bf16")
        engine.save(tmp_path / "checkpoint", base=plain, notes={})
        model, _ = engine.prepare(transformers.LlamaForCausalLM(plain.config))
        before = torch.get_rng_state()
        assert engine.load_weights(model, tmp_path / source) == ([], [])
        assert torch.equal(before, torch.get_rng_state())
        assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)

    spawn(rank, 2)


@pytest.mark.parametrize("source", ["run", "weights.safetensors"])
def test_a_model_that_has_gained_or_lost_layers_takes_the_rest_and_trains_on(source, tmp_path):
    save_file(layers(3, seed=1).state_dict(), tmp_path / "weights.safetensors")
    spawn(lambda: (job := prepared(layers(3, seed=1)))[0].save(tmp_path / "run", model=job[1]), 3)

    def rank():
        for count, message in ((4, r"the checkpoint lacks 3\.bias and 1 more"), (2, r"this one lacks 2\.bias")):
            engine, model, optimizer = prepared(layers(count, seed=2))
            with pytest.raises(ZcoreError, match=f"{message}.*strict=False"):
                engine.load_weights(model, tmp_path / source)
            assert_close(model.state_dict(), (plain := layers(count, seed=2)).state_dict())
            left = engine.load_weights(model, tmp_path / source, strict=False)
            expected = plain.load_state_dict(layers(3, seed=1).state_dict(), strict=False)
            assert sorted(left.missing_keys) == sorted(expected.missing_keys)
            assert sorted(left.unexpected_keys) == sorted(expected.unexpected_keys)
            train(model, optimizer)
            train(plain, torch.optim.SGD(plain.parameters(), **optimizer.defaults))
            assert_close(model.state_dict(), plain.state_dict())

    spawn(rank, 2)


@pytest.mark.parametrize("built", ["on the meta device", "under init", "plainly"])
def test_it_holds_one_tensor_at_a_time(built, tmp_path):
    save_file(layers(12, seed=1, width=128).half().state_dict(), tmp_path / "model.safetensors")

    def rank():
        engine, seen, read = zcore.launch(), [], TensorFile.read
        with {"on the meta device": torch.device("meta"), "under init": engine.init()}.get(built, torch.device("cpu")):
            model = layers(12, seed=2, width=128)
        if built == "on the meta device":
            engine.prepare(model)
        before = live_bytes()
        TensorFile.read = lambda *args: seen.append(live_bytes()) or read(*args)
        engine.load_weights(model, tmp_path)
        assert len(seen) == 24 and max(seen) - before <= 2 * 4 * 128 * 128
        assert_close(engine.prepare(model)[0].state_dict(), layers(12, seed=1, width=128).half().float().state_dict())

    spawn(rank, 2)


def test_a_checkpoint_whose_files_are_links_opens(tmp_path):
    spawn(lambda: Job({}).train(2).save(tmp_path / "run") and None, 2)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate([file for file in (tmp_path / "run").rglob("*") if file.is_file()]):
        file.symlink_to(os.path.relpath(file.rename(tmp_path / f"blobs/{number}"), file.parent))

    def rank():
        job = Job({}, seed=1)
        job.engine.load_weights(job.model, tmp_path / "run")
        assert_close(job.model.state_dict(), Job().train(2).model.state_dict())
        assert_close(job.load(tmp_path / "run").state(), Job().train(2).state())

    spawn(rank, 3)


def test_bad_files_are_named_and_change_nothing(tmp_path):
    state = stack().state_dict()
    first = next(iter(state))
    save_file(state, good := tmp_path / "good.safetensors")
    save_file(state | {first: torch.zeros(3)}, tmp_path / "shape.safetensors")
    save_file(state | {first: state[first].to(torch.int8)}, tmp_path / "codes.safetensors")
    os.truncate(shutil.copy(good, tmp_path / "cut.safetensors"), good.stat().st_size - 4)
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "empty.safetensors").touch()
    (tmp_path / "pickles").mkdir()
    torch.save(state, tmp_path / "pickles/pytorch_model.bin")
    for name, home in {"absent": "gone.safetensors", "outside": "../good.safetensors", "wrong": good.name}.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"weight_map": {"other": home}}), "utf-8-sig")
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "twice").mkdir()
    for name in "ab":
        shutil.copy(good, tmp_path / f"twice/{name}.safetensors")
    messages = {
        "nothing": "nothing does not exist",
        "shape.safetensors": r"is \[3\] there",
        "codes.safetensors": "is int8 there, and float32 here",
        "cut.safetensors": "cut.safetensors does not hold the",
        "pointer.safetensors": "is not a safetensors file",
        "empty.safetensors": "is not a safetensors file",
        "pickles": "has no safetensors file",
        "pickles/pytorch_model.bin": "is not a safetensors file",
        "absent.json": "gone.safetensors is missing",
        "outside.json": "points outside its folder",
        "wrong.json": "lacks other, which the index puts there",
        "config.json": "is not an index",
        "twice": "Both a.safetensors and b.safetensors",
    }

    def rank():
        engine, model, _ = prepared()
        next(model.parameters()).data.zero_()
        before = model.state_dict()
        for name, message in messages.items():
            with pytest.raises(ZcoreError, match=message):
                engine.load_weights(model, tmp_path / name, strict=False)
        with pytest.raises(ZcoreError, match="takes the model first"):
            engine.load_weights(good, model)
        assert_close(model.state_dict(), before, rtol=0, atol=0)

    spawn(rank, 2)
