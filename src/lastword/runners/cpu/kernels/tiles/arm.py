"""Integer products on Arm, where both sides are signed."""

from collections.abc import Sequence

from llvmlite import ir

from lastword.runners.cpu.instructions import InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I64, Builder, Value, vector
from lastword.runners.cpu.kernels.tiles.multiplier import Multiplier, Sums
from lastword.runners.cpu.kernels.tiles.panel import Strip
from lastword.runners.cpu.layout import GROUP, KEYS, Encoding

_REGISTER = 16
"""Bytes in a register, which is four quads."""


class Neon(Multiplier):
    """`sdot` and `smlal` take their second side from a lane, so a row is loaded four quads at once."""

    def sums(self, strip: Strip, quads: range) -> Sums:
        b, sums = self.b, self.zeros(strip)
        add_quad = self._add_shorts if self.encoding is KEYS else self._add_bytes
        for first in quads[::4]:
            rows = [emit.read(b, self.words, source, 4 * first) for source in self.inputs]
            for lane in range(4):
                for index, column in enumerate(self.operands(strip, first + lane)):
                    for row, items in enumerate(rows):
                        grown = add_quad(sums[row, index], column, items, lane)
                        sums[row, index] = emit.pinned(b, grown, "w")
        return sums

    def _add_bytes(self, total: Value, column: Value, items: Value, lane: int) -> Value:
        quad = self.b.bitcast(emit.pick(self.b, items, [lane] * 4), self.octets)
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return emit.call(self.b, name, self.words, total, column, quad)

    def _add_shorts(self, total: Value, column: Value, items: Value, lane: int) -> Value:
        b = self.b
        for parity in (0, 1):
            keys = emit.pick(b, b.bitcast(column, self.shorts), range(parity, 8, 2))
            query = emit.pick(b, b.bitcast(items, self.shorts), [2 * lane + parity] * 4)
            products = emit.call(b, "llvm.aarch64.neon.smull.v4i32", self.words, keys, query)
            total = b.add(total, products)
        return total

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        entries = ir.Constant(self.octets, list(table))
        return emit.call(self.b, "llvm.aarch64.neon.tbl1.v16i8", self.octets, entries, codes)


class NeonMatrix(Neon):
    """`smmla` multiplies two quads of two rows by those of two columns: twice the work of `sdot`.

    The layout in memory is the same as for other processors, so both sides are paired here. That
    pays only in a tile of several rows.
    """

    _LEAST_ROWS = 4

    def __init__(
        self, b: Builder, isa: InstructionSet, encoding: Encoding, inputs: Sequence[Value]
    ) -> None:
        super().__init__(b, isa, encoding, inputs)
        pays = len(inputs) >= self._LEAST_ROWS and encoding is not KEYS
        self._pairs = self._paired_rows() if pays else []

    def _paired_rows(self) -> list[Value]:
        """The address of each two rows, interleaved by two quads. An odd last row is taken twice."""
        b, doubles, firsts = self.b, vector(I64, GROUP // 8), range(0, len(self.inputs), 2)
        # Pinned, so that LLVM leaves them in memory: the registers are for sums.
        start = emit.pinned(b, b.ptrtoint(emit.stack(b, doubles, 2 * len(firsts)), I64), "r")
        for first in firsts:
            sources = self.inputs[first : first + 2]
            upper, lower = emit.read(b, doubles, sources[0]), emit.read(b, doubles, sources[-1])
            both = emit.pick(b, upper, [0, 4, 1, 5, 2, 6, 3, 7], lower)
            emit.write(b, both, start, first * GROUP)
        return [b.add(start, I64(first * GROUP)) for first in firsts]

    def _paired_columns(self, strip: Strip, quad: int) -> list[Value]:
        """For each two columns, the first one's weights for two quads, and then the second one's."""
        b, paired = self.b, []
        for both in zip(self.operands(strip, quad), self.operands(strip, quad + 1), strict=True):
            first, second = (b.bitcast(each, self.words) for each in both)
            for lanes in ([0, 4, 1, 5], [2, 6, 3, 7]):
                paired.append(b.bitcast(emit.pick(b, first, lanes, second), self.octets))
        return paired

    def sums(self, strip: Strip, quads: range) -> Sums:
        if not self._pairs:
            return super().sums(strip, quads)
        b, name = self.b, "llvm.aarch64.neon.smmla.v4i32.v16i8"
        # A square holds the sums of two columns for its upper row, and then for its lower row.
        squares = [[emit.constant(self.words, 0)] * 2 * strip.vectors for _ in self._pairs]
        for quad in quads[::2]:
            columns = self._paired_columns(strip, quad)
            for pair, line in zip(self._pairs, squares, strict=True):
                rows = emit.read(b, self.octets, pair, quad // 2 * _REGISTER)
                for index, column in enumerate(columns):
                    grown = emit.call(b, name, self.words, line[index], rows, column)
                    line[index] = emit.pinned(b, grown, "w")
        sums = {}
        for row, index in self.zeros(strip):
            left, right = squares[row // 2][2 * index : 2 * index + 2]
            sums[row, index] = emit.pick(b, left, [2, 3, 6, 7] if row % 2 else [0, 1, 4, 5], right)
        return sums
