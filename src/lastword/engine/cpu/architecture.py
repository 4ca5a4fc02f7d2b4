"""A model's config, read into the few numbers that the decoder runs on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from lastword.core.errors import ModelError
from lastword.engine.cpu.layout import GROUP


@dataclass(frozen=True)
class Family:
    """How a `model_type` differs from Llama. Defaults are those of transformers' config classes."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    required: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Config keys, and the only values that the decoder runs rightly."""
    multipliers: bool = False
    mlp_size: str = "intermediate_size"
    gate_and_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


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
}

_REQUIRED: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "quantization_config": (None,),
    "partial_rotary_factor": (None, 1),
    "rope_interleaved": (None, False),
    "rope_type": (None, "default"),
}
_ATTENTION_LAYERS = ("attention", "full_attention")


def padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


@dataclass(frozen=True)
class Architecture:
    family: Family
    vocabulary_size: int
    context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    rotated: tuple[bool, ...]
    """For each layer, whether it uses RoPE."""
    rope_theta: float
    epsilon: float
    tied: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float

    @property
    def layers(self) -> int:
        return len(self.rotated)


def read_architecture(config: Mapping[str, Any]) -> Architecture:
    """Raises `ModelError`, naming the key, for a model that the decoder would run wrongly."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(f"model_type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    values = {**family.defaults, **config, "rope_type": rope.get("type"), **rope}
    for key, allowed in {**_REQUIRED, **family.required}.items():
        if values.get(key) not in allowed:
            raise ModelError(f"{key} = {values.get(key)!r} is not supported for {kind} models")
    for layer_type in values.get("layer_types") or family.defaults.get("layer_types", ()):
        if layer_type not in _ATTENTION_LAYERS:
            raise ModelError(f"layer_types holds {layer_type!r}, which is not supported")

    def number(key: str, kind: type[float], default: float | None = None) -> Any:
        value = default if values.get(key) is None else values[key]
        try:
            if msgspec.convert(value, kind) > 0:
                return value
        except msgspec.ValidationError:
            pass
        raise ModelError(f"config.json needs a positive {kind.__name__} for {key}, not {value!r}")

    def multiplier(key: str, otherwise: float = 1.0) -> float:
        return float(number(key, float, 1.0)) if family.multipliers else otherwise

    hidden_size, heads = number("hidden_size", int), number("num_attention_heads", int)
    kv_heads = number("num_key_value_heads", int, heads)
    head_size = number("head_dim", int, hidden_size // heads)
    if heads % kv_heads or head_size % 2:
        raise ModelError("num_key_value_heads must divide the heads, and head_dim must be even")
    return Architecture(
        family=family,
        vocabulary_size=number("vocab_size", int),
        context=number("max_position_embeddings", int, 2048),
        hidden_size=hidden_size,
        mlp_size=number(family.mlp_size, int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotated=_rotated_layers(family, values, number("num_hidden_layers", int)),
        rope_theta=float(number("rope_theta", float, 1e4)),
        epsilon=number("rms_norm_eps", float, 1e-6),
        tied=bool(values.get("tie_word_embeddings")),
        attention_scale=multiplier("attention_multiplier", head_size**-0.5),
        embedding_scale=multiplier("embedding_multiplier"),
        residual_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


def _rotated_layers(family: Family, values: Mapping[str, Any], layers: int) -> tuple[bool, ...]:
    if "position_embedding_type" in family.defaults:
        return (values["position_embedding_type"] == "rope",) * layers
    if "no_rope_layer_interval" not in family.defaults:
        return (True,) * layers
    every = values["no_rope_layer_interval"]
    # Despite its name, `no_rope_layers` holds 1 for a layer that uses RoPE.
    listed = values.get("no_rope_layers") or [(layer + 1) % every for layer in range(layers)]
    if len(listed) < layers:
        raise ModelError(f"no_rope_layers has {len(listed)} entries for {layers} layers")
    return tuple(map(bool, listed[:layers]))
