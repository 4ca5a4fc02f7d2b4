"""Configs for tiny models of each family that the CPU runner has."""

MULTIPLIERS = {
    "attention_multiplier": 0.4,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 2.0,
}
DENSE = MULTIPLIERS | {
    "layer_types": ["attention"] * 4,
    "num_local_experts": 0,
    "shared_intermediate_size": 90,
    "mamba_n_heads": 4,
}


def scaled(kind, **more):
    rope = {"rope_type": kind, "rope_theta": 1e4, "original_max_position_embeddings": 64}
    return {"rope_parameters": rope | more}


PHI = scaled(
    "longrope", partial_rotary_factor=0.5, short_factor=[1, 1.5, 2], long_factor=[2, 9, 20]
)
PHI["original_max_position_embeddings"] = 64
GEMMA = {
    "head_dim": 40,
    "query_pre_attn_scalar": 20,
    "sliding_window": 33,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"
# Rounding can tip a close choice of experts. With most of them chosen, that changes little.
EXPERTS = {"num_experts_per_tok": 5, "moe_intermediate_size": 40}
QWEN_3_5 = {
    "head_dim": 48,
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 40,
}
GEMMA_4 = {
    "num_hidden_layers": 6,
    "head_dim": 16,
    "global_head_dim": 40,
    "sliding_window": 33,
    "layer_types": [SLIDING, FULL] * 3,
}
PER_LAYER = {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 301}
K_EQ_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
LFM = {"layer_types": ["conv", FULL, "conv", "conv"]}
GRANITE_H = MULTIPLIERS | {
    "layer_types": [LINEAR, FULL, LINEAR, LINEAR],
    "shared_intermediate_size": 90,
    "mamba_n_heads": 6,
    "mamba_d_state": 20,
    "mamba_chunk_size": 32,
}
NEMOTRON = {
    "layers_block_type": [LINEAR, "mlp", FULL, "moe", LINEAR, "moe"],
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 48,
    "ssm_state_size": 20,
    "n_groups": 2,
    "chunk_size": 32,
    "n_routed_experts": 8,
    "moe_shared_expert_intermediate_size": 50,
    "routed_scaling_factor": 1.5,
    **EXPERTS,
}
FAMILIES = {
    "llama": ("llama", {}),
    "llama, wide heads": ("llama", {"head_dim": 80, "tie_word_embeddings": True}),
    "llama, one KV head each": ("llama", {"num_key_value_heads": 6}),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "granite 3": ("granite", MULTIPLIERS),
    "granite 4": ("granitemoehybrid", DENSE | {"position_embedding_type": "rope"}),
    "llama 3": ("llama", scaled("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "qwen 2": ("qwen2", {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2}),
    "qwen 2.5, YaRN": ("qwen2", scaled("yarn", factor=8.0)),
    "qwen 3": ("qwen3", {"head_dim": 48}),
    "mistral": ("mistral", {"sliding_window": 21}),
    "phi 3": ("phi3", {"sliding_window": 100}),
    "phi 4 mini": ("phi3", PHI),
    "gemma 3": ("gemma3_text", GEMMA),
    "granite 4, no RoPE": ("granitemoehybrid", DENSE),
    "granite MoE": ("granitemoe", MULTIPLIERS | {"num_local_experts": 7, "num_experts_per_tok": 3}),
    "qwen 3 MoE": ("qwen3_moe", EXPERTS | {"num_experts": 40, "norm_topk_prob": True}),
    "qwen 3 MoE, a dense layer": (
        "qwen3_moe",
        EXPERTS | {"num_experts": 9, "mlp_only_layers": [1]},
    ),
    "qwen 3.5": ("qwen3_5_text", QWEN_3_5),
    "qwen 3.5 MoE": (
        "qwen3_5_moe_text",
        QWEN_3_5 | EXPERTS | {"num_experts": 32, "shared_expert_intermediate_size": 50},
    ),
    "gemma 4 E2B": (
        "gemma4_text",
        GEMMA_4
        | PER_LAYER
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0},
    ),
    "gemma 4 MoE": (
        "gemma4_text",
        GEMMA_4
        | K_EQ_V
        | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "num_experts": 8}
        | {"top_k_experts": 5, "moe_intermediate_size": 40},
    ),
    "gemma 4 12B": ("gemma4_unified_text", GEMMA_4 | K_EQ_V),
    "lfm 2": ("lfm2", LFM | {"block_multiple_of": 16}),
    "lfm 2, biases": ("lfm2", LFM | {"conv_bias": True, "block_auto_adjust_ff_dim": False}),
    "lfm 2 MoE": ("lfm2_moe", LFM | EXPERTS | {"num_experts": 8, "num_dense_layers": 1}),
    "lfm 3": ("lfm3", {"num_hidden_layers": 6, "head_dim": 24, "sliding_window": 40}),
    "gpt-oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 20, "num_local_experts": 6, "intermediate_size": 64},
    ),
    "granite 4 H": ("granitemoehybrid", GRANITE_H | {"num_local_experts": 0}),
    "granite 4 H MoE": ("granitemoehybrid", GRANITE_H | {"num_experts_per_tok": 5}),
    "ministral 3": (
        "ministral3",
        {"head_dim": 16}
        | scaled("yarn", factor=8.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.5),
    ),
    "nemotron 3": ("nemotron_h", NEMOTRON),
    "nemotron 3, latent": (
        "nemotron_h",
        NEMOTRON | {"moe_latent_size": 40, "n_group": 4, "topk_group": 3},
    ),
}
