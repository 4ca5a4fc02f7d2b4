"""Routing rows to experts, and summing what comes back.

Only the experts that some row chose are read, each once for all its rows. A row's product is the
same in any slot, and its experts are summed in the order of its own scores. So a row's result does
not depend on the other rows.
"""

import math

from lastword.runners.cpu.kernels.language import floats, int32s, kernel, task
from lastword.runners.cpu.kernels.norms import inverse_rms
from lastword.runners.cpu.kernels.panels import expand_panel, expanded_groups, project_panel
from lastword.runners.cpu.kernels.vectors import (
    INFINITY,
    fma,
    load,
    maximum,
    splat,
    store,
    times_sigmoid,
)
from lastword.runners.cpu.layout import COLUMNS, LANES, WEIGHTS
from lastword.runners.cpu.operations import (
    Choose,
    Combine,
    ExpandExperts,
    ProjectExperts,
    Scatter,
    Score,
    Sort,
)
from lastword.runners.cpu.pointers import BytePointer, FloatPointer

GROUP_WORDS = WEIGHTS.row_group // 4
LOWEST_KEY = -1e30
"""Takes the place of NaN too, so that a row never chooses one expert twice."""


@task
def score(op: Score, index: int, rows: int, scratch: BytePointer) -> None:
    panel, row = divmod(index, rows)
    size = op.norm.size
    source, weights = op.source + row * size, op.weights + panel * size * COLUMNS
    even_low = even_high = odd_low = odd_high = splat(0.0)
    for i in range(0, size, 2):
        even, odd = splat(source[i]), splat(source[i + 1])
        even_low = fma(even, load(weights, 0), even_low)
        even_high = fma(even, load(weights, LANES), even_high)
        odd_low = fma(odd, load(weights, COLUMNS), odd_low)
        odd_high = fma(odd, load(weights, COLUMNS + LANES), odd_high)
        weights += 2 * COLUMNS
    factor, first = inverse_rms(source, op.norm), panel * COLUMNS
    low, high = (even_low + odd_low) * factor, (even_high + odd_high) * factor
    if op.biases:
        low, high = low + load(op.biases, first), high + load(op.biases, first + LANES)
    store(op.target, row * op.width + first, low)
    store(op.target, row * op.width + first + LANES, high)


@kernel
def _best(keys: FloatPointer, count: int) -> int:
    """The first of the highest."""
    best = 0
    for i in range(1, count):
        if keys[i] > keys[best]:
            best = i
    return best


@kernel
def _limit_to_groups(op: Choose, keys: FloatPointer, merits: FloatPointer) -> None:
    """Rule out all but the chosen groups. A group's merit is the sum of its two best keys."""
    size = op.routes.expert_count // op.groups
    for group in range(op.groups):
        members = keys + group * size
        best = _best(members, size)
        highest, members[best] = members[best], -INFINITY
        merits[group] = highest + members[_best(members, size)]
        members[best] = highest
    for _ in range(op.chosen_groups):
        merits[_best(merits, op.groups)] = -INFINITY
    for expert in range(op.routes.expert_count):
        if merits[expert // size] > -INFINITY:
            keys[expert] = -INFINITY


@task
def choose(op: Choose, row: int, rows: int, scratch: BytePointer) -> None:
    count, chosen, logits = op.routes.expert_count, op.routes.chosen, op.logits + row * op.width
    experts, weights = op.routes.experts + row * chosen, op.routes.weights + row * chosen
    scores = floats(scratch)
    keys = scores + op.width
    for i in range(0, count, LANES):
        value = times_sigmoid(splat(1.0), load(logits, i)) if op.sigmoid else load(logits, i)
        store(scores, i, value)
        key = value + load(op.preferences, i) if op.preferences else value
        store(keys, i, maximum(key, splat(LOWEST_KEY)))
    if op.chosen_groups < op.groups:
        _limit_to_groups(op, keys, keys + op.width)
    highest, summed = scores[_best(scores, count)], 1e-20
    for rank in range(chosen):
        expert = _best(keys, count)
        experts[rank], keys[expert] = expert, -INFINITY
        weights[rank] = scores[expert] if op.sigmoid else math.exp(scores[expert] - highest)
        summed += weights[rank]
    if not op.renormalizes:
        summed = 1.0
        if not op.sigmoid:
            summed = 0.0
            for expert in range(count):
                summed += math.exp(scores[expert] - highest)
    for rank in range(chosen):
        weights[rank] *= op.scale / summed
        if op.expert_scales:
            weights[rank] *= op.expert_scales[experts[rank]]


@task
def sort(op: Sort, index: int, rows: int, scratch: BytePointer) -> None:
    """A counting sort."""
    routes, counts = op.routes, int32s(scratch)
    for expert in range(routes.expert_count):
        counts[expert], op.batches[3 * expert + 2] = 0, 0
    for route in range(rows * routes.chosen):
        counts[routes.experts[route]] += 1
    batch, first = op.batches, 0
    for expert in range(routes.expert_count):
        count, counts[expert] = counts[expert], first
        if count:
            batch[0], batch[1], batch[2] = expert, first, count
            batch, first = batch + 3, first + count
    for route in range(rows * routes.chosen):
        routes.slots[route] = counts[routes.experts[route]]
        counts[routes.experts[route]] += 1


@task
def scatter(op: Scatter, row: int, rows: int, scratch: BytePointer) -> None:
    source, size = floats(op.source + row * op.groups), op.groups * GROUP_WORDS
    whole = size // LANES * LANES
    for route in range(row * op.routes.chosen, (row + 1) * op.routes.chosen):
        target = floats(op.target + op.routes.slots[route] * op.groups)
        for i in range(0, whole, LANES):
            store(target, i, load(source, i))
        for i in range(whole, size):
            int32s(target)[i] = int32s(source)[i]


@task
def expand_experts(op: ExpandExperts, index: int, rows: int, scratch: BytePointer) -> None:
    number, group = divmod(index, expanded_groups(op.each))
    batch = op.batches + 3 * number
    if batch[2]:
        expand_panel(op.each, batch[0], group, batch[1], batch[2], scratch)


@task
def project_experts(op: ProjectExperts, index: int, rows: int, scratch: BytePointer) -> None:
    number, panel = divmod(index, op.each.matrix.outputs // COLUMNS)
    batch = op.batches + 3 * number
    if batch[2]:
        project_panel(op.each, batch[0], panel, batch[1], batch[2])


@task
def combine(op: Combine, row: int, rows: int, scratch: BytePointer) -> None:
    routes, target = op.routes, op.target + row * op.size
    for i in range(0, op.size, LANES):
        summed = splat(0.0)
        if op.shared:
            gate = splat(op.shared_gates[row * op.gates_width])
            summed = times_sigmoid(load(op.shared, row * op.size + i), gate)
        for route in range(row * routes.chosen, (row + 1) * routes.chosen):
            output = load(op.source, routes.slots[route] * op.size + i)
            summed = fma(output, splat(routes.weights[route]), summed)
        store(target, i, summed + load(target, i) if op.add else summed)
