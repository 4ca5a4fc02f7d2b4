"""Integer products on x86, whose byte multiplications take one unsigned side and one signed.

Rows are signed, so a weight is taken as its level plus a *bias*, and its sum starts from minus the
bias times the sum of the row. In attention's values the rows are the unsigned side.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I32, Value
from lastword.runners.cpu.kernels.tiles.multiplier import Multiplier, Strip, Sums
from lastword.runners.cpu.layout import (
    GROUP,
    KEYS,
    OFFSET_BIAS,
    PAIR_LIMIT,
    ROW_HALF_OFFSET,
    ROW_OFFSET,
    VALUES,
)


class _X86(Multiplier):
    @property
    def bias(self) -> int:
        """The least power of two that leaves no level negative, or zero if none is."""
        lowest = min(self.encoding.coding.levels) if self.encoding.coding else 0
        return 1 << (-lowest - 1).bit_length() if lowest else 0

    def start(self, row: int, quads: range) -> Value:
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

    def starts(self, strip: Strip, quads: range) -> Sums:
        by_row = [self.start(row, quads) for row in range(len(self.inputs))]
        return {(row, index): by_row[row] for row, index in self.zeros(strip)}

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
        b, sums = self.b, self.starts(strip, quads)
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


class Avx2(_X86):
    """`vpmaddubsw` adds each pair of byte products in 16 bits, and would saturate.

    So rows are rounded such that no pair of neighbours adds up to more than `PAIR_LIMIT`. A pair of
    products is then at most that times the largest weight, which fits even at 8 bits. Narrower
    weights are added up in 16 bits for as many quads as fit, which is all that share a scale.

    Products and sums are pinned. Otherwise LLVM regroups the additions into trees, which need more
    registers than there are.
    """

    def sums(self, strip: Strip, quads: range) -> Sums:
        b, coding = self.b, self.encoding.coding
        fits_16_bits = coding and (max(coding.levels) + self.bias) * PAIR_LIMIT * len(quads) < 2**15
        if not fits_16_bits:
            multiply = self._pairs_of_shorts if self.encoding is KEYS else self._quads_of_bytes
            return self._add(self.starts(strip, quads), strip, quads, multiply)
        nothing = dict.fromkeys(self.zeros(strip), emit.constant(self.shorts, 0))
        sums = self._add(nothing, strip, quads, self._pairs_of_bytes)
        for row in range(len(self.inputs)):
            start = self.start(row, quads)
            for index in range(strip.vectors):
                sums[row, index] = emit.pinned(
                    b, b.add(self._widened(sums[row, index]), start), "x"
                )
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

    def _quads_of_bytes(self, operand: Value, items: Value) -> Value:
        return self._widened(self._pairs_of_bytes(operand, items))

    def _widened(self, pairs: Value) -> Value:
        return self._pairs_of_shorts(pairs, emit.constant(self.shorts, 1))

    def _pairs_of_bytes(self, operand: Value, items: Value) -> Value:
        unsigned_first = (items, operand) if self.encoding is VALUES else (operand, items)
        sides = (self.b.bitcast(side, self.octets) for side in unsigned_first)
        return emit.call(self.b, "llvm.x86.avx2.pmadd.ub.sw", self.shorts, *sides)

    def _pairs_of_shorts(self, first: Value, second: Value) -> Value:
        sides = (self.b.bitcast(side, self.shorts) for side in (first, second))
        return emit.call(self.b, "llvm.x86.avx2.pmadd.wd", self.words, *sides)
