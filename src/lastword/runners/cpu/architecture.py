"""A model's config, read into the few numbers that the decoder runs on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from lastword.core.errors import ModelError
from lastword.runners.cpu.families import FAMILIES, Family
from lastword.runners.cpu.layout import GROUP
from lastword.runners.cpu.rope import Rope, read_rope

_REQUIRED: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "quantization_config": (None,),
    "rope_interleaved": (None, False),
}
_FULL, _SLIDING = "full_attention", "sliding_attention"


def padded(size: int) -> int:
    return -(-size // GROUP) * GROUP


class Layer(NamedTuple):
    rope: Rope | None
    window: int
    """How many positions a query sees, itself included; 0 for all."""


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: tuple[Layer, ...]
    vocabulary_size: int
    context: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    rotated_size: int
    """A head's leading dimensions that RoPE turns."""
    epsilon: float
    tied: bool
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


class _Config:
    def __init__(self, family: Family, config: Mapping[str, Any]) -> None:
        self.family = family
        self.values = {**family.defaults, **config}

    def number(self, key: str, kind: type[float], default: float | None = None) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        try:
            if msgspec.convert(value, kind) > 0:
                return value
        except msgspec.ValidationError:
            pass
        raise ModelError(
            f"the model's config needs a positive {kind.__name__} for {key}, not {value!r}"
        )

    def multiplier(self, key: str, otherwise: float = 1.0) -> float:
        return float(self.number(key, float, 1.0)) if self.family.multipliers else otherwise

    def reads(self, key: str) -> bool:
        return key in self.family.defaults

    def layer_type(self, layer: int) -> str:
        values = self.values
        listed = values.get("layer_types") or self.family.defaults.get("layer_types")
        kind = listed[min(layer, len(listed) - 1)] if listed else None
        if kind not in (None, "attention", _FULL, *[_SLIDING] * self.family.windows):
            raise ModelError(f"layer_types holds {kind!r}, which is not supported")
        if kind:
            return _SLIDING if kind == _SLIDING else _FULL
        sliding = self.family.windows
        if self.reads("sliding_window_pattern"):
            sliding = bool((layer + 1) % values["sliding_window_pattern"])
        elif self.reads("max_window_layers"):
            sliding = values["use_sliding_window"] and layer >= values["max_window_layers"]
        return _SLIDING if sliding else _FULL

    def rope_settings(self, layer_type: str) -> dict[str, Any]:
        values = self.values
        given = values.get("rope_scaling") or values.get("rope_parameters") or {}
        settings = {"rope_theta": values.get("rope_theta") or 1e4}
        if self.reads("rope_local_base_freq") and layer_type == _SLIDING:
            return {"rope_theta": values["rope_local_base_freq"], **given.get(_SLIDING, {})}
        outer = ("partial_rotary_factor", "original_max_position_embeddings")
        settings |= {key: values[key] for key in outer if values.get(key) is not None}
        return settings | {k: v for k, v in given.get(layer_type, given).items() if v is not None}

    def rotates(self, layer: int) -> bool:
        values = self.values
        if self.reads("position_embedding_type"):
            return bool(values["position_embedding_type"] == "rope")
        if not self.reads("no_rope_layer_interval"):
            return True
        listed = values.get("no_rope_layers")  # Despite its name, 1 is for a layer that uses RoPE.
        if listed and len(listed) <= layer:
            raise ModelError("no_rope_layers has fewer entries than there are layers")
        return bool(listed[layer] if listed else (layer + 1) % values["no_rope_layer_interval"])


def read_architecture(given: Mapping[str, Any]) -> Architecture:
    """Raises `ModelError`, naming the key, for a model that the decoder would run wrongly."""
    kind = given.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise ModelError(f"model_type {kind!r} is not supported; these are: {', '.join(FAMILIES)}")
    family = FAMILIES[kind]
    config = _Config(family, {**given, **(given.get("text_config") or {})})
    values, number = config.values, config.number
    for key, allowed in {**_REQUIRED, **family.required}.items():
        if values.get(key) not in allowed:
            raise ModelError(f"{key} = {values.get(key)!r} is not supported for {kind} models")

    hidden_size, heads = number("hidden_size", int), number("num_attention_heads", int)
    kv_heads = number("num_key_value_heads", int, heads)
    head_size = number("head_dim", int, hidden_size // heads)
    rotated_size = int(head_size * config.rope_settings(_FULL).get("partial_rotary_factor", 1))
    if heads % kv_heads or head_size % 2 or rotated_size % 2:
        raise ModelError("num_key_value_heads must divide the heads, and head_dim must be even")
    context = number("max_position_embeddings", int, 2048)
    types = [config.layer_type(layer) for layer in range(number("num_hidden_layers", int))]
    ropes = {
        t: read_rope(config.rope_settings(t), rotated_size, context) for t in types if rotated_size
    }
    window = (
        number("sliding_window", int) if _SLIDING in types and values.get("sliding_window") else 0
    )
    scalar = (
        number("query_pre_attn_scalar", float)
        if config.reads("query_pre_attn_scalar")
        else head_size
    )
    return Architecture(
        family=family,
        layers=tuple(
            Layer(ropes.get(t) if config.rotates(index) else None, window * (t == _SLIDING))
            for index, t in enumerate(types)
        ),
        vocabulary_size=number("vocab_size", int),
        context=context,
        hidden_size=hidden_size,
        mlp_size=number(family.mlp_size, int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotated_size=rotated_size,
        epsilon=number("rms_norm_eps", float, 1e-6),
        tied=bool(values.get("tie_word_embeddings")),
        attention_scale=config.multiplier("attention_multiplier", scalar**-0.5),
        embedding_scale=config.multiplier(
            "embedding_multiplier", hidden_size**0.5 if family.scaled_embedding else 1
        ),
        residual_scale=config.multiplier("residual_multiplier"),
        logit_scale=1 / config.multiplier("logits_scaling"),
    )
