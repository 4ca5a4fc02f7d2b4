"""Whether a model's whole state is keys and values, and what shape they have."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastword.core.errors import ModelError
from lastword.runners.torch.model import Model

_SLIDING = "sliding_attention"
_PLAIN_LAYERS = {"attention", "full_attention", _SLIDING}
_UNSEEN = ("attention_chunk_size", "attn_temperature_tuning")
"""These change attention in ways that do not reach our function, or show on a short trial."""
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Shape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    dtype: torch.dtype
    window: int

    @property
    def token_bytes(self) -> int:
        return int(self.kv_heads * (self.key_size + self.value_size) * self.dtype.itemsize)


def survey(model: Model) -> dict[Any, Shape]:
    """Each attention layer's shape, found by running a token through our attention function."""
    config = model.config
    kinds = getattr(config, "layer_types", None) or []
    if others := set(kinds) - _PLAIN_LAYERS:
        raise ModelError(f"it has layers of the type {min(others)}")
    for name in _UNSEEN:
        if getattr(config, name, None):
            raise ModelError(f"it has {name}")
    shapes = {}

    def note(layer: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        tensors = {name for name, each in options.items() if isinstance(each, Tensor)}
        if layer in shapes or tensors - _KNOWN_TENSORS:
            raise ModelError("its attention is not of the usual form")
        sliding = not kinds or kinds[layer.layer_idx] == _SLIDING
        window = options.get("sliding_window", sliding and getattr(config, "sliding_window", 0))
        shapes[layer] = Shape(
            query.shape[1], key.shape[1], key.shape[2], value.shape[2], key.dtype, window or 0
        )
        return query.new_zeros(*query.shape[:2], value.shape[2])

    zero = torch.zeros(1, dtype=torch.long, device=model.device)
    model.run(zero, zero, zero, use_cache=False, paging=note)
    if not shapes:
        raise ModelError("it does not use transformers' attention interface")
    return shapes
