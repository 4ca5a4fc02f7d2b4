"""Rounding a row group for AVX2, within the limits that `tiles.x86.Avx2` relies on.

Each subtotal has a *peak*: the value that may become `BYTE_LIMIT`, given all three limits on its
integers. The group's scale is a power of two, and a subtotal's step is rounded up from its peak, so
no rounding of floats can break a limit.

It is written as primitives, since most of its vectors have only four or eight lanes.
"""

from collections.abc import Callable
from functools import partial

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import F32, I8, I16, I32, Builder, Value, vector
from lastword.runners.cpu.kernels.language import Floats, primitive
from lastword.runners.cpu.kernels.vectors import TINY, absolute, folded, larger, rounded
from lastword.runners.cpu.layout import (
    BYTE_LIMIT,
    GROUP,
    LANES,
    NARROW_BIAS,
    OFFSET_BIAS,
    ROW_HALF_OFFSET,
    ROW_NARROW_OFFSET,
    ROW_OFFSET,
    ROW_SCALE,
    ROW_STEPS,
    ROW_SUM,
    STEP_LIMIT,
    SUBTOTAL_LIMIT,
)
from lastword.runners.cpu.pointers import BytePointer

_SUBTOTAL_WEIGHT = BYTE_LIMIT / (SUBTOTAL_LIMIT - 4)
"""Rounding adds at most 4 to the magnitudes of eight integers. To a pair's sum it adds at most 1."""
_EXPONENT_BITS, _TWICE_ONE = 0x7F800000, 0x7F000000
_FIRSTS = [0, 2, 8, 10, 4, 6, 12, 14]
"""The first of each pair in half a group, in an order that suits x86's shuffles."""


def _times(b: Builder, x: Value, factor: float) -> Value:
    multiply = b.fmul if x.type.element == F32 else b.mul
    return multiply(x, emit.constant(x.type, factor))


def _by_half(b: Builder, halves: list[Value], add: Callable[[Value, Value], Value]) -> Value:
    """From eight lanes for each half of a group, four sums for the first and four for the second."""
    low, high = halves
    fronts = emit.pick(b, low, [0, 1, 2, 3, 8, 9, 10, 11], high)
    return add(fronts, emit.pick(b, low, [4, 5, 6, 7, 12, 13, 14, 15], high))


def _swapped(b: Builder, x: Value, distance: int) -> Value:
    return emit.pick(b, x, [lane ^ distance for lane in range(x.type.count)])


def _write_pair(b: Builder, lanes: Value, target: Value, word: int) -> None:
    emit.write(b, b.trunc(emit.pick(b, lanes, [0, 1]), vector(I16, 2)), target, GROUP + 4 * word)


def _peaks(b: Builder, low: Value, high: Value) -> Value:
    """Four lanes, with the first subtotal's in the even ones."""
    largest, sizes = [], []
    for half in (low, high):
        first, second = (emit.pick(b, half, [lane + item for lane in _FIRSTS]) for item in (0, 1))
        pair, first, second = (absolute(b, each) for each in (b.fadd(first, second), first, second))
        largest.append(larger(b, larger(b, first, second), pair))
        sizes.append(b.fadd(first, second))
    summed = _by_half(b, sizes, b.fadd)
    summed = _times(b, b.fadd(summed, _swapped(b, summed, 2)), _SUBTOTAL_WEIGHT)
    peaks = larger(b, larger(b, *largest), emit.constant(summed.type, float(TINY)))
    peaks = folded(b, larger(b, peaks, summed), partial(larger, b), 4)
    return larger(b, peaks, _swapped(b, peaks, 2))


@primitive
def choose_steps(b: Builder, target: BytePointer, low: Floats, high: Floats) -> None:
    """Write a row group's scale and steps."""
    peaks, words = _peaks(b, low, high), vector(I32, 4)
    peak = b.bitcast(larger(b, peaks, _swapped(b, peaks, 1)), words)
    power = b.and_(peak, emit.constant(words, _EXPONENT_BITS))
    inverse = b.bitcast(b.sub(emit.constant(words, _TWICE_ONE), power), peaks.type)
    # A peak is under twice the power, so a step is at most the limit.
    per_power = STEP_LIMIT // 2 - 1
    exact = b.fmul(_times(b, peaks, per_power), inverse)
    steps = b.fptosi(b.fadd(exact, emit.constant(exact.type, 1.5)), words)
    scale = _times(b, b.bitcast(power, peaks.type), 1 / (BYTE_LIMIT * per_power))
    emit.write(b, b.extract_element(scale, I32(0)), target, GROUP + 4 * ROW_SCALE)
    _write_pair(b, steps, target, ROW_STEPS)


@primitive
def round_to_steps(b: Builder, target: BytePointer, low: Floats, high: Floats) -> None:
    """Write the rest of it."""
    scale = emit.broadcast(b, emit.read(b, F32, target, GROUP + 4 * ROW_SCALE), 4)
    pair = emit.read(b, vector(I16, 2), target, GROUP + 4 * ROW_STEPS)
    steps = b.zext(emit.pick(b, pair, [0, 1] * 2), vector(I32, 4))
    factors = b.fdiv(emit.constant(scale.type, 1), b.fmul(b.sitofp(steps, scale.type), scale))
    factors = emit.pick(b, factors, [0, 0, 1, 1] * (LANES // 4))
    halves = [rounded(b, b.fmul(half, factors)) for half in (low, high)]
    integers = emit.pick(b, halves[0], range(GROUP), halves[1])
    emit.write(b, b.trunc(integers, vector(I8, GROUP)), target)

    sums = _by_half(b, [folded(b, half, b.add, 8) for half in halves], b.add)
    sums = b.add(sums, _swapped(b, sums, 1))
    first, second = emit.pick(b, sums, [0, 2] * 2), emit.pick(b, sums, [4, 6] * 2)
    both = b.add(first, second)
    _write_pair(b, _times(b, first, -OFFSET_BIAS), target, ROW_HALF_OFFSET)
    _write_pair(b, _times(b, second, -OFFSET_BIAS), target, ROW_OFFSET)
    _write_pair(b, _times(b, both, -NARROW_BIAS), target, ROW_NARROW_OFFSET)
    stepped = b.mul(both, steps)
    summed = b.sitofp(b.neg(b.add(stepped, _swapped(b, stepped, 1))), scale.type)
    emit.write(b, b.extract_element(b.fmul(summed, scale), I32(0)), target, GROUP + 4 * ROW_SUM)
