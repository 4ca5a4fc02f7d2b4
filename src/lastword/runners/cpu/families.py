"""How each `model_type` differs from Llama. Defaults are those of transformers' config classes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Family:
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for keys that a config leaves out. Some keys are read only if they are listed here."""
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Config keys, and the only values that the decoder runs rightly."""
    multipliers: bool = False
    """It reads Granite's multipliers for the embedding, attention, residuals and logits."""
    windows: bool = False
    """It reads `sliding_window`."""
    biases: bool = False
    """The Q, K and V projections have biases."""
    head_norms: bool = False
    """Each head of Q and K is RMS-normalised."""
    outer_norms: bool = False
    """The outputs of attention and of the MLP are normalised, as well as their inputs."""
    gain_offset: float = 0.0
    """Added to each norm's stored gains."""
    scaled_embedding: bool = False
    """Embeddings are multiplied by the square root of the hidden size."""
    gelu: bool = False
    mlp_size: str = "intermediate_size"
    """The config key that holds it."""
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Here and in `gate_and_up`, a single name is a tensor that holds all the projections."""
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


_QWEN = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_GEMMA = Family(
    defaults={
        "vocab_size": 262208,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    },
    required={
        "hidden_act": (None, "gelu_pytorch_tanh"),
        "hidden_activation": (None, "gelu_pytorch_tanh"),
        "final_logit_softcapping": (None,),
        "attn_logit_softcapping": (None,),
        "use_bidirectional_attention": (None, False),
    },
    windows=True,
    head_norms=True,
    outer_norms=True,
    gain_offset=1.0,
    scaled_embedding=True,
    gelu=True,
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
        required={"use_sliding_window": (None, False)},
    ),
    "granite": Family(multipliers=True),
    "granitemoehybrid": Family(
        defaults={
            "position_embedding_type": None,
            "num_local_experts": 8,
            "layer_types": ["mamba"],
        },
        required={"num_local_experts": (0,), "position_embedding_type": ("rope", "nope", None)},
        multipliers=True,
        mlp_size="shared_intermediate_size",
        gate_and_up=("shared_mlp.input_linear",),
        down="shared_mlp.output_linear",
    ),
    "qwen2": Family(
        defaults=_QWEN, required={"attention_bias": (None, True, False)}, windows=True, biases=True
    ),
    "qwen3": Family(defaults=_QWEN | {"head_dim": 128}, windows=True, head_norms=True),
    "mistral": Family(
        defaults={"sliding_window": 4096, "num_key_value_heads": 8},
        required={"layer_types": (None,)},
        windows=True,
    ),
    "phi3": Family(
        defaults={"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        windows=True,
        qkv=("self_attn.qkv_proj",),
        gate_and_up=("mlp.gate_up_proj",),
    ),
    "gemma3_text": _GEMMA,
    "gemma3": _GEMMA,
}
