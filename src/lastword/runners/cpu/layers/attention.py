"""Grouped-query attention over the KV cache."""

import math
from dataclasses import dataclass, replace

import numpy as np

from lastword.checkpoints.checkpoint import Array
from lastword.core.errors import ModelError
from lastword.runners.cpu import layout
from lastword.runners.cpu.cache import KvState
from lastword.runners.cpu.config import Config
from lastword.runners.cpu.family import SLIDING, AttentionStyle, Gate
from lastword.runners.cpu.layers.indices import padded_parts, projections, repeated
from lastword.runners.cpu.layout import GROUP, padded
from lastword.runners.cpu.operations import NO_FLOATS, Attend, Heads, Rotate
from lastword.runners.cpu.packing import PADDING, Source, padded_range, shifted
from lastword.runners.cpu.pointers import ShortGroups
from lastword.runners.cpu.program import Output, Program, Rows, Tasks
from lastword.runners.cpu.rope import Rope, read_rope

_LOG2_E = math.log2(math.e)
"""Scores are scaled by this too, since the kernels' softmax uses powers of two."""


@dataclass(frozen=True)
class Attention:
    layer: int
    module: str
    style: AttentionStyle
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rope: Rope | None
    """None for a layer that does not encode positions."""
    window: int
    """How many positions a query sees, itself included; 0 for all."""
    kv_layer: int
    """The layer whose keys and values it reads. If that is an earlier one, it has none of its own."""

    @classmethod
    def read(cls, config: Config) -> "Attention":
        style, heads = config.family.attention, config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_size = config.count("head_dim", config.count("hidden_size") // heads)
        if heads % kv_heads or head_size % 2:
            raise ModelError("num_key_value_heads must divide the heads, and head_dim must be even")
        if config.option("use_attention_gate") is False:
            style = replace(style, gate=Gate.NONE)
        if config.option("attention_k_eq_v"):
            style = replace(style, qkv=(*style.qkv[:2], style.qkv[1]))
        query_scalar: float = head_size
        if config.reads("query_pre_attn_scalar"):
            query_scalar = config.number("query_pre_attn_scalar")
        context = config.count("max_position_embeddings", 2048)
        slides = config.layer_type == SLIDING and config.get("sliding_window")
        window = config.count("sliding_window") if slides else 0
        return cls(
            layer=config.layer,
            module=config.module(style.module),
            style=style,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=config.multiplier("attention_multiplier", query_scalar**-0.5),
            rope=read_rope(config.rope_settings(), head_size, context)
            if config.rotates()
            else None,
            window=window if window < context else 0,
            kv_layer=config.values.get("kv_layer", config.layer),
        )

    @property
    def state(self) -> KvState | None:
        size = self.kv_heads * layout.head_bytes(padded(self.head_size))
        return KvState(size, self.window) if self.kv_layer == self.layer else None

    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        style, size = self.style, padded(self.head_size)
        heads = Heads(self.heads, self.kv_heads, size, p.max_rows)
        order = _rotary_order(self.head_size, 2 * len(self.rope.frequencies) if self.rope else 0)
        sources = self._sources(order)
        starts, width = p.project_in(rows, list(sources.values()), biased=style.biases)
        projected = dict(zip(sources, starts, strict=True))
        query_norm = key_norm = None
        if style.head_norms:
            query_norm, key_norm = (f"{self.module}.{name}" for name in style.head_norms)
        angles, row_scales = p.batch.angles(self.rope, size) if self.rope else (NO_FLOATS,) * 2
        rotate = Rotate(
            queries=projected["queries"],
            keys=projected.get("keys", NO_FLOATS),
            values=projected.get("values", NO_FLOATS),
            width=width,
            heads=heads,
            query_norm=p.norm(query_norm, order),
            key_norm=p.norm(key_norm if self.state else None, order),
            normalizes_values=style.normalizes_values,
            angles=angles,
            query_scale=self.scale * _LOG2_E,
            row_scales=row_scales,
            positions=p.batch.positions,
            target=p.buffer("queries", ShortGroups, self.heads * size // GROUP),
            cache=p.kv_cache(self.kv_layer, layout.head_bytes(size)),
        )
        p.run(rotate, Tasks(self.kv_heads))
        p.state_is_written(self.layer)

        mixed = p.rows("inner", padded_parts(self.heads, self.head_size))
        counts, bundles = p.batch.bundles(self.heads // self.kv_heads)
        sinks = NO_FLOATS
        if style.sinks:
            sinks = p.vector(f"{self.module}.sinks", padded_range(self.heads), scale=_LOG2_E)
        attend = Attend(
            queries=rotate.target,
            heads=heads,
            cache=rotate.cache,
            window=self.window,
            positions=p.batch.positions,
            bundles=bundles,
            bundle_count=counts + p.wanted_only,
            sinks=sinks,
            gates=projected.get("gates", NO_FLOATS),
            gates_width=width,
            one_gate_per_head=style.gate is Gate.PER_HEAD,
            target=mixed.groups,
        )
        tasks = Tasks(self.kv_heads, units=attend.bundle_count)
        p.run(attend, tasks, layout.attention_scratch(size))
        p.project_out(mixed, f"{self.module}.{style.output}", output, biased=style.output_bias)

    def _sources(self, order: Array) -> dict[str, Source]:
        size, gate = self.head_size, self.style.gate
        stride = 2 * size if gate is Gate.IN_QUERIES else size
        heights = [self.heads * stride, self.kv_heads * size, self.kv_heads * size]
        maps = [
            repeated(order, self.heads, stride),
            repeated(order, self.kv_heads, size),
            padded_parts(self.kv_heads, size),
        ]
        queries, keys, values = projections(self.module, self.style.qkv, heights, maps)
        sources = {"queries": queries}
        if gate is Gate.IN_QUERIES:
            gates = repeated(shifted(padded_range(size), size), self.heads, stride)
            sources["gates"] = queries._replace(rows=gates)
        if self.state:
            sources["keys"] = keys._replace(sensitive=True)
            sources["values"] = values._replace(sensitive=True)
        if gate is Gate.PER_HEAD:
            name = f"{self.module}.gate_proj.weight"
            sources["gates"] = Source(name, self.heads, padded_range(self.heads), sensitive=True)
        return sources


def _rotary_order(head_size: int, rotated_size: int) -> Array:
    """The index map of a query or key head.

    The kernel pairs each place in a padded head's first half with the same place in its second, so
    each half is padded by itself. Queries and keys share the order, so their products are unchanged.
    A head of 6 whose first 4 dimensions are rotated, padded to 8, is `0 1 4 . 2 3 5 .`.
    """
    rotated, unrotated = np.split(np.arange(head_size), [rotated_size])
    halves = np.hstack([rotated.reshape(2, -1), unrotated.reshape(2, -1)])
    padding = (padded(head_size) - head_size) // 2
    return np.pad(halves, ((0, 0), (0, padding)), constant_values=PADDING).reshape(-1)
