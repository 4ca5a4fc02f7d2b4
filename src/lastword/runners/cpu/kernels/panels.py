"""One panel of a projection or an MLP, for a run of rows. A dense matrix is expert 0."""

import math

from lastword.runners.cpu.kernels.language import Floats, floats, kernel
from lastword.runners.cpu.kernels.products import multiply, quantize_many
from lastword.runners.cpu.kernels.vectors import (
    fma,
    load,
    maximum,
    minimum,
    splat,
    store,
    times_sigmoid,
)
from lastword.runners.cpu.layout import COLUMNS, LANES
from lastword.runners.cpu.operations import Activation, Expand, Matrix, Project
from lastword.runners.cpu.pointers import ByteGroups, BytePointer, FloatPointer

GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
SWIGLU_SLOPE, SWIGLU_LIMIT = 1.702, 7.0


@kernel
def _affine(
    matrix: Matrix,
    panel: int,
    source: ByteGroups,
    rows: int,
    target: FloatPointer,
    width: int,
    add: bool,
) -> None:
    multiply(matrix, panel, source, rows, target, width, add)
    if matrix.biases:
        biases = matrix.biases + panel * COLUMNS
        for row in range(rows):
            i = row * width
            store(target, i, load(target, i) + load(biases, 0))
            store(target, i + LANES, load(target, i + LANES) + load(biases, LANES))


@kernel
def project_panel(op: Project, expert: int, index: int, first: int, rows: int) -> None:
    panel = expert * (op.matrix.outputs // COLUMNS) + index
    target = op.target + first * op.width + index * COLUMNS
    _affine(op.matrix, panel, op.source + first * op.matrix.groups, rows, target, op.width, op.add)


@kernel
def _activate(activation: int, gate: Floats, up: Floats) -> Floats:
    if activation == Activation.SILU:
        return times_sigmoid(gate, gate) * up
    if activation == Activation.GELU_TANH:
        return times_sigmoid(gate, gate * fma(gate * 0.044715, gate, splat(1.0)) * GELU_SLOPE) * up
    if activation == Activation.SQUARED_RELU:
        return maximum(gate, splat(0.0)) * gate * up
    gate = minimum(gate, splat(SWIGLU_LIMIT))
    up = maximum(minimum(up, splat(SWIGLU_LIMIT)), splat(-SWIGLU_LIMIT))
    return times_sigmoid(gate, gate * SWIGLU_SLOPE) * (up + 1.0)


@kernel
def expanded_groups(op: Expand) -> int:
    return op.matrix.outputs // COLUMNS // (1 + op.paired)


@kernel
def expand_panel(
    op: Expand, expert: int, index: int, first: int, rows: int, scratch: BytePointer
) -> None:
    groups, parts, products = expanded_groups(op), 1 + op.paired, floats(scratch)
    source = op.source + first * op.matrix.groups
    for part in range(parts):
        panel = (expert * groups + index) * parts + part
        _affine(op.matrix, panel, source, rows, products + part * COLUMNS, 2 * COLUMNS, False)
    # In one loop, a row's chain of steps is too long for the processor to start on the next row's.
    for half in range(2 * rows):
        row, lane = half >> 1, (half & 1) * LANES
        gate, up = products + row * 2 * COLUMNS, splat(1.0)
        if op.paired:
            up = load(gate, COLUMNS + lane)
        elif op.factors:
            up = load(op.factors, row * op.factors_width + index * COLUMNS + lane)
        store(gate, lane, _activate(op.activation, load(gate, lane), up))
    quantize_many(op.target + first * groups + index, groups, products, 2 * COLUMNS, rows)
