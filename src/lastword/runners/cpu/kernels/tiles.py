"""The register tile: a few rows times one panel. All that depends on the processor is here.

A row's result is the same in a tile of any height: integer sums are exact, and groups are added
in order. That is why batching cannot change a reply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, assert_never

from llvmlite import ir

from lastword.runners.cpu.instructions import Dot, InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import F32, I8, I16, I32, I64, Builder, Value, vector
from lastword.runners.cpu.layout import (
    COLUMNS,
    GROUP,
    KEYS,
    LANES,
    LINE,
    NIBBLES,
    VALUES,
    WEIGHTS,
    Encoding,
)


class Arguments(NamedTuple):
    rows: Value
    source: Value
    source_stride: Value
    panel: Value
    groups: Value
    target: Value
    target_stride: Value
    accumulate: Value
    ahead: Value
    """Where to prefetch from, `lines` cache lines for each group."""
    lines: Value


def module_for(isa: InstructionSet) -> Any:
    """An LLVM module that defines the tiles, `tile_rows` and `spin_hint`."""
    module = ir.Module("tiles")
    for encoding in (WEIGHTS, NIBBLES, KEYS, VALUES):
        b = _define(module, f"tile_{encoding.name}", len(Arguments._fields))
        b.function.attributes.add("noinline")
        arguments = Arguments(*b.function.args)
        done = b.append_basic_block()
        by_height = b.switch(arguments.rows, done)
        for rows in range(1, isa.rows + 1):
            b.position_at_end(b.append_basic_block())
            by_height.add_case(I64(rows), b.block)
            width = COLUMNS if rows * COLUMNS <= isa.sums * LANES else LANES
            for first in range(0, COLUMNS, width):
                _tile(b, isa, encoding, arguments, rows, range(first, first + width, isa.lanes))
            b.branch(done)
        b.position_at_end(done)
        b.ret(I64(0))

    _define(module, "tile_rows", 0).ret(I64(isa.rows))

    b = _define(module, "spin_hint", 0)
    if isa.machine == "x86_64":
        emit.call(b, "llvm.x86.sse2.pause", emit.VOID)
    elif isa.machine == "aarch64":
        emit.call(b, "llvm.aarch64.hint", emit.VOID, I32(1))
    b.ret(I64(0))
    return module


def _define(module: Any, name: str, arity: int) -> Builder:
    function = ir.Function(module, ir.FunctionType(I64, [I64] * arity), name)
    return ir.IRBuilder(function.append_basic_block())


@contextmanager
def _repeat(b: Builder, count: Value) -> Iterator[Value]:
    """A loop that runs at least once, and yields its index."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.branch(body)
    b.position_at_end(body)
    index = b.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following = b.add(index, I64(1))
    index.add_incoming(following, b.block)
    branch = b.cbranch(b.icmp_signed("<", following, count), body, after)
    rolled = b.module.add_metadata([ir.MetaDataString(b.module, "llvm.loop.unroll.disable")])
    loop = b.module.add_metadata([ir.MetaDataString(b.module, body.name + b.function.name)])
    loop.operands = (loop, rolled)
    branch.set_metadata("llvm.loop", loop)
    b.position_at_end(after)


