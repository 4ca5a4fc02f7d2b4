"""How each GGUF architecture's names and values differ from Hugging Face's."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GgufArchitecture:
    model_type: str
    names: Mapping[str, str] = field(default_factory=dict)
    """Hugging Face's names for modules or whole tensors, where they differ from those of Llama."""
    keys: Mapping[str, str] = field(default_factory=dict)
    """Hugging Face's names for metadata that Llama does not have."""
    interleaved: bool = False
    """The converter reorders the rows of Q and K."""
    one_added: bool = False
    """The model adds 1 to a norm's gains as it runs. In a GGUF file, that has already been done."""
    biases: bool = False
    experts: bool = False
    recurrent: str | None = None
    """The layer type of its layers that have a convolution."""


TOP_LEVEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}


def _attention(module: str) -> dict[str, str]:
    return {
        "attn_output": f"{module}.o_proj",
        **{f"attn_{name}": f"{module}.{name}_proj" for name in ("q", "k", "v", "qkv")},
        **{f"attn_{name}_norm": f"{module}.{name}_norm" for name in "qk"},
    }


def _mlp(module: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{name}{suffix}": f"{module}.{name}_proj" for name in ("gate", "up", "down")}


def _scan(module: str) -> dict[str, str]:
    return {
        "ssm_a": f"{module}.A_log",
        "ssm_d": f"{module}.D",
        "ssm_dt.bias": f"{module}.dt_bias",
        "ssm_conv1d": f"{module}.conv1d",
        "ssm_conv1d.bias": f"{module}.conv1d.bias",
        "ssm_in": f"{module}.in_proj",
        "ssm_norm": f"{module}.norm",
        "ssm_out": f"{module}.out_proj",
    }


LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **_attention("self_attn"),
    **_mlp("mlp"),
}

_GEMMA = {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_4 = GgufArchitecture(
    "gemma4_text",
    names=_GEMMA
    | {
        "per_layer_token_embd": "model.embed_tokens_per_layer",
        "per_layer_model_proj": "model.per_layer_model_projection",
        "per_layer_proj_norm": "model.per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
    },
    keys={
        "attention.shared_kv_layers": "num_kv_shared_layers",
        "embedding_length_per_layer_input": "hidden_size_per_layer_input",
        "expert_used_count": "top_k_experts",
    },
    experts=True,
)

_QWEN_3_5_NAMES = _scan("linear_attn") | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **_mlp("mlp.shared_expert", "_shexp"),
}
_QWEN_3_5_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def _qwen_3_5(model_type: str, *, experts: bool) -> GgufArchitecture:
    names, keys, linear = _QWEN_3_5_NAMES, _QWEN_3_5_KEYS, "linear_attention"
    return GgufArchitecture(
        model_type, names, keys, one_added=True, experts=experts, recurrent=linear
    )


_LFM = {
    "token_embd_norm": "model.embedding_norm",
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
}
_LFM_2 = _LFM | {
    "attn_output": "self_attn.out_proj",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
}
_LFM_3 = _LFM | {
    "attn_gate": "self_attn.gate_proj",
    "post_attention_norm": "post_operator_norm",
    "post_ffw_norm": "post_ffn_norm",
}
_LFM_KEYS = {
    "attention.layer_norm_rms_epsilon": "norm_eps",
    "shortconv.l_cache": "conv_L_cache",
    "leading_dense_block_count": "num_dense_layers",
}

_GRANITE_ROUTER = {"ffn_gate_inp": "block_sparse_moe.router.layer"}
_LOCAL_EXPERTS = {"expert_count": "num_local_experts"}
_GRANITE_4 = GgufArchitecture(
    "granitemoehybrid",
    names=_scan("mamba")
    | _GRANITE_ROUTER
    | _mlp("shared_mlp")
    | _mlp("shared_mlp", "_shexp")
    | dict.fromkeys(("ffn_down", "ffn_down_shexp"), "shared_mlp.output_linear"),
    keys=_LOCAL_EXPERTS
    | {
        "expert_shared_feed_forward_length": "shared_intermediate_size",
        "ssm.conv_kernel": "mamba_d_conv",
        "ssm.state_size": "mamba_d_state",
        "ssm.group_count": "mamba_n_groups",
        "ssm.time_step_rank": "mamba_n_heads",
    },
    interleaved=True,
    experts=True,
    recurrent="mamba",
)

_NEMOTRON = GgufArchitecture(
    "nemotron_h",
    names={
        **_scan("mixer"),
        **_attention("mixer"),
        **_mlp("mixer"),
        **_mlp("mixer.shared_experts", "_shexp"),
        "token_embd": "model.embeddings",
        "output_norm": "model.norm_f",
        "attn_norm": "norm",
        "ffn_gate_inp": "mixer.gate",
        "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
        "ffn_latent_down": "mixer.fc1_latent_proj",
        "ffn_latent_up": "mixer.fc2_latent_proj",
    },
    keys={
        "attention.layer_norm_rms_epsilon": "layer_norm_epsilon",
        "attention.layer_norm_epsilon": "layer_norm_epsilon",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
        "expert_count": "n_routed_experts",
        "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "moe_latent_size": "moe_latent_size",
    },
    interleaved=True,
    experts=True,
    recurrent="mamba",
)

ARCHITECTURES = {
    "llama": GgufArchitecture("llama", interleaved=True),
    "smollm3": GgufArchitecture("smollm3", interleaved=True),
    "granite": GgufArchitecture("granite", interleaved=True),
    "granitemoe": GgufArchitecture(
        "granitemoe", _GRANITE_ROUTER, _LOCAL_EXPERTS, interleaved=True, experts=True
    ),
    "granitehybrid": _GRANITE_4,
    "qwen2": GgufArchitecture("qwen2", biases=True),
    "qwen3": GgufArchitecture("qwen3"),
    "qwen3moe": GgufArchitecture("qwen3_moe", experts=True),
    "qwen35": _qwen_3_5("qwen3_5_text", experts=False),
    "qwen35moe": _qwen_3_5("qwen3_5_moe_text", experts=True),
    "mistral3": GgufArchitecture("ministral3", interleaved=True),
    "phi3": GgufArchitecture("phi3", {"ffn_up": "mlp.gate_up_proj"}),
    "gemma3": GgufArchitecture("gemma3_text", _GEMMA, one_added=True),
    "gemma4": _GEMMA_4,
    "lfm2": GgufArchitecture("lfm2", _LFM_2, _LFM_KEYS, recurrent="conv"),
    "lfm2moe": GgufArchitecture("lfm2_moe", _LFM_2, _LFM_KEYS, experts=True, recurrent="conv"),
    "lfm3": GgufArchitecture("lfm3", _LFM_3, _LFM_KEYS, recurrent="conv"),
    "gpt-oss": GgufArchitecture(
        "gpt_oss",
        {"ffn_gate_inp": "mlp.router", "attn_sinks.weight": "self_attn.sinks"},
        _LOCAL_EXPERTS,
        biases=True,
        experts=True,
    ),
    "nemotron_h": _NEMOTRON,
    "nemotron_h_moe": _NEMOTRON,
}
