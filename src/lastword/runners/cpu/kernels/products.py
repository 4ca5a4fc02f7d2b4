"""Quantising rows, and multiplying them by weights."""

import math

import numpy as np

from lastword.runners.cpu.kernels.language import (
    Floats,
    Operation,
    Plan,
    external,
    floats,
    int32s,
    kernel,
)
from lastword.runners.cpu.kernels.vectors import (
    LOG2_E,
    exp2,
    fma,
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    store_bytes,
    store_shorts,
    total,
    zero_below,
)
from lastword.runners.cpu.layout import (
    BYTE_LIMIT,
    COLUMNS,
    GROUP,
    KEYS,
    LANES,
    LINE,
    NIBBLES,
    SHORT_LIMIT,
    WEIGHTS,
)

BYTE_GROUP = WEIGHTS.row_group
SHORT_GROUP = KEYS.row_group
WEIGHT_GROUP = WEIGHTS.panel_group
NIBBLE_GROUP = NIBBLES.panel_group
GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
TINY = np.float32(1e-30)
PREFETCH_DISTANCE = 4096

tile_rows = external("tile_rows", 0)
tile_weights = external("tile_weights", 10)
tile_nibbles = external("tile_nibbles", 10)


@kernel
def quantize_bytes(target: int, low: Floats, high: Floats) -> None:
    """Write 32 floats as an 8-bit row group."""
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor = np.float32(BYTE_LIMIT) / peak
    summed = store_bytes(target, low * factor, high * factor)
    floats(target + GROUP)[0] = peak * np.float32(1 / BYTE_LIMIT)
    int32s(target + GROUP)[1] = -128 * summed
    floats(target + GROUP)[2] = np.float32(-summed) * floats(target + GROUP)[0]


@kernel
def quantize_shorts(target: int, low: Floats, high: Floats) -> None:
    """Write 32 floats as a 16-bit row group."""
    peak = max(largest(maximum(magnitude(low), magnitude(high))), TINY)
    factor = np.float32(SHORT_LIMIT) / peak
    store_shorts(target, low * factor)
    store_shorts(target + 2 * LANES, high * factor)
    floats(target + 2 * GROUP)[0] = peak * np.float32(1 / SHORT_LIMIT)


@kernel
def inverse_rms(source: int, size: int, unpadded_size: int, epsilon: float) -> float:
    low = high = splat(0.0)
    for i in range(0, size, GROUP):
        low = fma(load(source, i), load(source, i), low)
        high = fma(load(source, i + LANES), load(source, i + LANES), high)
    return 1.0 / math.sqrt(total(low + high) / unpadded_size + epsilon)


@kernel
def add_normalized(plan: Plan, op: Operation, row: int) -> None:
    source, target = op.source + row * op.inputs * 4, op.target + row * op.inputs * 4
    factor = inverse_rms(source, op.inputs, plan.hidden_size, plan.epsilon)
    for i in range(0, op.inputs, LANES):
        store(target, i, fma(load(source, i) * factor, load(op.weights, i), load(target, i)))


@kernel
def normalize(plan: Plan, op: Operation, row: int) -> None:
    source = op.source + row * op.inputs * 4
    target = op.target + row * (op.inputs // GROUP) * BYTE_GROUP
    factor = inverse_rms(source, op.inputs, plan.hidden_size, plan.epsilon)
    for i in range(0, op.inputs, GROUP):
        low = load(source, i) * factor * load(op.weights, i)
        high = load(source, i + LANES) * factor * load(op.weights, i + LANES)
        quantize_bytes(target, low, high)
        target += BYTE_GROUP


@kernel
def panel_bytes(op: Operation) -> int:
    return op.inputs // GROUP * (WEIGHT_GROUP if op.bits == 8 else NIBBLE_GROUP)


@kernel
def multiply(op: Operation, index: int, rows: int, target: int, stride: int, add: bool) -> None:
    """All rows times one panel, while the weights that follow it come in from memory."""
    groups, size = op.inputs // GROUP, panel_bytes(op)
    panel = op.weights + index * size
    tiles = (rows + tile_rows() - 1) // tile_rows()
    # Several tiles share out the fetching of the next panel, so that memory is never idle.
    ahead = panel + (PREFETCH_DISTANCE if tiles == 1 else size)
    lines = (size // groups // LINE + tiles - 1) // tiles
    advance = size // tiles
    short, taller = divmod(rows, tiles)
    source, width = op.source, groups * BYTE_GROUP
    for tile in range(tiles):
        height = short + (tile < taller)
        if op.bits == 8:
            tile_weights(height, source, width, panel, groups, target, stride, add, ahead, lines)
        else:
            tile_nibbles(height, source, width, panel, groups, target, stride, add, ahead, lines)
        source += height * width
        target += height * stride
        ahead += advance


@kernel
def project(op: Operation, index: int, rows: int, add: bool) -> None:
    multiply(op, index, rows, op.target + index * COLUMNS * 4, op.stride, add)


@kernel
def _activate(x: Floats, gelu: int) -> Floats:
    """SiLU, or GELU's tanh form. Each is x times the sigmoid of something with the sign of x."""
    inner = x * fma(x * 0.044715, x, splat(1.0)) * GELU_SLOPE if gelu else x
    small = exp2(magnitude(inner) * -LOG2_E)
    return x * maximum(small, zero_below(splat(1.0), x, 0.0)) / (small + 1.0)


@kernel
def gate(op: Operation, index: int, rows: int, scratch: int) -> None:
    """One group of activation(gate) * up, for all rows."""
    stride = 2 * COLUMNS * 4
    multiply(op, 2 * index, rows, scratch, stride, False)
    multiply(op, 2 * index + 1, rows, scratch + COLUMNS * 4, stride, False)
    for row in range(rows):
        pair = scratch + row * stride
        low = _activate(load(pair, 0), op.gelu) * load(pair, COLUMNS)
        high = _activate(load(pair, LANES), op.gelu) * load(pair, COLUMNS + LANES)
        quantize_bytes(op.target + (row * (op.outputs // GROUP) + index) * BYTE_GROUP, low, high)
