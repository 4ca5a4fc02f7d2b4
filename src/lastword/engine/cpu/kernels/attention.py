"""RoPE, the KV cache's writes, and causal attention over its blocks.

Queries are stored by KV head, then row, then head within the group. So the queries that read the
same keys are neighbours, and share each load.
"""

import numpy as np

from lastword.engine.cpu.kernels.language import (
    Operation,
    Plan,
    external,
    floats,
    int8s,
    int32s,
    int64s,
    kernel,
)
from lastword.engine.cpu.kernels.products import (
    BYTE_GROUP,
    SHORT_GROUP,
    TINY,
    quantize_bytes,
    quantize_shorts,
    tile_rows,
)
from lastword.engine.cpu.kernels.vectors import (
    INFINITY,
    exp2,
    keep_first,
    largest,
    largest_of_eight,
    load,
    magnitude,
    maximum,
    prefetch,
    splat,
    store,
    store_bytes,
    total,
)
from lastword.engine.cpu.layout import (
    BLOCK,
    BYTE_LIMIT,
    COLUMNS,
    GROUP,
    KEYS,
    LANES,
    LINE,
    QUERIES,
    ROWS,
    SPAN,
    VALUES,
)

KEY_GROUP = KEYS.panel_group
VALUE_GROUP = VALUES.panel_group
SCORE_ROW = (SPAN + 2 * LANES) * 4
"""A span's scores, then each block's scale and its inverse."""
SPAN_BLOCKS = SPAN // BLOCK
WEIGHT_ROW = SPAN_BLOCKS * BYTE_GROUP

tile_keys = external("tile_keys", 10)
tile_values = external("tile_values", 10)


