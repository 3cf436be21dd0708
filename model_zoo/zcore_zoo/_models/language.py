"""Tiny language models from transformers, which is imported only when one is built."""

import functools
from typing import Any

import torch

from zcore_zoo._models.checkpointing import register_both
from zcore_zoo._registry import ModelZoo

VOCABULARY = 61
_SIZES = {"hidden_size": 16, "intermediate_size": 26, "num_hidden_layers": 2, "num_attention_heads": 2}
_ROUTED = _SIZES | {"intermediate_size": 24, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_ROUTED |= {"output_router_logits": True, "use_cache": False}
_QWEN = _ROUTED | {"num_experts": 12, "moe_intermediate_size": 8}
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "gpt2": ("GPT2LMHeadModel", "GPT2Block", {"n_embd": 14, "n_layer": 2, "n_head": 2, "use_cache": False}),
    "bert": ("BertForMaskedLM", "BertLayer", _SIZES),
    "albert": ("AlbertForMaskedLM", "AlbertLayer", _SIZES | {"embedding_size": 10}),
    "llama": ("LlamaForCausalLM", "LlamaDecoderLayer", _SIZES | {"use_cache": False}),
    "mixtral": ("MixtralForCausalLM", "MixtralDecoderLayer", _ROUTED | {"num_local_experts": 12}),
    "qwen2_moe": ("Qwen2MoeForCausalLM", "Qwen2MoeDecoderLayer", _QWEN | {"shared_expert_intermediate_size": 8}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "Qwen3MoeDecoderLayer", _QWEN),
}
_DROP_ATTENTION = ("gpt2", "bert")


def build(name: str, **overrides: Any) -> torch.nn.Module:
    import transformers

    model_class, _, sizes = _MODELS[name]
    cls = getattr(transformers, model_class)
    common = {"vocab_size": VOCABULARY, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2}
    return cls(cls.config_class(**common | {"initializer_range": 0.2} | sizes | overrides))


def requirement(name: str) -> str:
    return f"transformers.models.{name}.modeling_{name}"


def _data() -> dict[str, torch.Tensor]:
    tokens = torch.randint(3, VOCABULARY, (2, 9))
    return {"input_ids": tokens, "labels": tokens}


def _loss(output: Any) -> torch.Tensor:
    return output.loss


def _blocks(class_name: str, model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == class_name]


def register(zoo: ModelZoo) -> None:
    for name, (_, block, sizes) in _MODELS.items():
        model, blocks = functools.partial(build, name), functools.partial(_blocks, block)
        tags = ["transformers", "attention", *(["moe"] if "num_experts_per_tok" in sizes else [])]
        tags += ["attention_dropout"] if name in _DROP_ATTENTION else []
        register_both(zoo, name, model, _data, _loss, blocks, tags, [requirement(name)])
