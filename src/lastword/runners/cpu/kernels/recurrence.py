"""Convolutions and scans: the operations that carry a state from one token to the next.

A task takes one piece of state through all of a sequence's rows, so the piece comes from memory once
for a whole chunk, and stays in the nearest caches. Each token's arithmetic is the same wherever the
chunk starts. The matrix form of these scans rounds differently for each cut, and so is not used.

A run may end in drafts, and the next run may start at any of them:

- A convolution keeps a ring of inputs by position, long enough that no draft overwrites one in use.
- A scan's stored matrix takes only certain tokens. Drafts run on a copy, and their updates are
  logged. The next run first replays those that were accepted.

Say the matrix is at position 10, and a run has token 10 and drafts 11 to 13. The matrix goes to 11,
and three updates are logged. If the next run starts at 13, it replays the first two.
"""

import math

from lastword.runners.cpu.kernels.language import floats, int8s, int64s, kernel, reader, task
from lastword.runners.cpu.kernels.norms import dot, inverse_rms
from lastword.runners.cpu.kernels.products import quantize_bytes
from lastword.runners.cpu.kernels.vectors import (
    fill,
    fma,
    load,
    prefetch,
    splat,
    store,
    times_sigmoid,
)
from lastword.runners.cpu.layout import CHANNELS, COLUMNS, GROUP, LANES, MAX_DRAFTS, RECALLED
from lastword.runners.cpu.operations import Convolve, GatedNormalize, Recall, Run, Scan, States
from lastword.runners.cpu.pointers import BytePointer, FloatPointer

RUN_WORDS = len(Run._fields)
L2_EPSILON = 1e-6
LEAST_LOG_DECAY = -60.0
"""Any lower, and products would be denormal, which is slow."""

run_at = reader(Run)


@kernel
def _piece(states: States, run: Run, piece: int) -> FloatPointer:
    entry, offset = divmod(states.places[piece], states.block_bytes)
    return floats(states.blocks + run.state_table[entry] * states.block_bytes + offset)


@kernel
def _scaled(source: FloatPointer, factor: float, size: int, target: FloatPointer) -> None:
    for i in range(0, size, LANES):
        store(target, i, load(source, i) * factor)


@kernel
def _prefetch(source: FloatPointer, size: int) -> None:
    for i in range(0, size, LANES):
        prefetch(int8s(source + i))


@kernel
def _next_row(states: States, run: Run, token: int) -> int:
    """A task reads a short piece of each row, so the processor cannot foresee the next piece."""
    row: int = states.order[run.first + min(token + 1, run.tokens - 1)]
    return row


