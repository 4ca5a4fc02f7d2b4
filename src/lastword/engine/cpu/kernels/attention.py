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
    int16s,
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
    load,
    magnitude,
    maximum,
    splat,
    store,
    store_shorts,
    total,
)
from lastword.engine.cpu.layout import (
    BLOCK,
    COLUMNS,
    GROUP,
    KEYS,
    LANES,
    LINE,
    QUERIES,
    SHORT_LIMIT,
    SPAN,
    VALUES,
)

KEY_GROUP = KEYS.panel_group
VALUE_GROUP = VALUES.panel_group
SCORE_ROW = SPAN * 4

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
    scale = largest(peaks) / SHORT_LIMIT
    for i in range(0, size, LANES):
        store_shorts(scratch + 2 * i, load(value, i) * (1.0 / scale))
    for part in range(size // COLUMNS):
        # Two positions share each int32, and another thread may be writing the other half.
        pairs = int16s(values + part * VALUE_GROUP + slot // 2 * COLUMNS * 4 + slot % 2 * 2)
        for column in range(COLUMNS):
            pairs[2 * column] = int16s(scratch)[part * COLUMNS + column]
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
def _soften(scores: int, visible: int, width: int, state: int, size: int) -> None:
    """Turn a query's scores in one span into weights, and rescale what it has gathered so far.

    `state` holds its running output, then a vector with its best score, then its sum of weights.
    """
    for i in range(max(visible, 0) // LANES * LANES, width, LANES):
        store(scores, i, keep_first(load(scores, i), visible - i, -INFINITY))
    before = best = load(state, size)
    for i in range(0, width, BLOCK):
        best = maximum(best, maximum(load(scores, i), load(scores, i + LANES)))
    best = splat(largest(best))
    fade = exp2(before - best)
    for i in range(0, size, LANES):
        store(state, i, load(state, i) * fade)
    summed = load(state, size + LANES) * fade
    for i in range(0, width, LANES):
        weight = exp2(load(scores, i) - best)
        store(scores, i, weight)
        summed += weight
    store(state, size, best)
    store(state, size + LANES, summed)


@kernel
def attend(plan: Plan, op: Operation, kv_head: int, bundle: int, scratch: int) -> None:
    """Attention for a bundle of neighbouring queries of one sequence.

    Spans start at fixed positions, and a position that a query cannot see adds exactly zero. So a
    query's result does not depend on its bundle.
    """
    first, count = int64s(plan.bundles)[2 * bundle], int64s(plan.bundles)[2 * bundle + 1]
    size, sharing = plan.head_size, plan.heads // plan.kv_heads
    groups = size // GROUP
    query_row, state_row = groups * SHORT_GROUP, (size + 2 * LANES) * 4
    queries = op.source + (kv_head * plan.row_capacity * sharing + first) * query_row
    table = int64s(plan.tables)[first // sharing]
    length = int64s(plan.positions)[(first + count - 1) // sharing] + 1
    scores, weights = scratch, scratch + QUERIES * SCORE_ROW
    states = weights + QUERIES * SCORE_ROW
    for q in range(count):
        for i in range(0, size + 2 * LANES, LANES):
            store(states + q * state_row, i, splat(-INFINITY if i == size else 0.0))

    tall = tile_rows()
    lines = KEY_GROUP // LINE if count <= 2 * tall else 1  # Many queries hide the wait anyway.
    for start in range(0, length, SPAN):
        blocks = (min(SPAN, length - start) + BLOCK - 1) // BLOCK
        for block in range(blocks):
            keys = _keys(plan, op, table, start + block * BLOCK, kv_head)
            ahead = _keys(plan, op, table, start + (block + 1) % blocks * BLOCK, kv_head)
            if block == blocks - 1:
                ahead += groups * KEY_GROUP
            for q in range(0, count, tall):
                source, target = queries + q * query_row, scores + q * SCORE_ROW + block * BLOCK * 4
                height = min(tall, count - q)
                tile_keys(
                    height, source, query_row, keys, groups, target, SCORE_ROW, 0, ahead, lines
                )
        for q in range(count):
            visible = int64s(plan.positions)[(first + q) // sharing] + 1 - start
            _soften(scores + q * SCORE_ROW, visible, blocks * BLOCK, states + q * state_row, size)
        for block in range(blocks):
            position = start + block * BLOCK
            values = _keys(plan, op, table, position, kv_head) + groups * KEY_GROUP
            ahead = _keys(plan, op, table, min(position + BLOCK, length - 1), kv_head)
            if block < blocks - 1:
                ahead += groups * KEY_GROUP
            # Slots past the end hold another sequence's leftovers.
            low = keep_first(load(values + groups * VALUE_GROUP, 0), length - position, 0.0)
            high = load(values + groups * VALUE_GROUP, LANES)
            high = keep_first(high, length - position - LANES, 0.0)
            for q in range(count):
                row = scores + q * SCORE_ROW + block * BLOCK * 4
                target = weights + q * SHORT_GROUP
                quantize_shorts(target, load(row, 0) * low, load(row, LANES) * high)
            for part in range(groups):
                panel, following = values + part * VALUE_GROUP, ahead + part * KEY_GROUP
                for q in range(0, count, tall):
                    source, height = weights + q * SHORT_GROUP, min(tall, count - q)
                    target = states + q * state_row + part * COLUMNS * 4
                    tile_values(
                        height,
                        source,
                        SHORT_GROUP,
                        panel,
                        1,
                        target,
                        state_row,
                        1,
                        following,
                        lines,
                    )

    for q in range(count):
        state = states + q * state_row
        factor = np.float32(1.0) / total(load(state, size + LANES))
        row, member = divmod(first + q, sharing)
        target = op.target + (row * plan.heads + kv_head * sharing + member) * groups * BYTE_GROUP
        for i in range(0, size, GROUP):
            quantize_bytes(target, load(state, i) * factor, load(state, i + LANES) * factor)
            target += BYTE_GROUP
