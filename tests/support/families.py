"""A tiny config for each variant of each family."""

from tests.support.tiny import LLAMA

SIZES = {key: value for key, value in LLAMA.items() if key not in ("model_type", "architectures")}
YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 0.5}

MISTRAL = SIZES | {"model_type": "mistral", "sliding_window": 7}
QWEN2 = SIZES | {"model_type": "qwen2", "sliding_window": 7, "use_sliding_window": False, "max_window_layers": 0}
QWEN3 = SIZES | {"model_type": "qwen3", "head_dim": 16}

FALCON = {
    "model_type": "falcon",
    "vocab_size": 330,
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
FALCON_40B = FALCON | {"new_decoder_architecture": True, "num_kv_heads": 2, "multi_query": True}
FALCON_11B = FALCON_40B | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 80, "tie_word_embeddings": False}
FALCON_RW = FALCON | {"alibi": True, "bias": True, "multi_query": False, "parallel_attn": False}

MOE = SIZES | {"model_type": "deepseek", "num_key_value_heads": 6, "first_k_dense_replace": 1, "norm_topk_prob": False}
MOE |= {"n_routed_experts": 12, "n_shared_experts": 2, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
V2 = MOE | {"model_type": "deepseek_v2", "q_lora_rank": None, "kv_lora_rank": 20, "topk_method": "greedy"}
V2 |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 16, "v_head_dim": 12}
GROUPS = {"n_group": 4, "topk_group": 2}
V2_GROUPED = V2 | GROUPS | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 1.5}
V3 = V2 | GROUPS | {"model_type": "deepseek_v3", "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
V3 |= {"norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_shared_experts": 1}

IN_TRANSFORMERS = {
    "llama with yarn": LLAMA | {"rope_scaling": YARN, "head_dim": 32},
    "mistral": MISTRAL,
    "mistral with no window": MISTRAL | {"sliding_window": None, "head_dim": 16},
    "qwen2, whose window is off": QWEN2,
    "qwen2 with a window above": QWEN2 | {"use_sliding_window": True, "max_window_layers": 1},
    "qwen2 with layer types": QWEN2
    | {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3": QWEN3,
    "qwen3, tied, with biases": QWEN3 | {"tie_word_embeddings": True, "attention_bias": True},
    "falcon-7b": FALCON,
    "falcon-40b": FALCON_40B,
    "falcon-11b": FALCON_11B | {"rope_theta": 500.0},
    "falcon-rw with rope": FALCON_RW | {"alibi": False},
    "v2-lite": V2 | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "v2": V2_GROUPED | {"q_lora_rank": 24, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}},
    "v2 with biases": V2 | {"q_lora_rank": 24, "attention_bias": True},
    "v3": V3 | {"q_lora_rank": 24, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "v3, not interleaved": V3 | {"rope_interleave": False, "norm_topk_prob": False},
}
# transformers rounds ALiBi to bf16, has no DeepSeekMoE and no balance loss, and its V2 ignores norm_topk_prob.
IN_FLOAT64 = {
    "falcon-rw": FALCON_RW,
    "falcon-rw with 4 heads": FALCON_RW | {"num_attention_heads": 4},
    "deepseek-moe": MOE,
    "deepseek-moe, sparser": MOE | {"first_k_dense_replace": 0, "moe_layer_freq": 2, "n_shared_experts": None},
    "deepseek-moe, balanced": MOE | {"aux_loss_alpha": 0.5, "norm_topk_prob": True},
    "v2, normalised": V2 | {"norm_topk_prob": True},
    "v2, balanced": V2_GROUPED | {"aux_loss_alpha": 0.5, "first_k_dense_replace": 0},
    "v3, balanced": V3 | {"aux_loss_alpha": 0.5},
}
VARIANTS = IN_TRANSFORMERS | IN_FLOAT64
ONE_OF_EACH = ["mistral", "qwen2, whose window is off", "qwen3", "falcon-7b", "falcon-40b", "falcon-rw"]
ONE_OF_EACH += ["deepseek-moe", "v2-lite", "v3"]


def without_choices(config):
    return config | ({"num_experts_per_tok": 12, "topk_group": 4} if "n_routed_experts" in config else {})
