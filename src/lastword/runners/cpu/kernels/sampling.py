"""Choosing a token from a row of logits, in a few vector passes and with no sort.

Rows are padded with -inf to a whole number of `GROUP`s.
"""

import math

import numpy as np

from lastword.runners.cpu.kernels.language import entry, int32s, kernel
from lastword.runners.cpu.kernels.vectors import (
    INFINITY,
    LOG2_E,
    exp2,
    keep_lanes,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    zero_below,
)
from lastword.runners.cpu.layout import GROUP, LANES
from lastword.runners.cpu.pointers import FloatPointer, Int32Pointer

STRETCH = 512
"""Tokens that a scan sums or passes over at once."""


@kernel
def _peak(row: FloatPointer, start: int, end: int) -> float:
    low = high = splat(-INFINITY)
    for i in range(start, end, GROUP):
        low, high = maximum(load(row, i), low), maximum(load(row, i + LANES), high)
    return largest(maximum(low, high))


@kernel
def _best(row: FloatPointer, size: int) -> int:
    """The first of the highest entries, or -1 if none is a number above -inf."""
    best, where = np.float32(-INFINITY), -1
    for start in range(0, size, STRETCH):
        peak = _peak(row, start, min(start + STRETCH, size))
        if peak > best:
            best, where = np.float32(peak), start
    while where >= 0 and row[where] != best:
        where += 1
    return where


@kernel
def _mass(weights: FloatPointer, start: int, end: int, floor: float) -> float:
    low = high = splat(0.0)
    for i in range(start, end, GROUP):
        low += zero_below(load(weights, i), load(weights, i), floor)
        high += zero_below(load(weights, i + LANES), load(weights, i + LANES), floor)
    return total(low + high)


@kernel
def _weigh(
    row: FloatPointer, size: int, best: int, temperature: float, weights: FloatPointer
) -> float:
    """Write each token's probability relative to the best one's, and return their sum."""
    peak, factor = row[best], min(LOG2_E / temperature, 1e30)
    summed = 0.0
    for start in range(0, size, STRETCH):
        part = splat(0.0)
        for i in range(start, min(start + STRETCH, size), LANES):
            weight = exp2((load(row, i) - peak) * factor)
            store(weights, i, weight)
            part += weight
        summed += total(part)
    return summed


@kernel
def _top(row: FloatPointer, size: int, count: int, ids: Int32Pointer) -> None:
    """Fill a min-heap with the ids of the `count` highest entries."""
    for token in range(count):
        at = token
        while at and row[ids[(at - 1) // 2]] > row[token]:
            ids[at] = ids[(at - 1) // 2]
            at = (at - 1) // 2
        ids[at] = token
    for start in range(count // GROUP * GROUP, size, GROUP):
        if _peak(row, start, start + GROUP) <= row[ids[0]]:
            continue
        for token in range(max(start, count), start + GROUP):
            if row[token] <= row[ids[0]]:
                continue
            at = 0
            while 2 * at + 1 < count:
                child = 2 * at + 1
                if child + 1 < count and row[ids[child + 1]] < row[ids[child]]:
                    child += 1
                if row[ids[child]] >= row[token]:
                    break
                ids[at], at = ids[child], child
            ids[at] = token


@kernel
def _uniform(key: int, attempt: int) -> float:
    """A number in [0, 1) that depends on its arguments alone (SplitMix64's mixer)."""
    x = np.uint64(key) + np.uint64(attempt + 1) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return float((x ^ x >> np.uint64(31)) >> np.uint64(40)) / 2.0**24


@kernel
def _find(weights: FloatPointer, size: int, floor: float, target: float, fallback: int) -> int:
    """The token at which the running sum of weights from `floor` up passes `target`."""
    left = np.float64(target)
    for start in range(0, size, STRETCH):
        end = min(start + STRETCH, size)
        mass = _mass(weights, start, end, floor)
        if left >= mass:
            left -= mass
            continue
        for token in range(start, end):
            if weights[token] >= floor:
                left -= weights[token]
                if left < 0:
                    return token
        break
    return fallback  # Rounding left a sliver over.


@entry
def draw(
    row: FloatPointer,
    size: int,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
    key: int,
    scratch: FloatPointer,
) -> int:
    """A token, or -1 if every one is ruled out. `scratch` holds two rows."""
    best = _best(row, size)
    if best < 0 or temperature == 0 or top_k == 1 or top_p == 0:
        return best
    weights, heap = scratch, int32s(scratch + size)
    mass = np.float32(_weigh(row, size, best, temperature, weights))
    floor = np.float32(1e-30)
    if 0 < top_k < size:
        _top(weights, size, top_k, heap)
        floor = max(floor, weights[heap[0]])
        mass = np.float32(_mass(weights, 0, size, float(floor)))
    nucleus = mass * top_p
    if min_p > floor:
        floor = np.float32(min_p)
        mass = np.float32(_mass(weights, 0, size, float(floor)))
    # A token is in the nucleus if the likelier ones fall short of top_p. A draw outside it rules
    # out that token and all below, and the next draw is from the rest.
    for attempt in range(size):
        token = _find(weights, size, float(floor), float(mass) * _uniform(key, attempt), best)
        if top_p >= 1:
            return token
        floor = np.float32(weights[token] * (1 + 2.0**-23))
        mass = np.float32(_mass(weights, 0, size, float(floor)))
        if mass < nucleus:
            return token
    return best


@entry
def rank(row: FloatPointer, size: int, count: int, scratch: FloatPointer) -> float:
    """Return the row's log-sum-exp, and put the ids of its `count` best at the scratch's start."""
    best = _best(row, size)
    if best < 0:
        return math.nan
    mass = _weigh(row, size, best, 1.0, scratch)
    if count:
        _top(row, size, count, int32s(scratch))
    return row[best] + math.log(mass)


@entry
def restrict(row: FloatPointer, size: int, mask: Int32Pointer) -> int:
    """Set to -inf the entries whose bit in the mask is clear."""
    for i in range(0, size, GROUP):
        bits = mask[i // GROUP]
        store(row, i, keep_lanes(load(row, i), bits, -INFINITY))
        store(row, i + LANES, keep_lanes(load(row, i + LANES), bits >> LANES, -INFINITY))
    return 0
