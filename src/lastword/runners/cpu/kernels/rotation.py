"""From a row's Q, K and V to its stored queries and its entries in the KV cache.

Queries are stored by KV head, then row, then head within the group. So the queries that read the
same keys are neighbours, and share each load.
"""

from lastword.runners.cpu.kernels.language import floats, int32s, kernel, short_groups, task
from lastword.runners.cpu.kernels.norms import inverse_rms
from lastword.runners.cpu.kernels.products import quantize_shorts
from lastword.runners.cpu.kernels.vectors import (
    TINY,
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
from lastword.runners.cpu.operations import KvCache, Norm, Rotate
from lastword.runners.cpu.pointers import BytePointer, FloatPointer

KEY_GROUP = KEYS.panel_group
VALUE_GROUP = VALUES.panel_group


@kernel
def keys_at(cache: KvCache, row: int, position: int, kv_head: int) -> BytePointer:
    """Where a head's keys start in the block that holds a position. Its values follow them."""
    block = int32s(cache.tables[row])[position // BLOCK * cache.entries + cache.entry]
    return cache.start + block * cache.block_bytes + kv_head * cache.head_bytes


@kernel
def _prepare(head: FloatPointer, norm: Norm, angles: FloatPointer, row: int) -> None:
    """Give a query or key its norm and its rotation."""
    if norm.gains:
        factor = inverse_rms(head, norm)
        for i in range(0, norm.size, LANES):
            store(head, i, load(head, i) * factor * load(norm.gains, i))
    if angles:
        half, cosines = norm.size // 2, angles + row * norm.size
        for i in range(0, half, LANES):
            x, y = load(head, i), load(head, half + i)
            cos, sin = load(cosines, i), load(cosines, half + i)
            store(head, i, x * cos - y * sin)
            store(head, half + i, y * cos + x * sin)


@kernel
def _cache_key(
    key: FloatPointer, size: int, keys: BytePointer, slot: int, scratch: BytePointer
) -> None:
    for i in range(0, size, GROUP):
        quantize_shorts(short_groups(scratch), load(key, i), load(key, i + LANES))
        for pair in range(GROUP // 2 + 1):  # The scale follows the pairs in both layouts.
            int32s(keys)[pair * COLUMNS + slot] = int32s(scratch)[pair]
        keys += KEY_GROUP


@kernel
def _cache_value(
    value: FloatPointer, size: int, values: BytePointer, slot: int, scratch: BytePointer
) -> float:
    """Returns its scale."""
    peaks = splat(TINY)
    for i in range(0, size, LANES):
        peaks = maximum(peaks, magnitude(load(value, i)))
    scale = largest(peaks) / BYTE_LIMIT
    for part in range(size // COLUMNS):
        low, high = load(value, part * COLUMNS), load(value, part * COLUMNS + LANES)
        store_bytes(scratch, low * (1.0 / scale), high * (1.0 / scale))
        # Four positions share each int32, and other threads may be writing the other three.
        lanes = values + part * VALUE_GROUP + slot // 4 * COLUMNS * 4 + slot % 4
        for column in range(COLUMNS):
            lanes[4 * column] = scratch[column]
    return scale


@task
def rotate(op: Rotate, index: int, rows: int, scratch: BytePointer) -> None:
    row, kv_head = divmod(index, op.heads.kv_count)
    size, sharing = op.heads.size, op.heads.query_count // op.heads.kv_count
    groups = size // GROUP
    target = op.target + (kv_head * op.heads.max_rows + row) * sharing * groups
    factor = op.query_scale * op.row_scales[row] if op.row_scales else op.query_scale
    for head in range(kv_head * sharing, (kv_head + 1) * sharing):
        query = op.queries + row * op.width + head * size
        _prepare(query, op.query_norm, op.angles, row)
        for i in range(0, size, GROUP):
            quantize_shorts(target, load(query, i) * factor, load(query, i + LANES) * factor)
            target += 1
    if not op.keys:
        return
    offset, position = row * op.width + kv_head * size, op.positions[row]
    keys, slot = keys_at(op.cache, row, position, kv_head), position % BLOCK
    _prepare(op.keys + offset, op.key_norm, op.angles, row)
    _cache_key(op.keys + offset, size, keys, slot, scratch)
    values = keys + groups * KEY_GROUP
    scale = _cache_value(op.values + offset, size, values, slot, scratch)
    if op.normalizes_values:
        scale *= inverse_rms(op.values + offset, op.key_norm)
    floats(values + groups * VALUE_GROUP)[slot] = scale
