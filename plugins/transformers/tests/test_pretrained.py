"""A streamed load gives the ordinary one's model, and never holds it whole."""

from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

import zcore
from zcore_transformers import from_pretrained
from zcore_zoo import live_bytes, model_zoo, spawn

TOKENS = torch.arange(3, 12)[None]
HUB = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-uncased"]


def class_for(name):
    return transformers.AutoModelForMaskedLM if "bert" in name else transformers.AutoModelForCausalLM


def require_the_ordinary_logits(cls, name, load, **options):
    def rank():
        engine = zcore.launch()
        model, _ = engine.prepare(load(engine, cls, name, **options))
        ordinary = cls.from_pretrained(name, **options)
        assert [key for key, _ in model.named_parameters()] == [key for key, _ in ordinary.named_parameters()]
        with torch.no_grad():
            assert_close(model(TOKENS).logits, ordinary(TOKENS).logits, rtol=0, atol=0)

    spawn(rank, 2, timeout=600)


def inside_init(engine, cls, name):
    with engine.init():
        return cls.from_pretrained(name)


@pytest.mark.slow(keep=3)
@pytest.mark.parametrize("load", [from_pretrained, inside_init])
@pytest.mark.parametrize("name", ["gpt2", "llama", "bert", "mixtral"])
def test_a_local_model_in_several_files(name, load, tmp_path):
    model_zoo[name].model_fn().save_pretrained(tmp_path, max_shard_size="10KB")
    require_the_ordinary_logits(class_for(name), tmp_path, load)


@pytest.mark.parametrize("name", HUB)
def test_a_model_from_the_hub(name, request):
    if not request.config.getoption("--zcore-all"):
        pytest.skip("make test-all downloads it")
    require_the_ordinary_logits(class_for(name), name, from_pretrained, dtype=torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_no_rank_holds_the_model_or_maps_its_file(name, tmp_path):
    config = model_zoo[name].model_fn().config
    config.update({"num_hidden_layers": 8, "intermediate_size": 256})
    plain = transformers.AutoModelForCausalLM.from_config(config)
    plain.save_pretrained(tmp_path)
    sizes = [parameter.nbytes for parameter in plain.parameters()]

    def rank():
        engine, before, held, mapped = zcore.launch(), live_bytes(), [], []

        def look(module, key, parameter):
            if not parameter.is_meta and len(held) < 100:
                held.append(live_bytes() - before)
                with open("/proc/self/smaps") as file:
                    regions = file.read().split(str(tmp_path))[1:]
                mapped.append(sum(int(region.split("Rss:")[1].split()[0]) for region in regions) * 1024)

        torch.nn.modules.module.register_module_parameter_registration_hook(look)
        from_pretrained(engine, transformers.AutoModelForCausalLM, tmp_path)
        return max(held), max(mapped)

    for held, mapped in spawn(rank, 2):
        assert held <= sum(sizes) / 2 + 3 * max(sizes) and mapped < sum(sizes) / 2


def resident(field):
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


@pytest.mark.slow
@pytest.mark.needs("zcore-gemini", "zcore-optim-nvme")
def test_a_large_tensor_reaches_the_disk_without_being_in_memory_twice(tmp_path):
    rows, width = 400_001, 128
    sizes = {"hidden_size": width, "intermediate_size": 8, "num_hidden_layers": 1}
    config, size = transformers.LlamaConfig(vocab_size=rows, **sizes), 4 * rows * width
    plain = transformers.LlamaModel(config)
    plain.save_pretrained(tmp_path)

    def rank():
        engine = zcore.launch(placement="auto", offload="nvme", host_memory=resident("VmRSS") + 2 * size)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmHWM")
        model = from_pretrained(engine, transformers.LlamaModel, tmp_path).requires_grad_(False)
        engine.prepare(model)
        assert resident("VmHWM") - before < 1.75 * size
        assert torch.equal(model.embed_tokens.weight, plain.embed_tokens.weight)

    spawn(rank, 1)


def test_a_new_head_gets_the_values_that_rank_0_would_give_it(tmp_path):
    model_zoo["bert"].model_fn().save_pretrained(tmp_path)
    cls = transformers.AutoModelForSequenceClassification

    def rank(rank):
        engine = zcore.launch()
        torch.manual_seed(0)
        expected = cls.from_pretrained(tmp_path, num_labels=3).state_dict()
        torch.manual_seed(rank)
        assert_close(engine.prepare(from_pretrained(engine, cls, tmp_path, num_labels=3))[0].state_dict(), expected)

    spawn(rank, 2)


def test_options_that_place_the_weights_are_refused():
    def rank():
        with pytest.raises(zcore.ZcoreError, match="cannot honour device_map"):
            from_pretrained(zcore.launch(), transformers.AutoModel, "any", device_map=0)

    spawn(rank, 1)
