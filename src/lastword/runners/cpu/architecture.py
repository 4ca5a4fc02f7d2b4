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
"""The only values of these keys that the decoder supports, unless a family says otherwise."""
_FULL, _SLIDING = "full_attention", "sliding_attention"


def padded(size: int) -> int:
    """Rounded up to a whole number of groups."""
    return -(-size // GROUP) * GROUP


class Layer(NamedTuple):
    rope: Rope | None
    """None for a layer that does not encode positions."""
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
    """The output head is the embedding table."""
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float


class _Config:
    """A config over its family's defaults. It understands both older and newer keys."""

    def __init__(self, family: Family, config: Mapping[str, Any]) -> None:
        self.family = family
        self.values = {**family.defaults, **config}

    def positive(self, key: str, kind: type[float], default: float | None = None) -> Any:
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
        return float(self.positive(key, float, 1.0)) if self.family.multipliers else otherwise

    def reads(self, key: str) -> bool:
        """Whether this family's code in transformers heeds a key that other families ignore."""
        return key in self.family.defaults

    def check_supported(self, model_type: str) -> None:
        for key, allowed in {**_REQUIRED, **self.family.required}.items():
            if (value := self.values.get(key)) not in allowed:
                raise ModelError(f"{key} = {value!r} is not supported for {model_type} models")

    def layer_type(self, layer: int) -> str:
        listed = self.values.get("layer_types") or self.family.defaults.get("layer_types")
        stated = listed[min(layer, len(listed) - 1)] if listed else None
        if stated is None:
            return _SLIDING if self._slides_by_older_keys(layer) else _FULL
        if stated in ("attention", _FULL):
            return _FULL
        if stated == _SLIDING and self.family.windows:
            return _SLIDING
        raise ModelError(f"layer_types holds {stated!r}, which is not supported")

    def _slides_by_older_keys(self, layer: int) -> bool:
        values = self.values
        if self.reads("sliding_window_pattern"):
            return not _is_every_nth(layer, values["sliding_window_pattern"])
        if self.reads("max_window_layers"):
            return bool(values["use_sliding_window"] and layer >= values["max_window_layers"])
        return self.family.windows

    def rope_settings(self, layer_type: str) -> dict[str, Any]:
        values = self.values
        given = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if self.reads("rope_local_base_freq") and layer_type == _SLIDING:
            return {"rope_theta": values["rope_local_base_freq"], **given.get(_SLIDING, {})}
        # Older configs keep these at the top level.
        settings = {"rope_theta": values.get("rope_theta") or 1e4}
        outer = ("partial_rotary_factor", "original_max_position_embeddings")
        settings |= {key: values[key] for key in outer if values.get(key) is not None}
        # Newer ones may have settings for each type of layer.
        inner = given.get(layer_type, given)
        return settings | {key: value for key, value in inner.items() if value is not None}

    def rotates(self, layer: int) -> bool:
        values = self.values
        if self.reads("position_embedding_type"):
            return bool(values["position_embedding_type"] == "rope")
        if not self.reads("no_rope_layer_interval"):
            return True
        listed = values.get("no_rope_layers")  # Despite its name, 1 is for a layer that uses RoPE.
        if not listed:
            return not _is_every_nth(layer, values["no_rope_layer_interval"])
        if len(listed) <= layer:
            raise ModelError("no_rope_layers has fewer entries than there are layers")
        return bool(listed[layer])

    def layers(self, rotated_size: int, context: int) -> tuple[Layer, ...]:
        count = self.positive("num_hidden_layers", int)
        types = [self.layer_type(layer) for layer in range(count)]
        ropes = {}
        if rotated_size:
            for layer_type in types:
                ropes[layer_type] = read_rope(self.rope_settings(layer_type), rotated_size, context)
        has_window = _SLIDING in types and self.values.get("sliding_window")
        window = self.positive("sliding_window", int) if has_window else 0
        return tuple(
            Layer(
                rope=ropes.get(layer_type) if self.rotates(layer) else None,
                window=window if layer_type == _SLIDING else 0,
            )
            for layer, layer_type in enumerate(types)
        )


def _is_every_nth(layer: int, n: int) -> bool:
    """With n = 4, this is true of layers 3, 7, 11 and so on."""
    return (layer + 1) % n == 0


def read_architecture(given: Mapping[str, Any]) -> Architecture:
    """Raises `ModelError`, naming the key, for a model that the decoder would run wrongly."""
    model_type = given.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise ModelError(f"model_type {model_type!r} is not supported; these are: {known}")
    family = FAMILIES[model_type]
    config = _Config(family, {**given, **(given.get("text_config") or {})})
    config.check_supported(model_type)
    positive = config.positive

    hidden_size, heads = positive("hidden_size", int), positive("num_attention_heads", int)
    kv_heads = positive("num_key_value_heads", int, heads)
    head_size = positive("head_dim", int, hidden_size // heads)
    rotated_size = int(head_size * config.rope_settings(_FULL).get("partial_rotary_factor", 1))
    if heads % kv_heads or head_size % 2 or rotated_size % 2:
        raise ModelError("num_key_value_heads must divide the heads, and head_dim must be even")
    context = positive("max_position_embeddings", int, 2048)
    layers = config.layers(rotated_size, context)
    query_scalar = head_size
    if config.reads("query_pre_attn_scalar"):
        query_scalar = positive("query_pre_attn_scalar", float)
    embedding_scale = hidden_size**0.5 if family.scaled_embedding else 1
    return Architecture(
        family=family,
        layers=layers,
        vocabulary_size=positive("vocab_size", int),
        context=context,
        hidden_size=hidden_size,
        mlp_size=positive(family.mlp_size, int),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotated_size=rotated_size,
        epsilon=positive("rms_norm_eps", float, 1e-6),
        tied=bool(config.values.get("tie_word_embeddings")),
        attention_scale=config.multiplier("attention_multiplier", query_scalar**-0.5),
        embedding_scale=config.multiplier("embedding_multiplier", embedding_scale),
        residual_scale=config.multiplier("residual_multiplier"),
        logit_scale=1 / config.multiplier("logits_scaling"),
    )
