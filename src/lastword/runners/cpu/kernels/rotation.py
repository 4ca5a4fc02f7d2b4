"""From a row's Q, K and V to its stored queries and its entries in the KV cache.

Queries are stored by KV head, then row, then head within the group. So the queries that read the
same keys are neighbours, and share each load.
"""

from lastword.runners.cpu.kernels.language import (
    Operation,
    Plan,
    floats,
    int8s,
    int32s,
    int64s,
    kernel,
)
from lastword.runners.cpu.kernels.products import (
    SHORT_GROUP,
    TINY,
    inverse_rms,
    quantize_shorts,
)
from lastword.runners.cpu.kernels.vectors import (
    largest,
    load,
    magnitude,
    maximum,
    splat,
    store,
    store_bytes,
)
from lastword.runners.cpu.layout import (
    BLOCK,
    BYTE_LIMIT,
    COLUMNS,
    GROUP,
    KEYS,
    LANES,
    VALUES,
)

KEY_GROUP = KEYS.panel_group
VALUE_GROUP = VALUES.panel_group


@kernel
def keys_at(plan: Plan, op: Operation, table: int, position: int, kv_head: int) -> int:
    """Where a head's keys start in the block that holds a position. Its values follow them."""
    block = int32s(table)[position // BLOCK]
    return op.cache + block * plan.block_bytes + kv_head * plan.head_bytes


@kernel
def _rotate_head(head: int, angles: int, size: int) -> None:
    half = size // 2
    for i in range(0, half, LANES):
        x, y = load(head, i), load(head, half + i)
        cos, sin = load(angles, i), load(angles, half + i)
        store(head, i, x * cos - y * sin)
        store(head, half + i, y * cos + x * sin)


@kernel
def _cache_key(key: int, size: int, keys: int, slot: int, scratch: int) -> None:
    for i in range(0, size, GROUP):
        quantize_shorts(scratch, load(key, i), load(key, i + LANES))
        for pair in range(GROUP // 2 + 1):  # The scale follows the pairs in both layouts.
            int32s(keys)[pair * COLUMNS + slot] = int32s(scratch)[pair]
        keys += KEY_GROUP


@kernel
def _cache_value(value: int, size: int, values: int, slot: int, scratch: int) -> None:
    peaks = splat(TINY)
    for i in range(0, size, LANES):
        peaks = maximum(peaks, magnitude(load(value, i)))
    scale = largest(peaks) / BYTE_LIMIT
    for part in range(size // COLUMNS):
        low, high = load(value, part * COLUMNS), load(value, part * COLUMNS + LANES)
        store_bytes(scratch, low * (1.0 / scale), high * (1.0 / scale))
        # Four positions share each int32, and other threads may be writing the other three.
        lanes = int8s(values + part * VALUE_GROUP + slot // 4 * COLUMNS * 4 + slot % 4)
        for column in range(COLUMNS):
            lanes[4 * column] = int8s(scratch)[column]
    floats(values + size // COLUMNS * VALUE_GROUP)[slot] = scale


@kernel
def _prepare(plan: Plan, op: Operation, row: int, index: int) -> int:
    """Give a head its bias, and if it is a query or key its norm and rotation. Returns its address.

    A row of the source holds all the queries, then the keys, then the values.
    """
    size = plan.head_size
    head = op.source + (row * op.inputs + index * size) * 4
    if op.biases:
        for i in range(0, size, LANES):
            store(head, i, load(head, i) + load(op.biases, index * size + i))
    if index >= plan.heads + plan.kv_heads:
        return head
    if op.weights:
        factor = inverse_rms(head, size, plan.unpadded_head_size, plan.epsilon)
        for i in range(0, size, LANES):
            gains = (index >= plan.heads) * size  # The keys' gains follow the queries'.
            store(head, i, load(head, i) * factor * load(op.weights, gains + i))
    if op.angles:
        _rotate_head(head, op.angles + row * size * 4, size)
    return head


@kernel
def rotate(plan: Plan, op: Operation, task: int, scratch: int) -> None:
    """Store one row's queries, key and value for one KV head."""
    row, kv_head = divmod(task, plan.kv_heads)
    size, sharing = plan.head_size, plan.heads // plan.kv_heads
    groups = size // GROUP
    target = op.target + (kv_head * plan.row_capacity + row) * sharing * groups * SHORT_GROUP
    for member in range(sharing):
        query = _prepare(plan, op, row, kv_head * sharing + member)
        for i in range(0, size, GROUP):
            low, high = load(query, i), load(query, i + LANES)
            quantize_shorts(target, low * plan.query_scale, high * plan.query_scale)
            target += SHORT_GROUP
    position = int64s(plan.positions)[row]
    keys = keys_at(plan, op, int64s(plan.tables)[row], position, kv_head)
    key = _prepare(plan, op, row, plan.heads + kv_head)
    value = _prepare(plan, op, row, plan.heads + plan.kv_heads + kv_head)
    _cache_key(key, size, keys, position % BLOCK, scratch)
    _cache_value(value, size, keys + groups * KEY_GROUP, position % BLOCK, scratch)
