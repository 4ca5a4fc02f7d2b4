"""How each `model_type` differs from Llama. Defaults are those of transformers' config classes."""

from dataclasses import replace

from lastword.runners.cpu import derivations
from lastword.runners.cpu.family import (
    CONVOLUTION,
    DELTA_NET,
    EXPERTS,
    FULL,
    MAMBA,
    MLP,
    SLIDING,
    AttentionStyle,
    ExpertStyle,
    Family,
    Gate,
    MlpStyle,
)
from lastword.runners.cpu.operations import Activation

_HEAD_NORMS = AttentionStyle(head_norms=("q_norm", "k_norm"))
_NO_WINDOW = {"use_sliding_window": (None, False)}
_NO_STEP_LIMIT = (None, [0, float("inf")], (0, float("inf")), [0, {"__float__": "Infinity"}])


def _by_layer_type(proportion: float) -> dict[str, dict[str, object]]:
    full = {"rope_type": "proportional", "partial_rotary_factor": proportion, "rope_theta": 1e6}
    return {SLIDING: {"rope_theta": 1e4}, FULL: full}


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_3_5 = Family(
    defaults={
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32768,
        "full_attention_interval": 4,
        "mtp_num_hidden_layers": 0,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    derive=derivations.qwen_3_5,
    layer_types={"linear_attention": DELTA_NET},
    gain_offset=1.0,
    recurrent="linear_attn",
    attention=replace(_HEAD_NORMS, gate=Gate.IN_QUERIES),
)

_GRANITE_MOE = Family(
    defaults={"num_local_experts": 8, "num_experts_per_tok": 2},
    keys={"num_experts": "num_local_experts", "moe_intermediate_size": "intermediate_size"},
    multipliers=True,
    experts=ExpertStyle("block_sparse_moe.router.layer"),
)
_GRANITE_MLP = MlpStyle("shared_mlp", ("input_linear",), "output_linear")
_GRANITE_4 = Family(
    defaults={
        **_GRANITE_MOE.defaults,
        "position_embedding_type": None,
        "layer_types": ["mamba"],
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
        "mamba_expand": 2,
        "mamba_conv_bias": True,
    },
    required={
        "position_embedding_type": ("rope", "nope", None),
        "mamba_proj_bias": (None, False),
        "time_step_limit": _NO_STEP_LIMIT,
    },
    keys={
        **_GRANITE_MOE.keys,
        "intermediate_size": "shared_intermediate_size",
        "shared_expert_intermediate_size": "shared_intermediate_size",
    },
    derive=derivations.granite_4,
    layer_types={"mamba": MAMBA, "linear_attention": MAMBA},
    multipliers=True,
    recurrent="mamba",
    mlp=_GRANITE_MLP,
    experts=ExpertStyle("block_sparse_moe.router.layer", shared=_GRANITE_MLP),
)

_GEMMA_DEFAULTS = {
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}
_GELU = dict.fromkeys(("hidden_act", "hidden_activation"), (None, "gelu_pytorch_tanh"))
_GEMMA_3 = Family(
    defaults=_GEMMA_DEFAULTS
    | {
        "vocab_size": 262208,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    required={
        **_GELU,
        "final_logit_softcapping": (None,),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False),
    },
    windows=True,
    scaled_embedding=True,
    gain_offset=1.0,
    input_norms=("input_layernorm", "pre_feedforward_layernorm"),
    output_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    attention=_HEAD_NORMS,
    mlp=MlpStyle(activation=Activation.GELU_TANH),
)
_GEMMA_4_UNIFIED = replace(
    _GEMMA_3,
    defaults=_GEMMA_DEFAULTS
    | {
        "vocab_size": 262144,
        "query_pre_attn_scalar": 1,
        "sliding_window": 1024,
        "rope_parameters": _by_layer_type(0.25),
        "global_head_dim": 512,
        "attention_k_eq_v": False,
        "num_kv_shared_layers": 0,
        "final_logit_softcapping": None,
    },
    required={**_GELU, "use_bidirectional_attention": (None, "vision")},
    derive=derivations.gemma_4,
    gain_offset=0.0,
    layer_scalars=True,
    attention=replace(_HEAD_NORMS, normalizes_values=True),
)
_GEMMA_4 = replace(
    _GEMMA_4_UNIFIED,
    defaults={
        **_GEMMA_4_UNIFIED.defaults,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "enable_moe_block": False,
    },
    keys={"num_experts_per_tok": "top_k_experts"},
    experts=ExpertStyle("router.proj", Activation.GELU_TANH),
)

_LFM_2 = Family(
    defaults={
        "num_key_value_heads": 8,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "conv_L_cache": 3,
    },
    keys={"rms_norm_eps": "norm_eps"},
    derive=derivations.lfm_2,
    layer_types={"conv": CONVOLUTION},
    final_norm="model.embedding_norm",
    input_norms=("operator_norm", "ffn_norm"),
    recurrent="conv",
    attention=AttentionStyle(output="out_proj", head_norms=("q_layernorm", "k_layernorm")),
    mlp=MlpStyle("feed_forward", ("w1", "w3"), "w2"),
)
_LFM_2_MOE = replace(
    _LFM_2,
    defaults={
        **_LFM_2.defaults,
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "num_dense_layers": 2,
        "norm_topk_prob": True,
        "use_expert_bias": True,
        "routed_scaling_factor": 1.0,
    },
    derive=derivations.lfm_2_moe,
    experts=ExpertStyle("feed_forward.gate", sigmoid=True, preferences="feed_forward.expert_bias"),
)
_LFM_3 = replace(
    _LFM_2,
    defaults={
        **_LFM_2.defaults,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "conv_L_cache": 7,
        "sliding_window": 256,
        "rope_parameters": _by_layer_type(0.5),
        "use_sandwich_norm": True,
        "use_attention_gate": True,
    },
    derive=derivations.lfm_3,
    windows=True,
    output_norms=("post_operator_norm", "post_ffn_norm"),
    attention=replace(_HEAD_NORMS, gate=Gate.PER_HEAD),
)

_GPT_OSS = Family(
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "sliding_window_pattern": 2,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    },
    required={
        "attention_bias": (None, True),
        "swiglu_alpha": (None, 1.702),
        "swiglu_limit": (None, 7.0),
    },
    keys=_GRANITE_MOE.keys,
    derive=derivations.gpt_oss,
    windows=True,
    attention=AttentionStyle(biases=True, output_bias=True, sinks=True),
    experts=ExpertStyle("mlp.router", Activation.CLAMPED_SWIGLU, biases=True),
)

