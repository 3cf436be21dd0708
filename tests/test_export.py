"""`zcore export` writes what transformers and peft open without zcore."""

import json
import os

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close

from front_end_support import save_model, save_tokenizer
from support import prepared
from zcore._cli import main
from zcore_zoo import spawn

TOKENS = torch.arange(3, 12)[None]
ADAPTERS = {
    "lora": ("LlamaForCausalLM", {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 3}}),
    "tied": ("LlamaForCausalLM", {"target_modules": ["embed_tokens", "v_proj"], "modules_to_save": ["norm"]}),
    "conv1d": ("GPT2LMHeadModel", {"fan_in_fan_out": True, "lora_bias": True, "target_modules": ["c_attn"]}),
    "dora": ("LlamaForCausalLM", {"use_dora": True}),
}
OTHER_ADAPTERS = {
    "two ties": ("BertLMHeadModel", {"target_modules": ["word_embeddings"]}),
    "new bias": ("LlamaForCausalLM", {"lora_bias": True}),
}


def opened(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def export(tmp_path, *options):
    return main(["export", str(tmp_path / "run/step-1"), str(tmp_path / "out"), *options])


def save(tmp_path, make):
    def rank():
        engine, model, _ = prepared(make())
        engine.checkpoints(tmp_path / "run").save(1, model=model)

    spawn(rank, 2)


def adapted(kind, tmp_path):
    architecture, options = (ADAPTERS | OTHER_ADAPTERS)[kind]
    save_model(tmp_path / "base", architecture, tie_word_embeddings=True, hidden_size=64)

    def make():
        torch.manual_seed(0)
        model = peft.get_peft_model(opened(tmp_path / "base"), peft.LoraConfig(r=2, **options), adapter_name="mine")
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter.data += torch.randn_like(parameter) / 10
        return model.eval()

    save(tmp_path, make)
    return make()


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_comes_out_as_peft_writes_it(kind, tmp_path):
    plain = adapted(kind, tmp_path)
    plain.save_pretrained(tmp_path / "stock")
    assert export(tmp_path) == 0
    assert_close(*(load_file(tmp_path / each / "adapter_model.safetensors") for each in ("out", "stock/mine")))
    model = peft.PeftModel.from_pretrained(opened(tmp_path / "base"), tmp_path / "out")
    assert_close(model(TOKENS).logits, plain(TOKENS).logits)


@pytest.mark.parametrize("kind", ["lora", "tied", "conv1d", "two ties"])
def test_a_merged_model_computes_what_the_adapted_one_does(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("zcore._builtin.checkpoints.adapters.PIECE", 500)
    plain = adapted(kind, tmp_path)
    assert export(tmp_path, "--merge") == 0
    assert_close(opened(tmp_path / "out").double()(TOKENS).logits.float(), plain.double()(TOKENS).logits.float())


@pytest.mark.filterwarnings("ignore:.*the targeted layer")
def test_an_adapters_bias_is_not_dropped_where_the_base_has_none(tmp_path, capsys):
    adapted("new bias", tmp_path)
    assert export(tmp_path, "--merge") == 2 and "q_proj has no bias" in capsys.readouterr().err


def test_what_cannot_be_merged_is_refused_by_name(tmp_path, capsys):
    adapted("dora", tmp_path)
    assert export(tmp_path, "--merge") == 2 and "q_proj is not plain LoRA" in capsys.readouterr().err
    save(tmp_path, lambda: opened(tmp_path / "base"))
    assert export(tmp_path, "--merge") == 2 and "has no adapter to merge" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("beside", ["run", "run/step-1"])
def test_a_large_model_is_split_and_its_tokenizer_goes_along(beside, tmp_path):
    plain = opened(save_model(tmp_path / "base"))
    save(tmp_path, lambda: plain)
    save_tokenizer(tmp_path / beside)
    (tmp_path / beside / "notes.txt").write_text("private")
    assert export(tmp_path, "--max-file-size", "8KB") == 0
    assert_close(opened(tmp_path / "out").state_dict(), plain.state_dict(), rtol=0, atol=0)
    files = set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())
    sizes = [sum(each.nbytes for each in load_file(tmp_path / "out" / file).values()) for file in files]
    assert len(sizes) > 2 and max(sizes) <= 8000
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("w0 w2").input_ids == [4, 6]
    assert "notes.txt" not in os.listdir(tmp_path / "out")
