"""Paged attention in Triton.

A program takes one tile of rows and one KV head, so the query heads of a group share each load.
When there are few tiles, a long sequence is split among several programs, and whichever finishes
last adds up their parts.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lastword.runners.torch.attention import BLOCK, Pages, Paging

PROGRAMS = 512
"""About as many as keep a large GPU busy."""
_MAX_SPLITS = 32
_NONE = tl.constexpr(-1e30)
"""A masked score. Being finite, it leaves no NaN in a row that sees nothing."""


class _Tuning(NamedTuple):
    stride: int
    """Positions read at once, for heads of up to 128."""
    share: int
    """The fewest positions that are worth a program."""
    warps: int
    stages: int


# The first two were chosen by timing whole steps on an H200.
_SMALL_DECODE = _Tuning(128, 128, 8, 2)
_LARGE_DECODE = _Tuning(64, 128, 4, 2)
_PREFILL = _Tuning(64, 256, 4, 3)


@triton.jit
def _attend(
    queries, keys, values, output, tiles, tables, sinks, parts, arrivals,
    row_stride, head_stride, scale, softcap, window,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    WIDE_KEY: tl.constexpr, WIDE_VALUE: tl.constexpr, QUERIES: tl.constexpr,
    STRIDE: tl.constexpr, SHARE: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, CAPPED: tl.constexpr,
):  # fmt: skip
    tile, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, size = tl.load(tiles + 4 * tile), tl.load(tiles + 4 * tile + 1)
    position, table = tl.load(tiles + 4 * tile + 2), tl.load(tiles + 4 * tile + 3)
    end = position + size
    low = tl.maximum(position - window + 1, 0) // STRIDE * STRIDE
    share = tl.maximum(tl.cdiv(end - low, SPLITS * STRIDE) * STRIDE, SHARE)
    splits = tl.maximum(tl.cdiv(end - low, share), 1)
    if (size == 0) | (split >= splits):
        return

    lanes, key_dims, value_dims = (
        tl.arange(0, QUERIES),
        tl.arange(0, WIDE_KEY),
        tl.arange(0, WIDE_VALUE),
    )
    offsets, heads = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    live = (offsets < size)[:, None]
    in_key, in_value = (key_dims < KEY)[None, :], (value_dims < VALUE)[None, :]
    at = (row + offsets) * row_stride + heads * head_stride
    query = tl.load(queries + at[:, None] + key_dims[None, :], live & in_key, 0.0)

    peak = tl.full([QUERIES], _NONE, tl.float32)
    mass = tl.zeros([QUERIES], tl.float32)
    mixed = tl.zeros([QUERIES, WIDE_VALUE], tl.float32)
    for start in range(low + split * share, tl.minimum(low + (split + 1) * share, end), STRIDE):
        places = start + tl.arange(0, STRIDE)
        written = places < end
        blocks = tl.load(tables + table + places // BLOCK, written, 0).to(tl.int64)
        slots = ((blocks * BLOCK + places % BLOCK) * KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + slots * KEY + key_dims[None, :], written[:, None] & in_key, 0.0)
        value = tl.load(
            values + slots * VALUE + value_dims[None, :], written[:, None] & in_value, 0.0
        )
        scores = tl.dot(query, tl.trans(key)) * scale
        if CAPPED:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)
        behind = (position + offsets)[:, None] - places[None, :]
        scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass = mass * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(value.dtype), value, mixed * fade[:, None])
        peak = higher

    if SPLITS > 1 and splits > 1:
        # A part is a row of values, and then its peak and its mass.
        team = tile * KV_HEADS + kv_head
        part_size = QUERIES * (WIDE_VALUE + 4)
        first = parts + team * SPLITS * part_size + lanes * (WIDE_VALUE + 4)
        own = first + split * part_size
        tl.store(own[:, None] + value_dims[None, :], mixed, live)
        tl.store(own + WIDE_VALUE, peak)
        tl.store(own + WIDE_VALUE + 1, mass)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + team, 1) < splits - 1:
            return
        tl.store(arrivals + team, 0)
        peak, mass, mixed = tl.full([QUERIES], _NONE, tl.float32), 0 * mass, 0 * mixed
        for base in range(0, splits, 4):
            for offset in tl.static_range(4):  # Unrolled, so that the loads overlap.
                part, made = first + (base + offset) * part_size, base + offset < splits
                its_peak = tl.load(part + WIDE_VALUE, made, _NONE, cache_modifier=".cg")
                its_mass = tl.load(part + WIDE_VALUE + 1, made, 0.0, cache_modifier=".cg")
                its_mix = tl.load(
                    part[:, None] + value_dims[None, :], live & made, 0.0, cache_modifier=".cg"
                )
                higher = tl.maximum(peak, its_peak)
                fade, weight = tl.exp(peak - higher), tl.exp(its_peak - higher)
                mass = mass * fade + its_mass * weight
                mixed = mixed * fade[:, None] + its_mix * weight[:, None]
                peak = higher

    if sinks is not None:
        mass += tl.exp(tl.load(sinks + heads).to(tl.float32) - peak)
    mixed /= tl.maximum(mass, 1e-30)[:, None]
    at = ((row + offsets) * KV_HEADS * GROUP + heads) * VALUE
    tl.store(output + at[:, None] + value_dims[None, :], mixed, live & in_value)


def tile_size(rows: int, group: int) -> int:
    """Rows in a tile: few where most sequences bring one, and many where there are prompts."""
    return max((16 if rows <= 128 else 64) // group, 1)


def _tuning_for(rows: int) -> _Tuning:
    if rows <= 8:
        return _SMALL_DECODE
    return _LARGE_DECODE if rows <= 128 else _PREFILL


def _wide(size: int) -> int:
    """Triton's ranges are powers of two, and its products need at least 16."""
    return max(int(triton.next_power_of_2(size)), 16)