def _tile(
    b: Builder, isa: InstructionSet, encoding: Encoding, a: Arguments, rows: int, columns: range
) -> None:
    floats = vector(F32, isa.lanes)
    sources = [b.add(a.source, b.mul(a.source_stride, I64(row))) for row in range(rows)]
    targets = [b.add(a.target, b.mul(a.target_stride, I64(row))) for row in range(rows)]
    with b.goto_entry_block():
        totals = {(row, column): b.alloca(floats) for row in range(rows) for column in columns}
    for total in totals.values():
        b.store(emit.constant(floats, 0), total)
    with b.if_then(b.trunc(a.accumulate, ir.IntType(1))):
        for (row, column), total in totals.items():
            b.store(emit.read(b, floats, targets[row], column * 4), total)

    with _repeat(b, a.groups) as group:
        if columns.start == 0:
            with _repeat(b, a.lines) as line:
                lines_done = b.add(b.mul(group, a.lines), line)
                emit.prefetch(b, b.add(a.ahead, b.mul(lines_done, I64(LINE))))
        if encoding is VALUES:
            panel = emit.read(b, I64, b.add(a.panel, b.mul(group, I64(8))))
        else:
            panel = b.add(a.panel, b.mul(group, I64(encoding.panel_group)))
        inputs = [b.add(source, b.mul(group, I64(encoding.row_group))) for source in sources]
        for (row, column), exact in _group_sums(b, isa, encoding, inputs, panel, columns).items():
            row_scale = emit.read(b, F32, inputs[row], GROUP * encoding.item_bytes)
            scale = emit.broadcast(b, row_scale, isa.lanes)
            if encoding.scale_bytes:
                scale = b.fmul(scale, _column_scales(b, isa, encoding, panel, column))
            total = totals[row, column]
            grown = emit.multiply_add(b, b.sitofp(exact, floats), scale, b.load(total))
            if encoding is NIBBLES:
                summed = emit.broadcast(b, emit.read(b, F32, inputs[row], GROUP + 8), isa.lanes)
                grown = emit.multiply_add(
                    b, summed, _column_scales(b, isa, encoding, panel, COLUMNS + column), grown
                )
            b.store(grown, total)

    for (row, column), total in totals.items():
        emit.write(b, b.load(total), targets[row], column * 4)


def _group_sums(
    b: Builder,
    isa: InstructionSet,
    encoding: Encoding,
    inputs: list[Value],
    panel: Value,
    columns: range,
) -> dict[tuple[int, int], Value]:
    """The integer products of one group, by row and first column."""
    integers = vector(I32, isa.lanes)
    item_bytes = GROUP * encoding.item_bytes
    unsigned_panel = encoding is WEIGHTS and isa.dot is Dot.VNNI
    sums = {}
    for row, source in enumerate(inputs):
        start = emit.read(b, I32, source, item_bytes + 4) if unsigned_panel else I32(0)
        sums.update({(row, column): emit.broadcast(b, start, isa.lanes) for column in columns})
    dots = {WEIGHTS: _dot_weights, NIBBLES: _dot_nibbles, KEYS: _dot_shorts, VALUES: _dot_bytes}
    dot = dots[encoding]
    for offset in range(0, item_bytes, 4):
        stored = {
            column: _stored(b, integers, encoding, panel, offset, column) for column in columns
        }
        for row, source in enumerate(inputs):
            items = emit.broadcast(b, emit.read(b, I32, source, offset), isa.lanes)
            for column in columns:
                sums[row, column] = dot(b, isa, sums[row, column], items, stored[column])
        if isa.dot is Dot.MULTIPLY_ADD:
            # An empty instruction that holds each sum in its register. Without it, LLVM regroups
            # the additions into trees, which need more registers than there are.
            same = ir.FunctionType(integers, [integers])
            sums = {key: b.asm(same, "", "=x,0", [value], True) for key, value in sums.items()}
    return sums


