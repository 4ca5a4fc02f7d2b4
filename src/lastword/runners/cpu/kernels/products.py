"""Quantising rows, and multiplying them by weights."""

import numpy as np

from lastword.runners.cpu.kernels.language import Floats, external, floats, int8s, int32s, kernel
from lastword.runners.cpu.kernels.vectors import (
    largest,
    magnitude,
    maximum,
    pair_sums,
    store_bytes,
    store_shorts,
)
from lastword.runners.cpu.layout import (
    BYTE_LIMIT,
    GROUP,
    KEYS,
    LANES,
    LINE,
    OFFSET_BIAS,
    PAIR_LIMIT,
    ROW_HALF_OFFSET,
    ROW_OFFSET,
    ROW_SCALE,
    ROW_SUM,
    SHORT_LIMIT,
    WEIGHTS,
)
from lastword.runners.cpu.operations import Matrix
from lastword.runners.cpu.pointers import ByteGroups, FloatPointer, ShortGroups

BYTE_GROUP = WEIGHTS.row_group
SHORT_GROUP = KEYS.row_group
PAIR_WEIGHT = np.float32(BYTE_LIMIT / (PAIR_LIMIT - 0.1))
"""Rounding adds at most 1 to a pair's sum, so one just under the limit cannot end up over it."""
TINY = np.float32(1e-30)
PREFETCH_DISTANCE = 4096

tile_rows = external("tile_rows", 0)
tile_limits_pairs = external("tile_limits_pairs", 0)
tile_matrix = external("tile_matrix", 11)


@kernel
def quantize_bytes(group: ByteGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as an 8-bit row group."""
    target, peaks = int8s(group), maximum(magnitude(low), magnitude(high))
    if tile_limits_pairs():
        peaks = maximum(peaks, magnitude(pair_sums(low, high)) * PAIR_WEIGHT)
    peak = max(largest(peaks), TINY)
    factor, scale = np.float32(BYTE_LIMIT) / peak, peak * np.float32(1 / BYTE_LIMIT)
    sums = store_bytes(target, low * factor, high * factor)
    first_half = np.int16(sums)
    summed = (sums - first_half) >> 16
    floats(target + GROUP)[ROW_SCALE] = scale
    int32s(target + GROUP)[ROW_OFFSET] = -OFFSET_BIAS * summed
    floats(target + GROUP)[ROW_SUM] = np.float32(-summed) * scale
    int32s(target + GROUP)[ROW_HALF_OFFSET] = -OFFSET_BIAS * first_half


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
    encoding, groups, size = matrix.encoding, matrix.groups, matrix.panel_bytes
    panel = matrix.panels.address + index * size
    tiles = (rows + tile_rows() - 1) // tile_rows()
    # Several tiles share out the fetching of the next panel, so that memory is never idle.
    ahead = panel + (PREFETCH_DISTANCE if tiles == 1 else size)
    lines = (size // groups // LINE + tiles - 1) // tiles
    advance = size // tiles
    short, taller = divmod(rows, tiles)
    source, width = inputs.address, groups * BYTE_GROUP
    target, stride = outputs.address, output_width * 4
    for tile in range(tiles):
        height = short + (tile < taller)
        tile_matrix(
            encoding, height, source, width, panel, groups, target, stride, add, ahead, lines
        )
        source += height * width
        target += height * stride
        ahead += advance
