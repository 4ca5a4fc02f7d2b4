"""Integer products on x86, whose byte multiplications take one unsigned side and one signed.

Rows are signed, so a weight is taken as its level plus a *bias*, and its sum starts from minus the
bias times the sum of the row. In attention's values the rows are the unsigned side.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I32, Value
from lastword.runners.cpu.kernels.tiles.multiplier import Multiplier, Sums
from lastword.runners.cpu.kernels.tiles.panel import Strip
from lastword.runners.cpu.layout import (
    GROUP,
    KEYS,
    NARROW_BIAS,
    OFFSET_BIAS,
    ROW_HALF_OFFSET,
    ROW_NARROW_OFFSET,
    ROW_OFFSET,
    ROW_STEPS,
    SUBTOTAL_LIMIT,
)

_HALVES = ((range(4), ROW_HALF_OFFSET), (range(4, 8), ROW_OFFSET))
"""With AVX2, the quads of each half of a group, and the word that has their offsets."""


class _X86(Multiplier):
    @property
    def bias(self) -> int:
        """The least power of two that leaves no level negative, or zero if none is."""
        lowest = min(self.encoding.coding.levels) if self.encoding.coding else 0
        return 1 << (-lowest - 1).bit_length() if lowest else 0

    def shifted(self, word: Value, count: int) -> Value:
        """x86 cannot shift single bytes."""
        moved = self.b.lshr(self.b.bitcast(word, self.words), emit.constant(self.words, count))
        return self.b.bitcast(moved, self.octets)

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        name = {8: "llvm.x86.avx2.pshuf.b", 16: "llvm.x86.avx512.pshuf.b.512"}[self.isa.lanes]
        tables = ir.Constant(self.octets, list(table) * (self.isa.lanes // 4))
        return emit.call(self.b, name, self.octets, tables, codes)


class Vnni(_X86):
    """One instruction multiplies a quad and adds it to a sum."""

    def sums(self, strip: Strip, quads: range) -> Sums:
        b, sums = self.b, self._starts(strip, quads)
        instruction = "vpdpwssd" if self.encoding is KEYS else "vpdpbusd"
        name = f"llvm.x86.avx512.{instruction}.{self.isa.lanes * 32}"
        for quad in quads:
            columns = [b.bitcast(each, self.words) for each in self.operands(strip, quad)]
            for row, source in enumerate(self.inputs):
                items = self.spread(I32, source, 4 * quad)
                for index, column in enumerate(columns):
                    sides = (column, items) if self.encoding.coding else (items, column)
                    sums[row, index] = emit.call(b, name, self.words, sums[row, index], *sides)
        return sums

    def _start(self, row: int, quads: range) -> Value:
        """What undoes the bias, in each lane of a row's sums."""
        b = self.b
        if not self.bias:
            return emit.constant(self.words, 0)
        offset = self.row_word(I32, row, ROW_OFFSET)
        if self.bias == OFFSET_BIAS:
            return offset
        if len(quads) < GROUP // 4:
            first_half = self.row_word(I32, row, ROW_HALF_OFFSET)
            offset = b.sub(emit.pinned(b, offset, "v"), first_half) if quads.start else first_half
        # Unless it is pinned, LLVM shifts the scalar, which then has to cross to a vector register.
        shift = (OFFSET_BIAS // self.bias).bit_length() - 1
        return b.ashr(emit.pinned(b, offset, "v"), emit.constant(self.words, shift))

    def _starts(self, strip: Strip, quads: range) -> Sums:
        by_row = [self._start(row, quads) for row in range(len(self.inputs))]
        return {(row, index): by_row[row] for row, index in self.zeros(strip)}


class Avx2(_X86):
    """`vpmaddubsw` adds each pair of byte products in 16 bits. Widening costs as much again.

    So subtotals stay in 16 bits for as long as they can, and rows are rounded such that they fit:

    - No pair of a row's neighbours adds up to more than `PAIR_LIMIT`, so no product saturates.
    - In half a group, a subtotal's integers have magnitudes of at most `SUBTOTAL_LIMIT` in all. It
      may wrap around on the way, but with its offset it is the sum for signed levels, which fits.
    - With *narrow* weights, the sum for a whole group fits.

    Widening is a multiplication, so it applies each subtotal's step at no cost. Beside an outlier,
    those steps win back more precision than the limits take.

    Products and sums are pinned. Otherwise LLVM regroups the additions into trees, which need more
    registers than there are.
    """

    @property
    def _is_narrow(self) -> bool:
        coding = self.encoding.coding
        if coding is None or coding.scales > 1:
            return False
        return max(map(abs, coding.levels)) * 2 * SUBTOTAL_LIMIT < 2**15

    @property
    def bias(self) -> int:
        return super().bias if self._is_narrow else OFFSET_BIAS

    def sums(self, strip: Strip, quads: range) -> Sums:
        b = self.b
        if not self.encoding.coding:
            multiply = self._pairs_of_shorts if self.encoding is KEYS else self._weighted_values
            return self._add(self.zeros(strip), strip, quads, multiply)
        if self._is_narrow:
            return self._widened(strip, quads, ROW_NARROW_OFFSET, self.bias // NARROW_BIAS)
        sums, *others = (
            self._widened(strip, half, word, 1) for half, word in _HALVES if half.start in quads
        )
        for other in others:
            sums = {cell: emit.pinned(b, b.add(other[cell], sums[cell]), "x") for cell in sums}
        return sums

    def _widened(self, strip: Strip, quads: range, offset_word: int, offset_times: int) -> Sums:
        b, nothing = self.b, dict.fromkeys(self.zeros(strip), emit.constant(self.shorts, 0))
        sums = self._add(nothing, strip, quads, self._pairs_of_bytes)
        for row in range(len(self.inputs)):
            steps = self.row_word(I32, row, ROW_STEPS)
            offsets = b.bitcast(self.row_word(I32, row, offset_word), self.shorts)
            offsets = b.mul(offsets, emit.constant(self.shorts, offset_times))
            for index in range(strip.vectors):
                subtotals = b.add(sums[row, index], offsets)
                sums[row, index] = emit.pinned(b, self._pairs_of_shorts(subtotals, steps), "x")
        return sums

    def _add(
        self, sums: Sums, strip: Strip, quads: range, multiply: Callable[[Value, Value], Value]
    ) -> Sums:
        b = self.b
        for quad in quads:
            operands = self.operands(strip, quad)
            for row, source in enumerate(self.inputs):
                items = self.spread(I32, source, 4 * quad)
                products = [emit.pinned(b, multiply(operand, items), "x") for operand in operands]
                for index, product in enumerate(products):
                    sums[row, index] = emit.pinned(b, b.add(sums[row, index], product), "x")
        return sums

    def _weighted_values(self, values: Value, weights: Value) -> Value:
        pairs = self._pairs_of_bytes(weights, values)
        return self._pairs_of_shorts(pairs, emit.constant(self.shorts, 1))

    def _pairs_of_bytes(self, unsigned: Value, signed: Value) -> Value:
        sides = (self.b.bitcast(side, self.octets) for side in (unsigned, signed))
        return emit.call(self.b, "llvm.x86.avx2.pmadd.ub.sw", self.shorts, *sides)

    def _pairs_of_shorts(self, first: Value, second: Value) -> Value:
        sides = (self.b.bitcast(side, self.shorts) for side in (first, second))
        return emit.call(self.b, "llvm.x86.avx2.pmadd.wd", self.words, *sides)
