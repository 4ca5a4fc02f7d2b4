"""`Floats`, sixteen float32 lanes, and its arithmetic. LLVM maps it to any processor's registers.

Nothing here lets the compiler reorder a sum, so a result depends on its inputs alone.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.extending import overload

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import F32, I8, I16, I32, I64, Builder, Value, vector
from lastword.runners.cpu.kernels.language import Floats, VectorType, kernel, primitive
from lastword.runners.cpu.layout import LANES
from lastword.runners.cpu.pointers import BytePointer, FloatPointer

LOG2_E = 1.4426950408889634
INFINITY = float("inf")
TINY = np.float32(1e-30)
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float to an integer, which is then the low bits of the sum."""


def _lane_address(b: Builder, address: Value, index: Value) -> Value:
    return b.add(address, b.mul(index, I64(4)))


@primitive
def load(b: Builder, address: FloatPointer, index: int) -> Floats:
    return emit.read(b, vector(F32), _lane_address(b, address, index))


@primitive
def store(b: Builder, address: FloatPointer, index: int, x: Floats) -> None:
    emit.write(b, x, _lane_address(b, address, index))


@primitive
def splat(b: Builder, x: float) -> Floats:
    return emit.broadcast(b, x)


@primitive
def prefetch(b: Builder, address: BytePointer) -> None:
    emit.prefetch(b, address)


def _define_operator(operators: tuple[Any, ...], instruction: str) -> None:
    @primitive
    def apply(b: Builder, x: Floats, y: Floats) -> Floats:
        return getattr(b, instruction)(x, y)

    def choose(x, y):  # type: ignore[no-untyped-def]  # Numba compares these signatures.
        if not isinstance(x, VectorType):
            return None
        if isinstance(y, VectorType):
            return lambda x, y: apply(x, y)
        return lambda x, y: apply(x, splat(y))

    for each in operators:
        overload(each, jit_options={"no_cfunc_wrapper": True})(choose)


_define_operator((operator.add, operator.iadd), "fadd")
_define_operator((operator.sub,), "fsub")
_define_operator((operator.mul,), "fmul")
_define_operator((operator.truediv,), "fdiv")


def larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered(">", x, y), x, y)


def absolute(b: Builder, x: Value) -> Value:
    return emit.call(b, f"llvm.fabs.v{x.type.count}f32", x.type, x)


def folded(b: Builder, x: Value, combine: Callable[[Value, Value], Value], lanes: int) -> Value:
    while (count := x.type.count) > lanes:
        x = combine(emit.pick(b, x, range(count // 2)), emit.pick(b, x, range(count // 2, count)))
    return x


def _reduce(b: Builder, x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    return b.extract_element(folded(b, x, combine, 1), I32(0))


@primitive
def fma(b: Builder, x: Floats, y: Floats, z: Floats) -> Floats:
    return emit.multiply_add(b, x, y, z)


@primitive
def maximum(b: Builder, x: Floats, y: Floats) -> Floats:
    return larger(b, x, y)


@primitive
def minimum(b: Builder, x: Floats, y: Floats) -> Floats:
    return b.select(b.fcmp_ordered("<", x, y), x, y)


@primitive
def magnitude(b: Builder, x: Floats) -> Floats:
    return absolute(b, x)


@primitive
def largest(b: Builder, x: Floats) -> float:
    return _reduce(b, x, lambda left, right: larger(b, left, right))


@primitive
def largest_of_eight(b: Builder, address: FloatPointer) -> Floats:
    """Lane i gets the largest lane of the i-th of eight stored vectors, in a third of the work."""
    parts = [emit.read(b, vector(F32), address, index * LANES * 4) for index in range(8)]
    for width in (8, 4, 2, 1):
        low = [lane for lane in range(2 * LANES) if lane // width % 2 == 0]
        high = [lane + width for lane in low]
        pairs = zip(parts[::2], parts[1::2] or parts, strict=True)
        parts = [larger(b, emit.pick(b, x, low, y), emit.pick(b, x, high, y)) for x, y in pairs]
    return parts[0]


@primitive
def total(b: Builder, x: Floats) -> float:
    return _reduce(b, x, b.fadd)


@primitive
def zero_below(b: Builder, x: Floats, test: Floats, floor: float) -> Floats:
    """`x`, with zero in the lanes where `test` is under `floor`."""
    keep = b.fcmp_ordered(">=", test, emit.broadcast(b, floor))
    return b.select(keep, x, emit.constant(x.type, 0))


@primitive
def keep_lanes(b: Builder, x: Floats, bits: int, other: float) -> Floats:
    """`x` in the lanes whose bit is set, and `other` in the rest."""
    keep = b.bitcast(b.trunc(bits, I16), vector(ir.IntType(1)))
    return b.select(keep, x, emit.broadcast(b, other))


@kernel
def keep_first(x: Floats, count: int, other: float) -> Floats:
    return keep_lanes(x, (1 << max(0, min(count, LANES))) - 1, other)


def rounded(b: Builder, x: Value) -> Value:
    rounder = emit.constant(x.type, _ROUNDER)
    return b.sub(b.bitcast(b.fadd(x, rounder), vector(I32)), b.bitcast(rounder, vector(I32)))


@primitive
def store_bytes(b: Builder, address: BytePointer, low: Floats, high: Floats) -> int:
    """Round 32 lanes to int8, and store them.

    Returns their sum times 65,536, plus that of the first 16: one reduction gives both.
    """
    halves = rounded(b, low), rounded(b, high)
    for index, half in enumerate(halves):
        emit.write(b, b.trunc(half, vector(I8)), address, index * LANES)
    both = b.add(b.shl(b.add(*halves), emit.constant(vector(I32), 16)), halves[0])
    return b.sext(_reduce(b, both, b.add), I64)


@primitive
def store_shorts(b: Builder, address: BytePointer, x: Floats) -> None:
    """Round to int16 and store."""
    emit.write(b, b.trunc(rounded(b, x), vector(I16)), address)


@primitive
def _times_power_of_two(b: Builder, x: Floats, whole: Floats) -> Floats:
    exponent = b.shl(b.bitcast(whole, vector(I32)), emit.constant(vector(I32), 23))
    return b.bitcast(b.add(b.bitcast(x, vector(I32)), exponent), x.type)


@kernel
def exp2(x: Floats) -> Floats:
    """Two to the power of x <= 0, within 4 parts in a million. Exactly 1 at 0, and 0 below -80."""
    whole = x + _ROUNDER
    fraction = x - (whole - _ROUNDER)
    series = fma(fraction, splat(0.0013333558), splat(0.0096181291))
    series = fma(fraction, series, splat(0.0555041087))
    series = fma(fraction, series, splat(0.2402265070))
    series = fma(fraction, series, splat(0.6931471806))
    series = fma(fraction, series, splat(1.0))
    return zero_below(_times_power_of_two(series, whole), x, -80.0)


@kernel
def times_sigmoid(x: Floats, y: Floats) -> Floats:
    """`x * sigmoid(y)`."""
    small = exp2(magnitude(y) * -LOG2_E)
    return x * maximum(small, zero_below(splat(1.0), y, 0.0)) / (small + 1.0)


@kernel
def fill(target: FloatPointer, size: int, value: float) -> None:
    for i in range(0, size, LANES):
        store(target, i, splat(value))
