"""The models of this suite, as transformers describes them. Each trainer builds its own from such a config."""

import small_llama
import torch
import transformers

THETA = 100.0
# No two of these are equal, and a head is not hidden_size / heads wide, so that a wrong axis or count shows.
SIZES = {
    "vocab_size": small_llama.VOCABULARY,
    "hidden_size": 12,
    "intermediate_size": 10,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
    "initializer_range": 0.2,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN3 = {"rms_norm_eps": 1e-6}
EXPERTS = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2}
# One dense layer, and one with routed and shared experts.
DEEPSEEK = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.5,
    "num_key_value_heads": 4,
    "q_lora_rank": 9,
    "kv_lora_rank": 14,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 8,
    "v_head_dim": 3,
    "rms_norm_eps": 1e-6,
}
# The published model's kind of RoPE and of routing.
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096, "mscale": 1.0}
PUBLISHED_DEEPSEEK = {
    "rope_parameters": YARN | {"mscale_all_dim": 1.0, "rope_theta": 10000.0},
    "max_position_embeddings": 16384,
    "n_routed_experts": 12,
    "num_experts_per_tok": 4,
    "n_group": 4,
    "topk_group": 2,
}

MODELS = {
    "llama": ("llama", {}),
    "llama-tied": ("llama", {"tie_word_embeddings": True}),
    "llama-titan": ("llama", {"hidden_size": 24, "head_dim": 6}),  # torchtitan's Llama has no other width of a head.
    "mistral": ("mistral", {"sliding_window": 3}),
    "qwen2": ("qwen2", {}),
    "qwen3-tied": ("qwen3", QWEN3 | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-moe": ("qwen3_moe", QWEN3 | EXPERTS | {"moe_intermediate_size": 6, "norm_topk_prob": True}),
    "qwen3-moe-raw": ("qwen3_moe", QWEN3 | EXPERTS | {"moe_intermediate_size": 6, "norm_topk_prob": False}),
    "deepseek-v3": ("deepseek_v3", DEEPSEEK),
    "deepseek-v3-yarn": ("deepseek_v3", DEEPSEEK | PUBLISHED_DEEPSEEK),
}
PROBE = torch.randint(small_llama.VOCABULARY, (1, 8), generator=torch.Generator().manual_seed(1))


def config(name):
    family, options = MODELS[name]
    return transformers.AutoConfig.for_model(family, **SIZES | options)


def build(name, seed):
    torch.manual_seed(seed)
    return transformers.AutoModelForCausalLM.from_config(config(name), experts_implementation="eager")