def _stored(
    b: Builder, kind: Any, encoding: Encoding, panel: Value, offset: int, column: int
) -> Value:
    """The columns' items for the four bytes at an offset into a row group."""
    if encoding is not NIBBLES:
        return emit.read(b, kind, panel, offset * COLUMNS + column * 4)
    both = emit.read(b, kind, panel, offset // 8 * 4 * COLUMNS + column * 4)
    return b.and_(b.lshr(both, emit.constant(kind, offset % 8)), emit.constant(kind, 0x0F0F0F0F))


def _column_scales(
    b: Builder, isa: InstructionSet, encoding: Encoding, panel: Value, column: int
) -> Value:
    floats = vector(F32, isa.lanes)
    if encoding is KEYS:
        return emit.read(b, floats, panel, encoding.panel_items + column * 4)
    offset = encoding.panel_items + column * 2
    if isa.dot is not Dot.PLAIN:
        return b.fpext(emit.read(b, vector(ir.HalfType(), isa.lanes), panel, offset), floats)
    # Without a float16 instruction: move the bits of a half, then fix the exponent.
    bits = b.sext(emit.read(b, vector(I16, isa.lanes), panel, offset), vector(I32, isa.lanes))
    kept = emit.constant(bits.type, ~0x70000000)
    moved = b.bitcast(b.and_(b.shl(bits, emit.constant(bits.type, 13)), kept), floats)
    return b.fmul(moved, emit.constant(floats, 2.0**112))


def _dot_weights(
    b: Builder, isa: InstructionSet, sums: Value, items: Value, stored: Value
) -> Value:
    if isa.dot is Dot.VNNI:
        return _dot_bytes(b, isa, sums, stored, items)
    octets = vector(I8, isa.lanes * 4)
    weights = b.xor(b.bitcast(stored, octets), emit.constant(octets, -128))
    if isa.dot is Dot.MULTIPLY_ADD:
        # Moving the weight's sign to the input keeps a pair of products within 16 bits.
        items = emit.call(b, "llvm.x86.avx2.psign.b", octets, b.bitcast(items, octets), weights)
        weights = emit.call(b, "llvm.abs.v32i8", octets, weights, ir.IntType(1)(0))
    return _dot_bytes(b, isa, sums, weights, items)


def _dot_nibbles(
    b: Builder, isa: InstructionSet, sums: Value, items: Value, stored: Value
) -> Value:
    return _dot_bytes(b, isa, sums, stored, items)


def _dot_bytes(b: Builder, isa: InstructionSet, sums: Value, first: Value, second: Value) -> Value:
    """On x86 the first bytes are read as unsigned. Elsewhere both are signed."""
    left, right = (b.bitcast(value, vector(I8, isa.lanes * 4)) for value in (first, second))
    match isa.dot:
        case Dot.VNNI:
            name = f"llvm.x86.avx512.vpdpbusd.{isa.lanes * 32}"
            return emit.call(b, name, sums.type, sums, first, second)
        case Dot.MULTIPLY_ADD:
            pairs = emit.call(b, "llvm.x86.avx2.pmadd.ub.sw", vector(I16), left, right)
            return _dot_shorts(b, isa, sums, pairs, emit.constant(pairs.type, 1))
        case Dot.NEON:
            return emit.call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, left, right)
        case Dot.PLAIN:
            return _dot_plain(b, sums, left, right)
        case _:
            assert_never(isa.dot)


def _dot_shorts(b: Builder, isa: InstructionSet, sums: Value, first: Value, second: Value) -> Value:
    left, right = (b.bitcast(value, vector(I16, isa.lanes * 2)) for value in (first, second))
    match isa.dot:
        case Dot.VNNI:
            name = f"llvm.x86.avx512.vpdpwssd.{isa.lanes * 32}"
            return emit.call(b, name, sums.type, sums, first, second)
        case Dot.MULTIPLY_ADD:
            return b.add(sums, emit.call(b, "llvm.x86.avx2.pmadd.wd", sums.type, left, right))
        case Dot.NEON | Dot.PLAIN:
            return _dot_plain(b, sums, left, right)
        case _:
            assert_never(isa.dot)


def _dot_plain(b: Builder, sums: Value, left: Value, right: Value) -> Value:
    wide = vector(I32, left.type.count)
    products = b.mul(b.sext(left, wide), b.sext(right, wide))
    while (count := products.type.count) > sums.type.count:
        even, odd = (emit.pick(b, products, range(first, count, 2)) for first in (0, 1))
        products = b.add(even, odd)
    return b.add(sums, products)
