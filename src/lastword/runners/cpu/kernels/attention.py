"""Causal attention over the KV cache's blocks."""

import numpy as np

from lastword.runners.cpu.kernels.language import (
    Operation,
    Plan,
    external,
    floats,
    int64s,
    kernel,
)
from lastword.runners.cpu.kernels.products import (
    BYTE_GROUP,
    SHORT_GROUP,
    TINY,
    quantize_bytes,
    tile_rows,
)
from lastword.runners.cpu.kernels.rotation import KEY_GROUP, VALUE_GROUP, keys_at
from lastword.runners.cpu.kernels.vectors import (
    INFINITY,
    exp2,
    keep_first,
    keep_lanes,
    largest,
    largest_of_eight,
    load,
    maximum,
    prefetch,
    splat,
    store,
    store_bytes,
    total,
)
from lastword.runners.cpu.layout import (
    BLOCK,
    BYTE_LIMIT,
    COLUMNS,
    GROUP,
    LANES,
    LINE,
    QUERIES,
    ROWS,
    SPAN,
)

SCORE_ROW = (SPAN + 2 * LANES) * 4
"""A span's scores, then each block's scale and its inverse."""
SPAN_BLOCKS = SPAN // BLOCK
WEIGHT_ROW = SPAN_BLOCKS * BYTE_GROUP

tile_keys = external("tile_keys", 10)
tile_values = external("tile_values", 10)


@kernel
def _fade(scores: int, hidden: int, visible: int, width: int, state: int, size: int) -> None:
    """Hide what a query cannot see of a span, and rescale what it has gathered for the new best score.

    `state` holds its running output, then a vector with its best score, then its sum of weights.
    """
    for i in range(max(visible, 0) // LANES * LANES, width, LANES):
        store(scores, i, keep_first(load(scores, i), visible - i, -INFINITY))
    for i in range(0, min(hidden, width), LANES):
        store(scores, i, keep_lanes(load(scores, i), -1 << min(hidden - i, LANES), -INFINITY))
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
    """Quantise the weights that `_weigh` left into an 8-bit row, with a group for each block."""
    store(scores, SPAN + LANES, splat(1.0) / load(scores, SPAN))
    for block in range(blocks):
        i, factor = block * BLOCK, floats(scores)[SPAN + LANES + block]
        store_bytes(target, load(scores, i) * factor, load(scores, i + LANES) * factor)
        floats(target + GROUP)[0] = floats(scores)[SPAN + block]
        target += BYTE_GROUP


@kernel
def _upcoming(plan: Plan, op: Operation, kv_head: int, row: int, position: int, more: int) -> int:
    """The keys to prefetch: those `more` blocks after a position of a row's sequence.

    If the sequence ends before that position, they are counted from the start of the next row's.
    """
    if position > int64s(plan.positions)[row]:
        position, row = 0, min(row + 1, int64s(plan.epoch_at)[ROWS] - 1)
    position = min(position + more * BLOCK, int64s(plan.positions)[row])
    return keys_at(plan, op, int64s(plan.tables)[row], position, kv_head)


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

    earliest = max(int64s(plan.positions)[first // sharing] + 1 - op.window, 0) if op.window else 0
    for start in range(earliest // SPAN * SPAN, length, SPAN):
        blocks = (min(SPAN, length - start) + BLOCK - 1) // BLOCK
        for block in range(blocks):
            keys = keys_at(plan, op, table, start + block * BLOCK, kv_head)
            values = keys + groups * KEY_GROUP
            for part in range(groups):
                int64s(panels)[part * SPAN_BLOCKS + block] = values + part * VALUE_GROUP
            for offset in range(0, groups * VALUE_GROUP + BLOCK * 4, LINE):
                prefetch(values + offset)
            ahead = keys_at(plan, op, table, start + min(block + 2, blocks - 1) * BLOCK, kv_head)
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
            hidden = visible - op.window if op.window else 0
            _fade(
                scores + q * SCORE_ROW,
                hidden,
                visible,
                blocks * BLOCK,
                states + q * state_row,
                size,
            )
        for q in range(count):
            _weigh(scores + q * SCORE_ROW, blocks, scales, states + q * state_row + size * 4, peaks)
        for q in range(count):
            _round(scores + q * SCORE_ROW, blocks, weights + q * WEIGHT_ROW)
        for part in range(groups):
            ahead = _upcoming(plan, op, kv_head, last_row, start + SPAN, part)
            lines = groups * KEY_GROUP // LINE // blocks + 1 if part < 2 else 1
            panel = panels + part * SPAN_BLOCKS * 8
            for q in range(0, count, tall):
                source = weights + q * WEIGHT_ROW
                target = states + q * state_row + part * COLUMNS * 4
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