@task
def convolve(op: Convolve, index: int, rows: int, scratch: BytePointer) -> None:
    number, piece = divmod(index, op.states.pieces)
    run = run_at(op.states.runs + number * RUN_WORDS)
    ring, slots, first = _piece(op.states, run, piece), op.taps + MAX_DRAFTS, piece * CHANNELS
    size = min(CHANNELS, op.channels - first)
    if run.start == 0:
        fill(ring, slots * CHANNELS, 0.0)
    for token in range(run.tokens):
        row, newest = op.states.order[run.first + token], (run.start + token) % slots
        at = row * op.width + first
        _prefetch(op.source + _next_row(op.states, run, token) * op.width + first, size)
        for i in range(0, size, LANES):
            x = load(op.source, at + i)
            store(ring, newest * CHANNELS + i, x * load(op.before, at + i) if op.before else x)
        for i in range(0, size, GROUP):
            low = high = splat(0.0)
            if op.biases:
                low, high = load(op.biases, first + i), load(op.biases, first + i + LANES)
            for age in range(op.taps):
                inputs = ring + (newest - age if newest >= age else newest - age + slots) * CHANNELS
                weights = op.weights + (op.taps - 1 - age) * op.channels + first
                low = fma(load(inputs, i), load(weights, i), low)
                high = fma(load(inputs, i + LANES), load(weights, i + LANES), high)
            if op.target:
                low, high = low * load(op.after, at + i), high * load(op.after, at + i + LANES)
                quantize_bytes(op.target + (row * op.channels + first + i) // GROUP, low, high)
            else:
                store(op.source, at + i, times_sigmoid(low, low))
                store(op.source, at + i + LANES, times_sigmoid(high, high))


@kernel
def _key_start(op: Scan, head: int) -> int:
    return head // op.key_divisor % op.key_heads * op.key_size


@kernel
def _prefetch_inputs(op: Scan, head: int, row: int) -> None:
    at = row * op.width
    _prefetch(op.keys + at + _key_start(op, head), op.key_size)
    _prefetch(op.queries + at + _key_start(op, head), op.key_size)
    _prefetch(op.values + at + head * op.value_size, op.value_size)
    _prefetch(op.steps + at + head, 1)


@kernel
def _describe(op: Scan, head: int, row: int, update: FloatPointer, query: FloatPointer) -> None:
    """Write a token's query, and its *update*: its key, its value, its decay and its rate."""
    size, at = op.key_size, row * op.width
    key_at = at + _key_start(op, head)
    source_key, source_query = op.keys + key_at, op.queries + key_at
    step = op.steps[at + head] + op.step_biases[head]
    softplus = step if step > 20 else math.log(1.0 + math.exp(step))
    key_factor, query_factor, rate = 1.0, 1.0, softplus
    if op.rates:
        key_factor = 1 / math.sqrt(dot(source_key, source_key, size) + L2_EPSILON)
        query_factor = op.query_scale / math.sqrt(
            dot(source_query, source_query, size) + L2_EPSILON
        )
        rate = 1 / (1.0 + math.exp(-op.rates[at + head]))
    _scaled(source_key, key_factor, size, update)
    _scaled(source_query, query_factor, size, query)
    _scaled(op.values + at + head * op.value_size, 1.0, op.value_size, update + size)
    log_decay = -math.exp(op.log_decays[head]) * softplus
    update[size + op.value_size] = math.exp(log_decay) if log_decay > LEAST_LOG_DECAY else 0.0
    update[size + op.value_size + 1] = rate


@kernel
def _delta_rule(
    op: Scan, matrix: FloatPointer, update: FloatPointer, query: FloatPointer, output: FloatPointer
) -> None:
    """S = decay * S, then S += key x rate * (value - key . S), and the output is query . S.

    The matrix is in strips of `COLUMNS` values, each with a row for every dimension of the key.
    It is one token behind, so that a single pass can both write that token and read for this one.
    After it comes what is *pending*: that token's key, its change and its decay.
    """
    size, key, value = op.key_size, update, update + op.key_size
    pending_key = matrix + size * op.value_size
    changes = pending_key + size
    pending_decay = splat(changes[op.value_size])
    decay, rate = splat(value[op.value_size]), splat(value[op.value_size + 1])
    overlap = splat(dot(query, key, size))
    for column in range(0, op.value_size, COLUMNS):
        strip = matrix + column * size
        held_low = held_high = read_low = read_high = splat(0.0)
        change_low, change_high = load(changes, column), load(changes, column + LANES)
        for i in range(size):
            at, written = i * COLUMNS, splat(pending_key[i])
            low = fma(change_low, written, load(strip, at) * pending_decay)
            high = fma(change_high, written, load(strip, at + LANES) * pending_decay)
            k, q = splat(key[i]), splat(query[i])
            held_low, held_high = fma(low, k, held_low), fma(high, k, held_high)
            read_low, read_high = fma(low, q, read_low), fma(high, q, read_high)
            store(strip, at, low)
            store(strip, at + LANES, high)
        change_low = (load(value, column) - held_low * decay) * rate
        change_high = (load(value, column + LANES) - held_high * decay) * rate
        store(output, column, fma(change_low, overlap, read_low * decay))
        store(output, column + LANES, fma(change_high, overlap, read_high * decay))
        store(changes, column, change_low)
        store(changes, column + LANES, change_high)
    _scaled(key, 1.0, size, pending_key)
    store(changes, op.value_size, decay)


@kernel
def _state_space(
    op: Scan, matrix: FloatPointer, update: FloatPointer, query: FloatPointer, output: FloatPointer
) -> None:
    """S = decay * S + key x rate * value, and the output is query . S. Mamba calls them B, x and C."""
    size, key, value = op.key_size, update, update + op.key_size
    decay, rate = splat(value[op.value_size]), splat(value[op.value_size + 1])
    for column in range(0, op.value_size, COLUMNS):
        strip = matrix + column * size
        change_low, change_high = load(value, column) * rate, load(value, column + LANES) * rate
        read_low = read_high = splat(0.0)
        for i in range(size):
            at, k, q = i * COLUMNS, splat(key[i]), splat(query[i])
            low = fma(change_low, k, load(strip, at) * decay)
            high = fma(change_high, k, load(strip, at + LANES) * decay)
            store(strip, at, low)
            store(strip, at + LANES, high)
            read_low, read_high = fma(low, q, read_low), fma(high, q, read_high)
        store(output, column, read_low)
        store(output, column + LANES, read_high)


@task
def scan(op: Scan, index: int, rows: int, scratch: BytePointer) -> None:
    number, head = divmod(index, op.states.pieces)
    run = run_at(op.states.runs + number * RUN_WORDS)
    update_size = op.key_size + op.value_size + LANES
    matrix_size = op.key_size * op.value_size + update_size
    piece = _piece(op.states, run, head)
    position, matrix, log = int64s(piece), piece + LANES, piece + LANES + matrix_size
    copy = floats(scratch)
    query, spare_output, spare_update = (
        copy + matrix_size,
        copy + matrix_size + op.key_size,
        copy + matrix_size + update_size,
    )
    if run.start == 0:
        fill(matrix, matrix_size, 0.0)
        position[0] = 0
    accepted, certain = run.start - position[0], run.tokens - run.drafts
    position[0] = run.start + certain
    # Tokens before 0 are the accepted drafts of the last run, whose outputs are not needed.
    for token in range(-accepted, run.tokens):
        update, output = log + (accepted + token) * update_size, spare_output
        if token >= 0:
            row = op.states.order[run.first + token]
            update = spare_update if token < certain else log + (token - certain) * update_size
            output = op.values + row * op.width + head * op.value_size
            _describe(op, head, row, update, query)
            _prefetch_inputs(op, head, _next_row(op.states, run, token))
        if token == certain:
            _scaled(matrix, 1.0, matrix_size, copy)
            matrix = copy
        if op.rates:
            _delta_rule(op, matrix, update, query, output)
        else:
            _state_space(op, matrix, update, query, output)
            for i in range(0, op.value_size, LANES):
                skipped = load(update, op.key_size + i) * op.skips[head]
                store(output, i, load(output, i) + skipped)


@task
def gated_normalize(op: GatedNormalize, index: int, rows: int, scratch: BytePointer) -> None:
    row, part = divmod(index, op.parts)
    size = op.norm.size
    source, gates = (
        op.source + row * op.width + part * size,
        op.gates + row * op.width + part * size,
    )
    factor = inverse_rms(source, op.norm)
    for i in range(0, size, LANES):
        store(source, i, load(source, i) * times_sigmoid(load(gates, i), load(gates, i)))
    if op.gates_first:
        factor = inverse_rms(source, op.norm)
    gains = op.norm.gains + part * size
    for i in range(0, size, GROUP):
        low = load(source, i) * factor * load(gains, i)
        high = load(source, i + LANES) * factor * load(gains, i + LANES)
        quantize_bytes(op.target + (index * size + i) // GROUP, low, high)


@task
def recall(op: Recall, number: int, rows: int, scratch: BytePointer) -> None:
    run, size, gains = run_at(op.states.runs + number * RUN_WORDS), op.norm.size, op.norm.gains
    ring = _piece(op.states, run, 0)
    if run.start == 0:
        fill(ring, RECALLED * size, 0.0)
    for token in range(run.tokens):
        row, position = op.states.order[run.first + token], run.start + token
        embedding, before = op.embeddings + row * size, ring + (position - 1) % RECALLED * size
        factor, target = inverse_rms(before, op.norm), op.target + row * 2 * size // GROUP
        for i in range(0, size, GROUP):
            quantize_bytes(target + i // GROUP, load(embedding, i), load(embedding, i + LANES))
            low = load(before, i) * factor * load(gains, i)
            high = load(before, i + LANES) * factor * load(gains, i + LANES)
            quantize_bytes(target + (size + i) // GROUP, low, high)
        _scaled(op.hidden + row * size, 1.0, size, ring + position % RECALLED * size)
