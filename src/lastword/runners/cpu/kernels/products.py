"""Quantising rows, and multiplying them by weights."""

import numpy as np

from lastword.runners.cpu.kernels.language import Floats, external, floats, int8s, int32s, kernel
from lastword.runners.cpu.kernels.vectors import (
    largest,
    largest_by_subtotal,
    magnitude,
    maximum,
    nearest,
    pair_sums,
    splat,
    store_bytes,
    store_shorts,
    subtotal_word,
    subtotals,
    total,
)
from lastword.runners.cpu.layout import (
    BYTE_LIMIT,
    GROUP,
    KEYS,
    LANES,
    NARROW_BIAS,
    OFFSET_BIAS,
    ROW_HALF_OFFSET,
    ROW_NARROW_OFFSET,
    ROW_OFFSET,
    ROW_SCALE,
    ROW_STEPS,
    ROW_SUM,
    SHORT_LIMIT,
    STEP_LIMIT,
    SUBTOTAL_LIMIT,
    WEIGHTS,
)
from lastword.runners.cpu.operations import Matrix
from lastword.runners.cpu.pointers import ByteGroups, BytePointer, FloatPointer, ShortGroups

BYTE_GROUP = WEIGHTS.row_group
SHORT_GROUP = KEYS.row_group
SUBTOTAL_WEIGHT = np.float32(BYTE_LIMIT / (SUBTOTAL_LIMIT - 4))
"""Rounding adds at most 4 to the magnitudes of eight integers."""
TINY = np.float32(1e-30)
PREFETCH_DISTANCE = 4096

tile_rows = external("tile_rows", 0)
tile_stacked = external("tile_stacked", 0)
tile_has_subtotals = external("tile_has_subtotals", 0)
tile_matrix = external("tile_matrix", 13)


@kernel
def _peaks(half: Floats) -> Floats:
    """What must each become at most `BYTE_LIMIT`. Rounding then leaves a pair within its limit."""
    singles_and_pairs = maximum(magnitude(half), magnitude(pair_sums(half)))
    return maximum(singles_and_pairs, subtotals(magnitude(half)) * SUBTOTAL_WEIGHT)


@kernel
def _quantize_for_subtotals(target: BytePointer, low: Floats, high: Floats) -> None:
    """Within the limits that `tiles.x86.Avx2` relies on."""
    peaks = largest_by_subtotal(maximum(_peaks(low), _peaks(high)))
    peak = max(largest(peaks), TINY)
    steps = nearest(peaks * (np.float32(STEP_LIMIT - 1) / peak) + 1.0)  # Always rounded up.
    scale = peak * np.float32(1 / (BYTE_LIMIT * (STEP_LIMIT - 1)))
    units = steps * scale
    factors = splat(1.0) / units
    low, high = low * factors, high * factors
    store_bytes(target, low, high)
    first, second = subtotals(nearest(low)), subtotals(nearest(high))
    words = int32s(target + GROUP)
    floats(words)[ROW_SCALE] = scale
    floats(words)[ROW_SUM] = total((first + second) * units) * np.float32(-2 / LANES)
    words[ROW_STEPS] = subtotal_word(steps)
    words[ROW_HALF_OFFSET] = subtotal_word(first * -OFFSET_BIAS)
    words[ROW_OFFSET] = subtotal_word(second * -OFFSET_BIAS)
    words[ROW_NARROW_OFFSET] = subtotal_word((first + second) * -NARROW_BIAS)


@kernel
def quantize_bytes(group: ByteGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as an 8-bit row group."""
    target = int8s(group)
    if tile_has_subtotals():
        _quantize_for_subtotals(target, low, high)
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
def quantize_shorts(group: ShortGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as a 16-bit row group."""
    target = int8s(group)
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor = np.float32(SHORT_LIMIT) / peak
    store_shorts(target, low * factor)
    store_shorts(target + 2 * LANES, high * factor)
    floats(target + 2 * GROUP)[0] = peak * np.float32(1 / SHORT_LIMIT)


@kernel
def _next_height(rows: int) -> int:
    """As tall a stack as there are rows for, or else a tile that shares them evenly with the rest."""
    stacked = min(rows // tile_rows(), tile_stacked())
    if stacked > 1:
        return stacked * tile_rows()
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
        height = _next_height(rows)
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
