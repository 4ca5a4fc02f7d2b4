"""Causal attention over the KV cache's blocks, with a running softmax.

A task takes a bundle of queries through the positions a span at a time: it scores the keys, turns
the scores into weights, and mixes the values. Each stage prefetches for the one after it.

Spans end at fixed positions, and a position that a query cannot see adds exactly zero. So a query's
result does not depend on its bundle. Blocks behind every query's window are never read.
"""

from typing import NamedTuple

import numpy as np

from lastword.runners.cpu.kernels.language import (
    byte_groups,
    external,
    floats,
    int8s,
    int64s,
    kernel,
    task,
)
from lastword.runners.cpu.kernels.products import (
    BYTE_GROUP,
    SHORT_GROUP,
    quantize_bytes,
    tile_rows,
)
from lastword.runners.cpu.kernels.rotation import KEY_GROUP, VALUE_GROUP, keys_at
from lastword.runners.cpu.kernels.vectors import (
    INFINITY,
    TINY,
    exp2,
    fill,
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
    times_sigmoid,
    total,
)
from lastword.runners.cpu.layout import (
    BLOCK,
    BYTE_LIMIT,
    COLUMNS,
    GROUP,
    LANES,
    LINE,
    OUTPUTS_AT,
    PANELS_AT,
    PEAKS_AT,
    SCALES_AT,
    SCORE_ROW,
    SPAN,
    SPAN_BLOCKS,
    TALLY,
    VALUES_AT,
    WEIGHTS_AT,
)
from lastword.runners.cpu.operations import Attend
from lastword.runners.cpu.pointers import ByteGroups, BytePointer, FloatPointer

tile_keys = external("tile_keys", 10)
tile_values = external("tile_values", 10)


class Bundle(NamedTuple):
    kv_head: int
    first: int
    queries: int
    sharing: int
    """Queries in each row."""
    last_row: int
    scratch: BytePointer


@kernel
def _output(op: Attend, bundle: Bundle, query: int) -> FloatPointer:
    """A query's running output, which its tally follows."""
    return floats(bundle.scratch + OUTPUTS_AT) + query * (op.heads.size + TALLY)


@kernel
def _first_seen(op: Attend, row: int) -> int:
    if op.first_positions:
        return op.first_positions[row]
    return max(op.positions[row] + 1 - op.window, 0) if op.window else 0


@kernel
def _begin(op: Attend, bundle: Bundle) -> None:
    """A sink is a score that comes before all others, and has no value."""
    for query in range(bundle.queries):
        output = _output(op, bundle, query)
        tally = output + op.heads.size
        fill(output, op.heads.size + TALLY, 0.0)
        store(tally, 0, splat(-INFINITY))
        if op.sinks:
            head = bundle.kv_head * bundle.sharing + (bundle.first + query) % bundle.sharing
            store(tally, 0, splat(op.sinks[head]))
            tally[LANES] = 1


@kernel
def _score(op: Attend, bundle: Bundle, start: int, blocks: int) -> None:
    """Multiply the queries by a span's keys, and note where its values are."""
    groups, tall = op.heads.size // GROUP, tile_rows()
    first = bundle.kv_head * op.heads.max_rows * bundle.sharing + bundle.first
    queries = op.queries + first * groups
    for block in range(blocks):
        keys = keys_at(op.cache, bundle.last_row, start + block * BLOCK, bundle.kv_head)
        values = keys + groups * KEY_GROUP
        int64s(bundle.scratch + VALUES_AT)[block] = values.address
        for offset in range(0, groups * VALUE_GROUP + BLOCK * 4, LINE):
            prefetch(values + offset)
        later = start + min(block + 2, blocks - 1) * BLOCK
        ahead = keys_at(op.cache, bundle.last_row, later, bundle.kv_head).address
        lines = KEY_GROUP // LINE if block + 2 < blocks else 1
        panel, width, stride = keys.address, groups * SHORT_GROUP, SCORE_ROW * 4
        for query in range(0, bundle.queries, tall):
            height, source = min(tall, bundle.queries - query), (queries + query * groups).address
            target = (floats(bundle.scratch) + query * SCORE_ROW + block * BLOCK).address
            tile_keys(height, source, width, groups, target, stride, 0, panel, ahead, lines)
            lines = 1


