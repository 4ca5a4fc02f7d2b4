"""Whether a model's whole state is keys and values, and what shape they have."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastword.core.errors import ModelError
from lastword.runners.torch.model import Model

_SLIDING = "sliding_attention"
_PLAIN_LAYERS = {"attention", "full_attention", _SLIDING}
_UNSUPPORTED_SETTINGS = ("attention_chunk_size", "attn_temperature_tuning")
"""These change attention in ways that neither reach our function nor show on a short trial."""
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
"""Any other tensor passed to attention, such as a mask or a bias, would be wrongly ignored."""


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int
    """How many positions a query sees, itself included; 0 for all."""

    @property
    def token_bytes(self) -> int:
        """What one token takes in this layer's KV cache."""
        return int(self.kv_heads * (self.key_size + self.value_size) * self.dtype.itemsize)


def survey(model: Model) -> dict[Any, AttentionShape]:
    """Each attention layer's shape, found by running a token through our attention function."""
    config = model.config
    layer_types = getattr(config, "layer_types", None) or []
    if others := set(layer_types) - _PLAIN_LAYERS:
        raise ModelError(f"it has layers of the type {min(others)}")
    for name in _UNSUPPORTED_SETTINGS:
        if getattr(config, name, None):
            raise ModelError(f"it has {name}")
    shapes = {}

    def record(layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        tensors = {name for name, each in options.items() if isinstance(each, Tensor)}
        called_twice = layer in shapes
        if called_twice or not tensors <= _KNOWN_TENSORS:
            raise ModelError("its attention is not of the usual form")
        sliding = not layer_types or layer_types[layer.layer_idx] == _SLIDING
        configured_window = getattr(config, "sliding_window", 0) if sliding else 0
        shapes[layer] = AttentionShape(
            heads=query.shape[1],
            kv_heads=key.shape[1],
            key_size=key.shape[2],
            value_size=value.shape[2],
            dtype=key.dtype,
            window=options.get("sliding_window", configured_window) or 0,
        )
        return query.new_zeros(*query.shape[:2], value.shape[2])

    zero = torch.zeros(1, dtype=torch.long, device=model.device)
    model.run(zero, zero, zero, use_cache=False, paging=record)
    if not shapes:
        raise ModelError("it does not use transformers' attention interface")
    return shapes
