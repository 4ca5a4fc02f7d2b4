"""A tile's loops and its floating-point arithmetic, which are the same on every processor.

For each group, a tile takes its panel's columns a *strip* at a time: as many as leave it a register
for each integer sum. A `Multiplier` makes those sums, and they are scaled and added to the totals.

A row's result is the same in a tile of any height: integer sums are exact, and groups are added
in order. That is why batching cannot change a reply.
"""

from typing import NamedTuple

from llvmlite import ir

from lastword.runners.cpu.instructions import Dot, InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import F32, I16, I32, I64, Builder, Value, vector
from lastword.runners.cpu.kernels.tiles.arm import Neon, NeonMatrix
from lastword.runners.cpu.kernels.tiles.multiplier import Multiplier, Plain, Strip, Sums
from lastword.runners.cpu.kernels.tiles.x86 import Avx2, Vnni
from lastword.runners.cpu.layout import (
    COLUMNS,
    GROUP,
    KEYS,
    LINE,
    ROW_SCALE,
    ROW_SUM,
    VALUES,
    Encoding,
)

_MULTIPLIERS: dict[Dot, type[Multiplier]] = {
    Dot.VNNI: Vnni,
    Dot.MULTIPLY_ADD: Avx2,
    Dot.NEON: Neon,
    Dot.NEON_MATRIX: NeonMatrix,
    Dot.PLAIN: Plain,
}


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


class Tile:
    """Writes the code for one height."""

    def __init__(self, b: Builder, isa: InstructionSet, encoding: Encoding, rows: int) -> None:
        self._b, self._isa, self._encoding, self._rows = b, isa, encoding, rows
        self._floats = vector(F32, isa.lanes)
        self._row_vectors = self._strip_vectors = COLUMNS // isa.lanes
        while (rows + 1) * self._strip_vectors > isa.registers:
            self._strip_vectors //= 2
        # With a single strip, every index into this is a constant, so it lives in registers.
        self._totals = emit.stack(b, self._floats, rows * self._row_vectors)

    def write(self, a: Arguments) -> None:
        b, rows = self._b, range(self._rows)
        sources = [b.add(a.source, b.mul(a.source_stride, I64(row))) for row in rows]
        targets = [b.add(a.target, b.mul(a.target_stride, I64(row))) for row in rows]
        cells = [
            (self._total(row, I64(index)), targets[row], index * self._isa.lanes * 4)
            for row in rows
            for index in range(self._row_vectors)
        ]
        # Stores of a constant would become a call to `memset`.
        zero = emit.broadcast(b, b.bitcast(emit.pinned(b, I32(0), "r"), F32), self._isa.lanes)
        for total, _, _ in cells:
            b.store(zero, total)
        with b.if_then(b.trunc(a.accumulate, ir.IntType(1))):
            for total, target, offset in cells:
                b.store(emit.read(b, self._floats, target, offset), total)
        with emit.repeat(b, a.groups) as group:
            self._add_group(a, sources, group)
        for total, target, offset in cells:
            emit.write(b, b.load(total), target, offset)

    def _total(self, row: int, index: Value) -> Value:
        return self._b.gep(self._totals, [self._b.add(index, I64(row * self._row_vectors))])

    def _add_group(self, a: Arguments, sources: list[Value], group: Value) -> None:
        b, isa, encoding = self._b, self._isa, self._encoding
        with emit.repeat(b, a.lines) as line:
            lines_done = b.add(b.mul(group, a.lines), line)
            emit.prefetch(b, b.add(a.ahead, b.mul(lines_done, I64(LINE))))
        if encoding is VALUES:
            panel = emit.read(b, I64, b.add(a.panel, b.mul(group, I64(8))))
        else:
            panel = b.add(a.panel, b.mul(group, I64(encoding.panel_group)))
        inputs = [b.add(source, b.mul(group, I64(encoding.row_group))) for source in sources]
        multiplier = _MULTIPLIERS[isa.dot](b, isa, encoding, inputs)
        vectors = self._strip_vectors
        if vectors == self._row_vectors:
            self._add_strip(multiplier, Strip(panel, I64(0), vectors))
            return
        with emit.repeat(b, I64(self._row_vectors // vectors)) as index:
            self._add_strip(multiplier, Strip(panel, b.mul(index, I64(vectors)), vectors))

    def _add_strip(self, multiplier: Multiplier, strip: Strip) -> None:
        b, coding = self._b, self._encoding.coding
        products = self._scaled_by_column(multiplier, strip)
        minimums = self._column_numbers(strip, 1) if coding and coding.has_minimums else []
        for row in range(self._rows):
            scale = multiplier.row_word(F32, row, ROW_SCALE)
            summed = multiplier.row_word(F32, row, ROW_SUM)
            for index in range(strip.vectors):
                total = self._total(row, b.add(strip.first, I64(index)))
                grown = emit.multiply_add(b, products[row, index], scale, b.load(total))
                if minimums:
                    grown = emit.multiply_add(b, summed, minimums[index], grown)
                b.store(grown, total)

    def _scaled_by_column(self, multiplier: Multiplier, strip: Strip) -> Sums:
        """The integer sums of each part of the group times its scales, added together."""
        b, encoding = self._b, self._encoding
        parts = encoding.coding.scales if encoding.coding else 1
        quads = GROUP * encoding.item_bytes // 4 // parts
        scaled: Sums = {}
        for part in range(parts):
            sums = multiplier.sums(strip, range(part * quads, (part + 1) * quads))
            scales = self._column_numbers(strip, part) if encoding.scale_bytes else []
            for (row, index), exact in sums.items():
                value = b.sitofp(exact, self._floats)
                if part:
                    value = emit.multiply_add(b, value, scales[index], scaled[row, index])
                elif scales:
                    value = b.fmul(value, scales[index])
                scaled[row, index] = value
        return scaled

    def _column_numbers(self, strip: Strip, which: int) -> list[Value]:
        """A strip's share of one of the lists of scales or minimums that end a panel group."""
        b, lanes = self._b, self._isa.lanes
        size = 4 if self._encoding is KEYS else 2
        address = b.add(strip.panel, b.mul(strip.first, I64(lanes * size)))
        start = self._encoding.panel_items + which * COLUMNS * size
        offsets = [start + index * lanes * size for index in range(strip.vectors)]
        if self._encoding is KEYS:
            return [emit.read(b, self._floats, address, offset) for offset in offsets]
        return [self._read_halves(address, offset) for offset in offsets]

    def _read_halves(self, address: Value, offset: int) -> Value:
        b, lanes, floats = self._b, self._isa.lanes, self._floats
        if self._isa.dot is not Dot.PLAIN:
            return b.fpext(emit.read(b, vector(ir.HalfType(), lanes), address, offset), floats)
        # Without a float16 instruction: move the bits of a half, then fix the exponent.
        bits = b.sext(emit.read(b, vector(I16, lanes), address, offset), vector(I32, lanes))
        kept = emit.constant(bits.type, ~0x70000000)
        moved = b.bitcast(b.and_(b.shl(bits, emit.constant(bits.type, 13)), kept), floats)
        return b.fmul(moved, emit.constant(floats, 2.0**112))
