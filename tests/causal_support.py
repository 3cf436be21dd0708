"""transformers' causal language models, shrunk and otherwise unchanged."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

KINDS = list(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
WORDS = 8192
LARGEST = 20_000_000  # parameters of a model that has been shrunk
SIZES = {
    WORDS: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    64: """hidden_size d_model n_embd n_embed emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width dim
        attention_hidden_size output_embedding_size input_embedding_size mamba_d_ssm""",
    48: """intermediate_size ffn_dim d_ff n_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size
        intermediate_size_mlp dense_intermediate_size moe_shared_expert_intermediate_size""",
    16: """head_dim d_head kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim linear_value_head_dim
        mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size hidden_size_per_layer_input global_head_dim
        index_head_dim swa_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads
        num_key_value_heads num_kv_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_key_heads linear_num_value_heads index_n_heads num_decoder_attention_heads zero_expert_num""",
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers
        num_experts_per_tok moe_topk moe_k""",
    1: "n_group topk_group first_k_dense_replace",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
# What follows from the sizes above, in models that state it a second time.
OTHERS = {
    "bamba": {"mamba_n_heads": 8, "mamba_d_head": 16, "attn_layer_indices": [1]},
    "falcon_h1": {"mamba_n_heads": 4, "mamba_d_head": 16},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16, "layer_types": ["mamba", "attention"]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ["global", "local"]},
    "xmod": {"default_language": "en_XX"},
}


def shrunk(settings):
    """A configuration's dict, with those of its parts."""
    layers, small = settings.get("num_hidden_layers"), {}
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith("config"):
            value = shrunk(value)
        elif name in SMALL and type(value) is int:
            value = SMALL[name]
        elif name.endswith("token_id") and type(value) is int:
            value = min(value, 3)
        elif isinstance(value, list) and len(value) == layers:
            value = [value[0], value[-1]]
        small[name] = value
    if "qk_rope_head_dim" in small:
        small |= {name: size for name, size in (("head_dim", 8), ("qk_head_dim", 16)) if name in small}
    return small


def build(kind):
    default = transformers.AutoConfig.for_model(kind)
    config = type(default).from_dict(shrunk(default.to_dict()) | OTHERS.get(kind, {}))
    with torch.device("meta"):
        assert transformers.AutoModelForCausalLM.from_config(config).num_parameters() < LARGEST
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()
