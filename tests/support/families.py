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
}
