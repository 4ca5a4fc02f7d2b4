"""Quantising rows, and multiplying them by weights."""

import math

import numpy as np

from lastword.runners.cpu.kernels.language import Floats, external, floats, int8s, int32s, kernel
from lastword.runners.cpu.kernels.subtotals import choose_steps, round_to_steps
from lastword.runners.cpu.kernels.vectors import (
    TINY,
    largest,
    load,
    magnitude,
    maximum,
    store_bytes,
    store_shorts,
)
from lastword.runners.cpu.layout import (
    BYTE_LIMIT,
    GROUP,
    KEYS,
    LANES,
    OFFSET_BIAS,
    ROW_HALF_OFFSET,
    ROW_OFFSET,
    ROW_SCALE,
    ROW_SUM,
    SHORT_LIMIT,
    SHORT_STACK,
    TALL_STACK,
    WEIGHTS,
)
from lastword.runners.cpu.operations import Matrix
from lastword.runners.cpu.pointers import ByteGroups, FloatPointer, ShortGroups

BYTE_GROUP = WEIGHTS.row_group
BYTE_PANEL_GROUP = WEIGHTS.panel_group
SHORT_GROUP = KEYS.row_group
SHORT_STACK_ROWS, TALL_STACK_ROWS = math.prod(SHORT_STACK), math.prod(TALL_STACK)
PREFETCH_DISTANCE = 4096

tile_rows = external("tile_rows", 0)
tile_has_stacks = external("tile_has_stacks", 0)
tile_has_subtotals = external("tile_has_subtotals", 0)
tile_matrix = external("tile_matrix", 13)


@kernel
def quantize_bytes(group: ByteGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as an 8-bit row group."""
    target = int8s(group)
    if tile_has_subtotals():
        choose_steps(target, low, high)
        round_to_steps(target, low, high)
        return
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor, scale = np.float32(BYTE_LIMIT) / peak, peak * np.float32(1 / BYTE_LIMIT)
    sums = store_bytes(target, low * factor, high * factor)
    first_half = np.int16(sums)
    summed = (sums - first_half) >> 16
    floats(target + GROUP)[ROW_SCALE] = scale
    int32s(target + GROUP)[ROW_OFFSET] = -OFFSET_BIAS * summed
    floats(target + GROUP)[ROW_SUM] = np.float32(-summed) * scale
    int32s(target + GROUP)[ROW_HALF_OFFSET] = -OFFSET_BIAS * first_half


@kernel
def quantize_many(
    target: ByteGroups, target_stride: int, source: FloatPointer, source_stride: int, count: int
) -> None:
    """`quantize_bytes` for groups at even distances."""
    if not tile_has_subtotals():
        for i in range(count):
            at = i * source_stride
            quantize_bytes(target + i * target_stride, load(source, at), load(source, at + LANES))
        return
    # In one loop, a group's chain of steps is too long for the processor to start on the next one's.
    for i in range(count):
        at = i * source_stride
        choose_steps(int8s(target + i * target_stride), load(source, at), load(source, at + LANES))
    for i in range(count):
        at = i * source_stride
        round_to_steps(
            int8s(target + i * target_stride), load(source, at), load(source, at + LANES)
        )


@kernel
def quantize_shorts(group: ShortGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as a 16-bit row group."""
    target = int8s(group)
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor = np.float32(SHORT_LIMIT) / peak
    store_shorts(target, low * factor)
    store_shorts(target + 2 * LANES, high * factor)
    floats(target + 2 * GROUP)[0] = peak * np.float32(1 / SHORT_LIMIT)


@kernel
def _next_rows(matrix: Matrix, rows: int) -> int:
    """Those of a stack, or else of a tile that shares the rows evenly with the tiles after it."""
    is_widened = matrix.group_bytes < BYTE_PANEL_GROUP
    if tile_has_stacks() and is_widened and rows >= TALL_STACK_ROWS:
        return TALL_STACK_ROWS
    if tile_has_stacks() and rows == SHORT_STACK_ROWS:
        return SHORT_STACK_ROWS
    tiles = (rows + tile_rows() - 1) // tile_rows()
    return (rows + tiles - 1) // tiles


@kernel
def multiply(
    matrix: Matrix,
    index: int,
    inputs: ByteGroups,
    rows: int,
    outputs: FloatPointer,
    output_width: int,
    add: bool,
) -> None:
    """All rows times one panel, while the weights that follow it come in from memory."""
    encoding, groups, start = matrix.encoding, matrix.groups, matrix.panels.address
    first, tiles = index * groups, (rows + tile_rows() - 1) // tile_rows()
    # Several tiles share out the fetching of the next panel, so that memory is never idle.
    ahead = first + (PREFETCH_DISTANCE // matrix.group_bytes + 1 if tiles == 1 else groups)
    shift = 0
    while 2 << shift <= tiles:
        shift += 1
    source, width = inputs.address, groups * BYTE_GROUP
    target, stride = outputs.address, output_width * 4
    while rows:
        height = _next_rows(matrix, rows)
        tile_matrix(
            encoding,
            height,
            source,
            width,
            groups,
            target,
            stride,
            add,
            start,
            matrix.all_groups,
            first,
            ahead,
            shift,
        )
        source += height * width
        target += height * stride
        ahead += (groups - 1 >> shift) + 1
        rows -= height