@kernel
def _fade(
    scores: FloatPointer, hidden: int, visible: int, width: int, output: FloatPointer, size: int
) -> None:
    """Hide what a query cannot see of a span, and rescale what it has for the new best score."""
    for i in range(max(visible, 0) // LANES * LANES, width, LANES):
        store(scores, i, keep_first(load(scores, i), visible - i, -INFINITY))
    for i in range(0, min(hidden, width), LANES):
        store(scores, i, keep_lanes(load(scores, i), -1 << min(hidden - i, LANES), -INFINITY))
    before = low = high = load(output, size)
    for i in range(0, width, BLOCK):
        low, high = maximum(low, load(scores, i)), maximum(high, load(scores, i + LANES))
    best = splat(largest(maximum(low, high)))
    fade = exp2(before - best)
    for i in range(0, size + TALLY, LANES):
        store(output, i, best if i == size else load(output, i) * fade)


@kernel
def _weigh(
    scores: FloatPointer,
    blocks: int,
    scales: FloatPointer,
    tally: FloatPointer,
    peaks: FloatPointer,
) -> None:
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
def _round(scores: FloatPointer, blocks: int, weights: ByteGroups) -> None:
    """Quantise the weights that `_weigh` left into an 8-bit row, with a group for each block."""
    store(scores, SPAN + LANES, splat(1.0) / load(scores, SPAN))
    for block in range(blocks):
        i, factor, target = block * BLOCK, scores[SPAN + LANES + block], int8s(weights + block)
        store_bytes(target, load(scores, i) * factor, load(scores, i + LANES) * factor)
        floats(target + GROUP)[0] = scores[SPAN + block]


@kernel
def _softmax(op: Attend, bundle: Bundle, start: int, blocks: int) -> None:
    size, scores, scratch = op.heads.size, floats(bundle.scratch), bundle.scratch
    scales, peaks = floats(scratch + SCALES_AT), floats(scratch + PEAKS_AT)
    written = op.positions[bundle.last_row] + 1 - start
    for i in range(0, blocks * BLOCK, LANES):  # Slots past the end hold others' leftovers.
        stored = floats(int64s(scratch + VALUES_AT)[i // BLOCK] + size // GROUP * VALUE_GROUP)
        store(scales, i, keep_first(load(stored, i % BLOCK), written - i, 0.0))
    for query in range(bundle.queries):
        row = (bundle.first + query) // bundle.sharing
        hidden, visible = _first_seen(op, row) - start, op.positions[row] + 1 - start
        output = _output(op, bundle, query)
        _fade(scores + query * SCORE_ROW, hidden, visible, blocks * BLOCK, output, size)
    for query in range(bundle.queries):
        _weigh(scores + query * SCORE_ROW, blocks, scales, _output(op, bundle, query) + size, peaks)
    for query in range(bundle.queries):
        weights = byte_groups(scratch + WEIGHTS_AT) + query * SPAN_BLOCKS
        _round(scores + query * SCORE_ROW, blocks, weights)


@kernel
def _earliest(op: Attend, row: int) -> int:
    """The start of the first block that a row can see."""
    return _first_seen(op, row) // BLOCK * BLOCK


@kernel
def _mix(op: Attend, bundle: Bundle, blocks: int, next_row: int, next_start: int) -> None:
    """Add a span's weighted values to the outputs, while the next span's first keys come in."""
    groups, tall, panels = op.heads.size // GROUP, tile_rows(), int64s(bundle.scratch + PANELS_AT)
    width, stride = SPAN_BLOCKS * BYTE_GROUP, (op.heads.size + TALLY) * 4
    for part in range(groups):
        for block in range(blocks):
            panels[block] = int64s(bundle.scratch + VALUES_AT)[block] + part * VALUE_GROUP
        later = min(next_start + part * BLOCK, op.positions[next_row])
        ahead = keys_at(op.cache, next_row, later, bundle.kv_head).address
        lines = groups * KEY_GROUP // LINE // blocks + 1 if part < 2 else 1
        for query in range(0, bundle.queries, tall):
            height = min(tall, bundle.queries - query)
            source = bundle.scratch.address + WEIGHTS_AT + query * width
            target = (_output(op, bundle, query) + part * COLUMNS).address
            tile_values(
                height, source, width, blocks, target, stride, 1, panels.address, ahead, lines
            )
            lines = 1


@kernel
def _finish(op: Attend, bundle: Bundle) -> None:
    size = op.heads.size
    for query in range(bundle.queries):
        output = _output(op, bundle, query)
        factor = np.float32(1.0) / total(load(output, size + LANES))
        row, member = divmod(bundle.first + query, bundle.sharing)
        head = bundle.kv_head * bundle.sharing + member
        target = op.target + (row * op.heads.query_count + head) * (size // GROUP)
        gates = op.gates + row * op.gates_width
        for i in range(0, size, GROUP):
            low, high = load(output, i) * factor, load(output, i + LANES) * factor
            if op.one_gate_per_head:
                low = times_sigmoid(low, splat(gates[head]))
                high = times_sigmoid(high, splat(gates[head]))
            elif op.gates:
                low = times_sigmoid(low, load(gates, head * size + i))
                high = times_sigmoid(high, load(gates, head * size + i + LANES))
            quantize_bytes(target + i // GROUP, low, high)


@task
def attend(op: Attend, index: int, rows: int, scratch: BytePointer) -> None:
    kv_head, number = divmod(index, op.bundle_count[0])
    first, count = op.bundles[2 * number], op.bundles[2 * number + 1]
    sharing = op.heads.query_count // op.heads.kv_count
    last_row = (first + count - 1) // sharing
    bundle = Bundle(kv_head, first, count, sharing, last_row, scratch)
    _begin(op, bundle)
    start, length = _earliest(op, first // sharing), op.positions[last_row] + 1
    while start < length:
        end = min(start // SPAN * SPAN + SPAN, length)
        blocks = (end - start + BLOCK - 1) // BLOCK
        _score(op, bundle, start, blocks)
        _softmax(op, bundle, start, blocks)
        next_row = last_row if end < length else min(last_row + 1, rows - 1)
        _mix(op, bundle, blocks, next_row, end if end < length else _earliest(op, next_row))
        start = end
    _finish(op, bundle)