@torch.library.custom_op("lastword::attend", mutates_args=())
def _launch(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    tiles: Tensor,
    tables: Tensor,
    sinks: Tensor | None,
    arrivals: Tensor,
    scale: float,
    softcap: float,
    window: int,
    widest_group: int,
) -> Tensor:
    query = query if query.stride(2) == 1 else query.contiguous()
    (rows, heads, key_size), (_, kv_heads, value_size) = query.shape, values.shape
    group, teams = heads // kv_heads, len(tiles) * kv_heads
    queries = _wide(tile_size(rows, widest_group) * group)
    splits = min(max(PROGRAMS // teams, 1), _MAX_SPLITS)
    output = query.new_empty(rows, heads, value_size)
    parts = query.new_empty(teams * splits, queries, _wide(value_size) + 4, dtype=torch.float32)
    tuning = _tuning_for(rows)
    stride = tuning.stride if _wide(key_size) <= 128 else 32
    _attend[len(tiles), kv_heads, splits](
        query, keys, values, output, tiles, tables, sinks, parts, arrivals,
        query.stride(0), query.stride(1), scale, softcap, window or 2**30,
        kv_heads, group, key_size, value_size, _wide(key_size), _wide(value_size), queries,
        stride, tuning.share, BLOCK, splits, bool(softcap),
        num_warps=tuning.warps, num_stages=tuning.stages,
    )  # fmt: skip
    return output


@_launch.register_fake
def _output_shape(query: Tensor, keys: Tensor, values: Tensor, *_: object) -> Tensor:
    return query.new_empty(*query.shape[:2], values.shape[2])


@dataclass
class KernelPaging(Paging):
    """Its `tiles` are a tensor. One that ends at position 0 is padding, and gives zeros."""

    arrivals: Tensor
    """`PROGRAMS` counters, which each launch leaves at zero."""
    widest_group: int

    def attend(
        self, query: Tensor, pages: Pages, scale: float, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        tensors = query, pages.keys, pages.values, self.tiles, self.tables, sinks, self.arrivals
        return _launch(*tensors, scale, softcap, pages.window, self.widest_group)
