"""A tile's loops and its floating-point arithmetic, which are the same on every processor.

For each group, a tile takes its panel's columns a *strip* at a time: as many as leave it a register
for each integer sum. A `Multiplier` makes those sums, and they are scaled and added to the totals.

A *stack* is several tiles that take each group in turn. Weights of fewer than 8 bits are widened
once for all of them, into the function's frame.

A row's result is the same in a tile of any height: integer sums are exact, and groups are added
in order. That is why batching cannot change a reply.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from lastword.runners.cpu.instructions import Dot, InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import F32, I8, I16, I32, I64, Builder, Value, vector
from lastword.runners.cpu.kernels.tiles.arm import Neon, NeonMatrix
from lastword.runners.cpu.kernels.tiles.multiplier import Multiplier, Plain, Sums
from lastword.runners.cpu.kernels.tiles.panel import CachePanel, MatrixPanel, PanelGroup, Strip
from lastword.runners.cpu.kernels.tiles.x86 import Avx2, Vnni
from lastword.runners.cpu.layout import COLUMNS, GROUP, LINE, ROW_SCALE, ROW_SUM, VALUES, Encoding

_MULTIPLIERS: dict[Dot, type[Multiplier]] = {
    Dot.VNNI: Vnni,
    Dot.MULTIPLY_ADD: Avx2,
    Dot.NEON: Neon,
    Dot.NEON_MATRIX: NeonMatrix,
    Dot.PLAIN: Plain,
}


class Arguments(NamedTuple):
    """Those of the panel follow these."""

    rows: Value
    source: Value
    source_stride: Value
    groups: Value
    target: Value
    target_stride: Value
    accumulate: Value


class Tile:
    """Writes the code for one height, or for a stack of several tiles of that height."""

    def __init__(
        self, b: Builder, isa: InstructionSet, encoding: Encoding, rows: int, tiles: int = 1
    ) -> None:
        self._b, self._isa, self._encoding, self._rows = b, isa, encoding, rows
        self._tiles = tiles
        coding = encoding.coding
        self._parts, self._has_minimums = (
            (coding.scales, coding.has_minimums) if coding else (1, False)
        )
        self._floats = vector(F32, isa.lanes)
        self._row_vectors = self._strip_vectors = COLUMNS // isa.lanes
        while (rows + 1) * self._strip_vectors > isa.registers:
            self._strip_vectors //= 2
        # With a single strip, every index into this is a constant, so it lives in registers.
        self._totals = emit.stack(b, self._floats, tiles * rows * self._row_vectors)

    def write(self, a: Arguments, panel: CachePanel | MatrixPanel) -> None:
        b, encoding = self._b, self._encoding
        # Stores of a constant would become a call to `memset`.
        zero = emit.broadcast(b, b.bitcast(emit.pinned(b, I32(0), "r"), F32), self._isa.lanes)
        with self._each_tile() as top:
            for total, target, offset in self._cells(a, top):
                b.store(zero, total)
                # A matrix's target is often in a far cache, and a store that misses blocks later ones.
                if encoding.coding and offset % LINE == 0:
                    emit.prefetch(b, b.add(target, I64(offset)))
        with emit.repeat(b, a.groups) as number:
            if self._isa.prefetches_weights or not encoding.coding:
                panel.prefetch(b, encoding, number)
            self._add_group(a, panel.group(b, encoding, number), number)
        with self._each_tile() as top:
            cells = self._cells(a, top)
            with b.if_then(b.trunc(a.accumulate, ir.IntType(1))):
                for total, target, offset in cells:
                    b.store(
                        b.fadd(b.load(total), emit.read(b, self._floats, target, offset)), total
                    )
            for total, target, offset in cells:
                emit.write(b, b.load(total), target, offset)

    @contextmanager
    def _each_tile(self) -> Iterator[Value]:
        """Yields the tile's first row."""
        if self._tiles == 1:
            yield I64(0)
            return
        with emit.repeat(self._b, I64(self._tiles)) as tile:
            yield self._b.mul(tile, I64(self._rows))

    @contextmanager
    def _each_strip(self, group: PanelGroup) -> Iterator[Strip]:
        vectors = self._strip_vectors
        if vectors == self._row_vectors:
            yield Strip(group, I64(0), vectors)
            return
        with emit.repeat(self._b, I64(self._row_vectors // vectors)) as index:
            yield Strip(group, self._b.mul(index, I64(vectors)), vectors)

    def _cells(self, a: Arguments, top: Value) -> list[tuple[Value, Value, int]]:
        """Each total, with the address and the offset of its place in the target."""
        return [
            (self._total(top, row, I64(index)), target, index * self._isa.lanes * 4)
            for row, target in enumerate(self._row_addresses(a.target, a.target_stride, top))
            for index in range(self._row_vectors)
        ]

    def _row_addresses(self, start: Value, stride: Value, top: Value) -> list[Value]:
        b = self._b
        first = b.add(start, b.mul(stride, top))
        return [b.add(first, b.mul(stride, I64(row))) for row in range(self._rows)]

    def _total(self, top: Value, row: int, index: Value) -> Value:
        b = self._b
        first = b.gep(self._totals, [b.add(b.mul(top, I64(self._row_vectors)), index)])
        return b.gep(first, [I64(row * self._row_vectors)])

    def _add_group(self, a: Arguments, group: PanelGroup, number: Value) -> None:
        b, isa, encoding = self._b, self._isa, self._encoding
        source = b.add(a.source, b.mul(number, I64(encoding.row_group)))
        if self._tiles > 1 and encoding.bits < 8:
            group = self._widened(_MULTIPLIERS[isa.dot](b, isa, encoding, []), group)
        with self._each_tile() as top:
            inputs = self._row_addresses(source, a.source_stride, top)
            multiplier = _MULTIPLIERS[isa.dot](b, isa, encoding, inputs)
            with self._each_strip(group) as strip:
                self._add_strip(multiplier, strip, top)

    def _widened(self, multiplier: Multiplier, group: PanelGroup) -> PanelGroup:
        b, whole = self._b, Strip(group, I64(0), self._row_vectors)
        quads, lists = GROUP // 4, self._parts + self._has_minimums
        frame = emit.stack(b, self._floats, (quads + lists) * whole.vectors)
        # Pinned, so that LLVM leaves them in memory.
        start = emit.pinned(b, b.ptrtoint(frame, I64), "r")
        for line in range(quads + lists):
            if line < quads:
                vectors = multiplier.operands(whole, line)
            else:
                vectors = self._column_numbers(whole, line - quads)
            for index, each in enumerate(vectors):
                emit.write(b, each, start, (line * COLUMNS + index * self._isa.lanes) * 4)
        return PanelGroup.plain(b, start, quads)

    def _add_strip(self, multiplier: Multiplier, strip: Strip, top: Value) -> None:
        b, minimums = self._b, []
        products = self._scaled_by_column(multiplier, strip)
        if self._has_minimums:
            minimums = self._column_numbers(strip, self._parts)
        for row in range(self._rows):
            scale = multiplier.row_word(F32, row, ROW_SCALE)
            summed = multiplier.row_word(F32, row, ROW_SUM)
            for index in range(strip.vectors):
                total = self._total(top, row, b.add(strip.first, I64(index)))
                grown = emit.multiply_add(b, products[row, index], scale, b.load(total))
                if minimums:
                    grown = emit.multiply_add(b, summed, minimums[index], grown)
                b.store(grown, total)

    def _scaled_by_column(self, multiplier: Multiplier, strip: Strip) -> Sums:
        """The integer sums of each part of the group times its scales, added together."""
        b, encoding = self._b, self._encoding
        quads = GROUP * encoding.item_bytes // 4 // self._parts
        scaled: Sums = {}
        for part in range(self._parts):
            sums = multiplier.sums(strip, range(part * quads, (part + 1) * quads))
            scales = [] if encoding is VALUES else self._column_numbers(strip, part)
            for (row, index), exact in sums.items():
                value = b.sitofp(exact, self._floats)
                if part:
                    value = emit.multiply_add(b, value, scales[index], scaled[row, index])
                elif scales:
                    value = b.fmul(value, scales[index])
                scaled[row, index] = value
        return scaled

    def _column_numbers(self, strip: Strip, which: int) -> list[Value]:
        """A strip's scales for one part of its group. After the last part come its minimums."""
        b, coding = self._b, strip.group.coding
        if coding is None:
            return self._read(F32, strip, strip.group.numbers, which)
        if coding.has_superblocks:
            integers = self._read(I8, strip, strip.group.numbers, which)
            factors = self._read(F32, strip, strip.group.factors, which // self._parts)
            pairs = zip(integers, factors, strict=True)
            return [b.fmul(b.sitofp(integer, self._floats), factor) for integer, factor in pairs]
        return [
            self._from_half(bits) for bits in self._read(I16, strip, strip.group.numbers, which)
        ]

    def _read(self, kind: ir.Type, strip: Strip, start: Value, which: int) -> list[Value]:
        """A strip's share of one of the lists at `start`, which have an item for each column."""
        b, lanes, size = self._b, self._isa.lanes, 4 if kind is F32 else kind.width // 8
        address = b.add(start, b.mul(strip.first, I64(lanes * size)))
        offsets = [(which * COLUMNS + index * lanes) * size for index in range(strip.vectors)]
        return [emit.read(b, vector(kind, lanes), address, offset) for offset in offsets]

    def _from_half(self, bits: Value) -> Value:
        b, lanes, floats = self._b, self._isa.lanes, self._floats
        if self._isa.dot is not Dot.PLAIN:
            return b.fpext(b.bitcast(bits, vector(ir.HalfType(), lanes)), floats)
        # Without a float16 instruction: move the bits of a half, then fix the exponent.
        bits = b.sext(bits, vector(I32, lanes))
        kept = emit.constant(bits.type, ~0x70000000)
        moved = b.bitcast(b.and_(b.shl(bits, emit.constant(bits.type, 13)), kept), floats)
        return b.fmul(moved, emit.constant(floats, 2.0**112))