@kernel
def _keys(plan: Plan, op: Operation, table: int, position: int, kv_head: int) -> int:
    """Where a head's keys start in the block that holds a position. Its values follow them."""
    block = int32s(table)[position // BLOCK]
    return op.cache + block * plan.block_bytes + kv_head * plan.head_bytes


@kernel
def _rotate_head(head: int, angles: int, size: int) -> None:
    half = size // 2
    for i in range(0, half, LANES):
        x, y = load(head, i), load(head, half + i)
        cos, sin = load(angles, i), load(angles, half + i)
        store(head, i, x * cos - y * sin)
        store(head, half + i, y * cos + x * sin)


@kernel
def _cache_key(key: int, size: int, keys: int, slot: int, scratch: int) -> None:
    for i in range(0, size, GROUP):
        quantize_shorts(scratch, load(key, i), load(key, i + LANES))
        for pair in range(GROUP // 2 + 1):  # The scale follows the pairs in both layouts.
            int32s(keys)[pair * COLUMNS + slot] = int32s(scratch)[pair]
        keys += KEY_GROUP


@kernel
def _cache_value(value: int, size: int, values: int, slot: int, scratch: int) -> None:
    peaks = splat(TINY)
    for i in range(0, size, LANES):
        peaks = maximum(peaks, magnitude(load(value, i)))
    scale = largest(peaks) / BYTE_LIMIT
    for part in range(size // COLUMNS):
        low, high = load(value, part * COLUMNS), load(value, part * COLUMNS + LANES)
        store_bytes(scratch, low * (1.0 / scale), high * (1.0 / scale))
        # Four positions share each int32, and other threads may be writing the other three.
        lanes = int8s(values + part * VALUE_GROUP + slot // 4 * COLUMNS * 4 + slot % 4)
        for column in range(COLUMNS):
            lanes[4 * column] = int8s(scratch)[column]
    floats(values + size // COLUMNS * VALUE_GROUP)[slot] = scale


@kernel
def rotate(plan: Plan, op: Operation, task: int, scratch: int) -> None:
    """Store one row's queries, key and value for one KV head."""
    row, kv_head = divmod(task, plan.kv_heads)
    size, sharing = plan.head_size, plan.heads // plan.kv_heads
    # A row of the source holds, for each KV head: its queries, its key, its value.
    head = op.source + task * (sharing + 2) * size * 4
    if op.weights:
        for index in range(sharing + 1):
            _rotate_head(head + index * size * 4, op.weights + row * size * 4, size)
    groups = size // GROUP
    target = op.target + (kv_head * plan.row_capacity + row) * sharing * groups * SHORT_GROUP
    for i in range(0, sharing * size, GROUP):
        low, high = load(head, i), load(head, i + LANES)
        quantize_shorts(target, low * plan.query_scale, high * plan.query_scale)
        target += SHORT_GROUP
    position = int64s(plan.positions)[row]
    keys = _keys(plan, op, int64s(plan.tables)[row], position, kv_head)
    key = head + sharing * size * 4
    _cache_key(key, size, keys, position % BLOCK, scratch)
    _cache_value(key + size * 4, size, keys + groups * KEY_GROUP, position % BLOCK, scratch)


@kernel
def _fade(scores: int, visible: int, width: int, state: int, size: int) -> None:
    """Hide what a query cannot see of a span, and rescale what it has gathered for the new best score.

    `state` holds its running output, then a vector with its best score, then its sum of weights.
    """
    for i in range(max(visible, 0) // LANES * LANES, width, LANES):
        store(scores, i, keep_first(load(scores, i), visible - i, -INFINITY))
    before = low = high = load(state, size)
    for i in range(0, width, BLOCK):
        low, high = maximum(low, load(scores, i)), maximum(high, load(scores, i + LANES))
    best = splat(largest(maximum(low, high)))
    fade = exp2(before - best)
    for i in range(0, size + 2 * LANES, LANES):
        store(state, i, best if i == size else load(state, i) * fade)


@kernel
def _weigh(scores: int, blocks: int, scales: int, tally: int, peaks: int) -> None:
    """Turn a query's scores into weights times value scales, and note each block's largest."""
    best, summed = load(tally, 0), load(tally, LANES)
    for block in range(blocks):
        i = block * BLOCK
        low, high = exp2(load(scores, i) - best), exp2(load(scores, i + LANES) - best)
        summed += low + high
        low, high = low * load(scales, i), high * load(scales, i + LANES)
        store(scores, i, low)
        store(scores, i + LANES, high)
        store(peaks, block * LANES, maximum(low, high))
    store(tally, LANES, summed)
    store(scores, SPAN, maximum(largest_of_eight(peaks), splat(TINY)) * (1 / BYTE_LIMIT))


@kernel
def _round(scores: int, blocks: int, target: int) -> None:
    """Write those as a row, with a group for each block."""
    store(scores, SPAN + LANES, splat(1.0) / load(scores, SPAN))
    for block in range(blocks):
        i, factor = block * BLOCK, floats(scores)[SPAN + LANES + block]
        store_bytes(target, load(scores, i) * factor, load(scores, i + LANES) * factor)
        floats(target + GROUP)[0] = floats(scores)[SPAN + block]
        target += BYTE_GROUP


@kernel
def _upcoming(plan: Plan, op: Operation, kv_head: int, row: int, position: int, more: int) -> int:
    """The keys `more` blocks into a row's span at a position; past its end, into the next row's."""
    if position > int64s(plan.positions)[row]:
        position, row = 0, min(row + 1, int64s(plan.epoch_at)[ROWS] - 1)
    position = min(position + more * BLOCK, int64s(plan.positions)[row])
    return _keys(plan, op, int64s(plan.tables)[row], position, kv_head)


@kernel
def attend(plan: Plan, op: Operation, kv_head: int, bundle: int, scratch: int) -> None:
    """Attention for a bundle of neighbouring queries of one sequence.

    Spans start at fixed positions, and a position that a query cannot see adds exactly zero. So a
    query's result does not depend on its bundle. Each stage prefetches for the one after it.
    """
    first, count = int64s(plan.bundles)[2 * bundle], int64s(plan.bundles)[2 * bundle + 1]
    size, sharing, tall = plan.head_size, plan.heads // plan.kv_heads, tile_rows()
    groups = size // GROUP
    query_row, state_row = groups * SHORT_GROUP, (size + 2 * LANES) * 4
    queries = op.source + (kv_head * plan.row_capacity * sharing + first) * query_row
    table = int64s(plan.tables)[first // sharing]
    last_row = (first + count - 1) // sharing
    length = int64s(plan.positions)[last_row] + 1
    scores = scratch
    weights = scores + QUERIES * SCORE_ROW
    states = weights + QUERIES * WEIGHT_ROW
    scales = states + QUERIES * state_row
    peaks = scales + SPAN * 4
    panels = peaks + SPAN_BLOCKS * LANES * 4
    for q in range(count):
        for i in range(0, size + 2 * LANES, LANES):
            store(states + q * state_row, i, splat(-INFINITY if i == size else 0.0))

    for start in range(0, length, SPAN):
        blocks = (min(SPAN, length - start) + BLOCK - 1) // BLOCK
        for block in range(blocks):
            keys = _keys(plan, op, table, start + block * BLOCK, kv_head)
            values = keys + groups * KEY_GROUP
            for part in range(groups):
                int64s(panels)[part * SPAN_BLOCKS + block] = values + part * VALUE_GROUP
            for offset in range(0, groups * VALUE_GROUP + BLOCK * 4, LINE):
                prefetch(values + offset)
            ahead = _keys(plan, op, table, start + min(block + 2, blocks - 1) * BLOCK, kv_head)
            lines = KEY_GROUP // LINE if block + 2 < blocks else 1
            for q in range(0, count, tall):
                source, target = queries + q * query_row, scores + q * SCORE_ROW + block * BLOCK * 4
                height = min(tall, count - q)
                tile_keys(
                    height, source, query_row, keys, groups, target, SCORE_ROW, 0, ahead, lines
                )
                lines = 1
        for i in range(0, blocks * BLOCK, LANES):  # Slots past the end hold others' leftovers.
            stored = int64s(panels)[i // BLOCK] + groups * VALUE_GROUP
            store(scales, i, keep_first(load(stored, i % BLOCK), length - start - i, 0.0))
        for q in range(count):
            visible = int64s(plan.positions)[(first + q) // sharing] + 1 - start
            _fade(scores + q * SCORE_ROW, visible, blocks * BLOCK, states + q * state_row, size)
        for q in range(count):
            _weigh(scores + q * SCORE_ROW, blocks, scales, states + q * state_row + size * 4, peaks)
        for q in range(count):
            _round(scores + q * SCORE_ROW, blocks, weights + q * WEIGHT_ROW)
        for part in range(groups):
            ahead = _upcoming(plan, op, kv_head, last_row, start + SPAN, part)
            lines = groups * KEY_GROUP // LINE // blocks + 1 if part < 2 else 1
            panel = panels + part * SPAN_BLOCKS * 8
            for q in range(0, count, tall):
                source, target = (
                    weights + q * WEIGHT_ROW,
                    states + q * state_row + part * COLUMNS * 4,
                )
                height = min(tall, count - q)
                tile_values(
                    height, source, WEIGHT_ROW, panel, blocks, target, state_row, 1, ahead, lines
                )
                lines = 1

    for q in range(count):
        state = states + q * state_row
        factor = np.float32(1.0) / total(load(state, size + LANES))
        row, member = divmod(first + q, sharing)
        target = op.target + (row * plan.heads + kv_head * sharing + member) * groups * BYTE_GROUP
        for i in range(0, size, GROUP):
            quantize_bytes(target, load(state, i) * factor, load(state, i + LANES) * factor)
            target += BYTE_GROUP
