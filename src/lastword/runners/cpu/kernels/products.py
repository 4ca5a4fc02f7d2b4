"""Quantising rows, and multiplying them by weights."""

import numpy as np

from lastword.runners.cpu.kernels.language import Floats, external, floats, int8s, int32s, kernel
from lastword.runners.cpu.kernels.vectors import (
    largest,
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
    LINE,
    NIBBLES,
    SHORT_LIMIT,
    WEIGHTS,
)
from lastword.runners.cpu.operations import Matrix
from lastword.runners.cpu.pointers import ByteGroups, FloatPointer, ShortGroups

BYTE_GROUP = WEIGHTS.row_group
SHORT_GROUP = KEYS.row_group
WEIGHT_GROUP = WEIGHTS.panel_group
NIBBLE_GROUP = NIBBLES.panel_group
TINY = np.float32(1e-30)
PREFETCH_DISTANCE = 4096

tile_rows = external("tile_rows", 0)
tile_weights = external("tile_weights", 10)
tile_nibbles = external("tile_nibbles", 10)


@kernel
def quantize_bytes(group: ByteGroups, low: Floats, high: Floats) -> None:
    """Write 32 floats as an 8-bit row group."""
    target = int8s(group)
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor = np.float32(BYTE_LIMIT) / peak
    summed = store_bytes(target, low * factor, high * factor)
    floats(target + GROUP)[0] = peak * np.float32(1 / BYTE_LIMIT)
    int32s(target + GROUP)[1] = -128 * summed
    floats(target + GROUP)[2] = np.float32(-summed) * floats(target + GROUP)[0]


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
    groups = matrix.groups
    size = groups * (WEIGHT_GROUP if matrix.bits == 8 else NIBBLE_GROUP)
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
        if matrix.bits == 8:
            tile_weights(height, source, width, panel, groups, target, stride, add, ahead, lines)
        else:
            tile_nibbles(height, source, width, panel, groups, target, stride, add, ahead, lines)
        source += height * width
        target += height * stride
        ahead += advance
