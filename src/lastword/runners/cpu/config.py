"""A model's config over its family's defaults. It understands both older and newer keys."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from lastword.core.errors import ModelError
from lastword.runners.cpu.family import FULL, SLIDING, Family

_REQUIRED: Mapping[str, tuple[Any, ...]] = {
    "hidden_act": (None, "silu", "swish"),
    "attention_bias": (None, False),
    "mlp_bias": (None, False),
    "quantization_config": (None,),
    "rope_interleaved": (None, False),
}
"""The only values of these keys that the decoder supports, unless a family says otherwise."""


class Config(NamedTuple):
    family: Family
    values: Mapping[str, Any]
    layer: int = 0
    prefix: str = ""
    """That of the layer's tensors."""

    def of_layer(self, layer: int) -> "Config":
        """The config that one layer sees."""
        own = {int(key): value for key, value in (self.get("per_layer_config") or {}).items()}
        return Config(
            self.family, {**self.values, **own.get(layer, {})}, layer, f"model.layers.{layer}"
        )

    def module(self, name: str) -> str:
        return f"{self.prefix}.{name}"

    def get(self, key: str) -> Any:
        return self.values.get(self.family.keys.get(key, key))

    def count(self, key: str, default: int | None = None) -> int:
        return int(self._positive(key, int, default))

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._positive(key, float, default))

    def multiplier(self, key: str, otherwise: float = 1.0) -> float:
        return self.number(key, 1.0) if self.family.multipliers else otherwise

    def reads(self, key: str) -> bool:
        """Whether this family's code in transformers heeds a key that other families ignore."""
        return key in self.family.defaults

    def option(self, key: str) -> Any:
        """The value of a key that only some families heed; for the others, None."""
        return self.get(key) if self.reads(key) else None

    def check_supported(self, model_type: str) -> None:
        for key, allowed in {**_REQUIRED, **self.family.required}.items():
            if (value := self.values.get(key)) not in allowed:
                raise ModelError(f"{key} = {value!r} is not supported for {model_type} models")

    @property
    def layer_type(self) -> str:
        listed = self.get("layer_types") or self.family.defaults.get("layer_types")
        stated = listed[min(self.layer, len(listed) - 1)] if listed else None
        if stated is None:
            return SLIDING if self._slides_by_older_keys() else FULL
        if stated in ("attention", FULL):
            return FULL
        if stated == SLIDING and self.family.windows:
            return SLIDING
        if isinstance(stated, str) and stated in self.family.layer_types:
            return self.family.layer_types[stated]
        raise ModelError(f"layer_types holds {stated!r}, which is not supported")

    def rope_settings(self) -> dict[str, Any]:
        values, layer_type = self.values, self.layer_type
        given = values.get("rope_scaling") or values.get("rope_parameters") or {}
        if self.reads("rope_local_base_freq") and layer_type == SLIDING:
            return {"rope_theta": values["rope_local_base_freq"], **given.get(SLIDING, {})}
        # Older configs keep these at the top level.
        settings = {"rope_theta": values.get("rope_theta") or 1e4}
        outer = ("partial_rotary_factor", "original_max_position_embeddings")
        settings |= {key: values[key] for key in outer if values.get(key) is not None}
        # Newer ones may have settings for each type of layer.
        inner = given.get(layer_type, given)
        return settings | {key: value for key, value in inner.items() if value is not None}

    def rotates(self) -> bool:
        values = self.values
        if self.reads("position_embedding_type"):
            return bool(values["position_embedding_type"] == "rope")
        if not self.reads("no_rope_layer_interval"):
            return True
        listed = values.get("no_rope_layers")  # Despite its name, 1 is for a layer that uses RoPE.
        if not listed:
            return (self.layer + 1) % self.count("no_rope_layer_interval") != 0
        if len(listed) <= self.layer:
            raise ModelError("no_rope_layers has fewer entries than there are layers")
        return bool(listed[self.layer])

    def _slides_by_older_keys(self) -> bool:
        values = self.values
        if self.reads("sliding_window_pattern"):
            return (self.layer + 1) % self.count("sliding_window_pattern") != 0
        if self.reads("max_window_layers"):
            return bool(values["use_sliding_window"] and self.layer >= values["max_window_layers"])
        return self.family.windows

    def _positive(self, key: str, kind: type[float], default: float | None) -> Any:
        value = default if self.get(key) is None else self.get(key)
        try:
            if msgspec.convert(value, kind) > 0:
                return value
        except msgspec.ValidationError:
            pass
        name = self.family.keys.get(key, key)
        raise ModelError(
            f"the model's config needs a positive {kind.__name__} for {name}, not {value!r}"
        )
