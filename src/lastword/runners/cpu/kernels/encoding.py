"""The operations that only encoders need: LayerNorm, and products over a slice of a long step."""

import math

import numpy as np

from lastword.runners.cpu.kernels.language import kernel, task
from lastword.runners.cpu.kernels.panels import expand_panel, expanded_groups, project_panel
from lastword.runners.cpu.kernels.products import quantize_bytes
from lastword.runners.cpu.kernels.vectors import fma, load, splat, store, total
from lastword.runners.cpu.layout import COLUMNS, GROUP, LANES, SLICE_ROWS
from lastword.runners.cpu.operations import ExpandSlices, LayerNormalize, Norm, ProjectSlices
from lastword.runners.cpu.pointers import BytePointer, FloatPointer


@kernel
def _mean(source: FloatPointer, norm: Norm) -> float:
    summed = splat(0.0)
    for i in range(0, norm.size, GROUP):
        summed += load(source, i) + load(source, i + LANES)
    return total(summed) / norm.unpadded_size


@kernel
def _inverse_deviation(source: FloatPointer, norm: Norm, mean: float) -> float:
    """The padding is zero, so each of its places adds the square of the mean, which is taken off."""
    lows = highs = splat(0.0)
    for i in range(0, norm.size, GROUP):
        low, high = load(source, i) - mean, load(source, i + LANES) - mean
        lows, highs = fma(low, low, lows), fma(high, high, highs)
    squares = total(lows + highs) - np.float32(norm.size - norm.unpadded_size) * mean * mean
    return 1.0 / math.sqrt(max(squares, 0.0) / norm.unpadded_size + norm.epsilon)


@task
def layer_normalize(op: LayerNormalize, row: int, rows: int, scratch: BytePointer) -> None:
    size, gains = op.norm.size, op.norm.gains
    source, target = op.source + row * size, op.target + row * (size // GROUP)
    mean = _mean(source, op.norm)
    factor = _inverse_deviation(source, op.norm, mean)
    for i in range(0, size, GROUP):
        low = (load(source, i) - mean) * factor * load(gains, i)
        high = (load(source, i + LANES) - mean) * factor * load(gains, i + LANES)
        if op.biases:
            low, high = low + load(op.biases, i), high + load(op.biases, i + LANES)
        if op.in_place:
            store(source, i, low)
            store(source, i + LANES, high)
        quantize_bytes(target + i // GROUP, low, high)


@task
def project_slices(op: ProjectSlices, index: int, rows: int, scratch: BytePointer) -> None:
    number, panel = divmod(index, op.each.matrix.outputs // COLUMNS)
    first = number * SLICE_ROWS
    project_panel(op.each, 0, panel, first, min(SLICE_ROWS, rows - first))


@task
def expand_slices(op: ExpandSlices, index: int, rows: int, scratch: BytePointer) -> None:
    number, group = divmod(index, expanded_groups(op.each))
    first = number * SLICE_ROWS
    expand_panel(op.each, 0, group, first, min(SLICE_ROWS, rows - first), scratch)