_NEMOTRON_MLP = MlpStyle("mixer", ("up_proj",), activation=Activation.SQUARED_RELU)
_NEMOTRON = Family(
    defaults={
        "head_dim": 128,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
        "layer_norm_epsilon": 1e-5,
        "position_embedding_type": None,
        "ssm_state_size": 128,
        "n_groups": 8,
        "conv_kernel": 4,
        "use_conv_bias": True,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "moe_latent_size": None,
    },
    required={
        "position_embedding_type": (None,),
        "mlp_hidden_act": (None, "relu2"),
        "mamba_hidden_act": (None, "silu"),
        "use_bias": (None, False),
        "time_step_limit": _NO_STEP_LIMIT,
    },
    keys={
        "rms_norm_eps": "layer_norm_epsilon",
        "num_experts": "n_routed_experts",
        "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size",
        "mamba_n_heads": "mamba_num_heads",
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_state": "ssm_state_size",
        "mamba_n_groups": "n_groups",
        "mamba_d_conv": "conv_kernel",
        "mamba_conv_bias": "use_conv_bias",
    },
    derive=derivations.nemotron,
    layer_types={"mamba": MAMBA, "linear_attention": MAMBA, "mlp": MLP, "moe": EXPERTS},
    one_block=True,
    embedding="model.embeddings",
    final_norm="model.norm_f",
    input_norms=("norm", "norm"),
    recurrent="mixer",
    attention=AttentionStyle("mixer"),
    mlp=_NEMOTRON_MLP,
    experts=ExpertStyle(
        "mixer.gate",
        Activation.SQUARED_RELU,
        sigmoid=True,
        preferences="mixer.gate.e_score_correction_bias",
        shared=replace(_NEMOTRON_MLP, module="mixer.shared_experts"),
    ),
)

FAMILIES = {
    "llama": Family(),
    "smollm3": Family(
        defaults={
            "rope_theta": 2e6,
            "no_rope_layer_interval": 4,
            "tie_word_embeddings": True,
            "num_key_value_heads": 4,
        },
        required=_NO_WINDOW,
    ),
    "granite": Family(multipliers=True),
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": _GRANITE_4,
    "qwen2": Family(
        defaults=_QWEN,
        required={"attention_bias": (None, True, False)},
        windows=True,
        attention=AttentionStyle(biases=True),
    ),
    "qwen3": Family(defaults=_QWEN | {"head_dim": 128}, windows=True, attention=_HEAD_NORMS),
    "qwen3_moe": Family(
        defaults={"num_key_value_heads": 4, "num_experts_per_tok": 8, "norm_topk_prob": False},
        required=_NO_WINDOW,
        derive=derivations.qwen_3_moe,
        attention=_HEAD_NORMS,
        experts=ExpertStyle("mlp.gate"),
    ),
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5_moe_text": replace(
        _QWEN_3_5,
        defaults={**_QWEN_3_5.defaults, "num_experts": 256, "num_experts_per_tok": 8},
        experts=ExpertStyle(
            "mlp.gate", shared=MlpStyle("mlp.shared_expert"), shared_gate="mlp.shared_expert_gate"
        ),
    ),
    "mistral": Family(
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        required={"layer_types": (None,)},
        windows=True,
    ),
    "ministral3": Family(
        defaults={"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5},
        required={"layer_types": (None,)},
        windows=True,
    ),
    "phi3": Family(
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        windows=True,
        attention=AttentionStyle(qkv=("qkv_proj",)),
        mlp=MlpStyle(inputs=("gate_up_proj",)),
    ),
    "gemma3_text": _GEMMA_3,
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4_UNIFIED,
    "lfm2": _LFM_2,
    "lfm2_moe": _LFM_2_MOE,
    "lfm3": _LFM_3,
    "gpt_oss": _GPT_OSS,
    "nemotron_h": _NEMOTRON,
}

MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
    "lfm3_vl": "lfm3",
}
"""The models that are run as their `text_config`, and its type if it names none."""
