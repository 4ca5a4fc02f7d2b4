"""The exact integer products of one group: what all processors share, and the portable way."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from lastword.runners.cpu.instructions import InstructionSet
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I8, I16, I32, I64, Builder, Type, Value, vector
from lastword.runners.cpu.kernels.tiles.panel import Strip
from lastword.runners.cpu.layout import CODE_FIELDS, COLUMNS, GROUP, KEYS, BitField, Encoding

Sums: TypeAlias = dict[tuple[int, int], Value]
"""Vectors of int32, by row and by vector of columns."""


class Multiplier(ABC):
    """Writes the code for one group. What the constructor writes is shared by the group's strips."""

    def __init__(
        self, b: Builder, isa: InstructionSet, encoding: Encoding, inputs: Sequence[Value]
    ) -> None:
        """`inputs` holds the address of each row's group."""
        self.b, self.isa, self.encoding, self.inputs = b, isa, encoding, inputs
        self.words = vector(I32, isa.lanes)
        self.shorts = vector(I16, isa.lanes * 2)
        self.octets = vector(I8, isa.lanes * 4)

    @abstractmethod
    def sums(self, strip: Strip, quads: range) -> Sums: ...

    @abstractmethod
    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """For each byte, its entry in a table of 16."""

    @property
    def bias(self) -> int:
        """What is added to each weight's level before it is multiplied."""
        return 0

    def row_word(self, kind: Type, row: int, word: int) -> Value:
        """One of the words that follow a row group's integers, in every lane."""
        offset = GROUP * self.encoding.item_bytes + 4 * word
        return self.spread(kind, self.inputs[row], offset)

    def spread(self, kind: Type, address: Value, offset: int) -> Value:
        return emit.broadcast(self.b, emit.read(self.b, kind, address, offset), self.isa.lanes)

    def zeros(self, strip: Strip) -> Sums:
        zero, rows = emit.constant(self.words, 0), range(len(self.inputs))
        return {(row, index): zero for row in rows for index in range(strip.vectors)}

    def operands(self, strip: Strip, quad: int) -> list[Value]:
        """What a quad is multiplied by, in bytes, for each vector of columns."""
        return [self._operand(strip, quad, index) for index in range(strip.vectors)]

    def _operand(self, strip: Strip, quad: int, index: int) -> Value:
        coding = strip.group.coding
        if coding is None:
            return self._word(strip, quad, index)
        fields = CODE_FIELDS[coding.bits][quad]
        pieces = [self._field(self._word(strip, each.word, index), each) for each in fields]
        codes = reduce(self.b.or_, pieces)
        if coding.is_table:
            return self.look_up([level + self.bias for level in coding.levels], codes)
        return self.b.add(codes, emit.constant(self.octets, coding.levels[0] + self.bias))

    def _word(self, strip: Strip, word: int, index: int) -> Value:
        plane, word = divmod(word, strip.group.plane_words)
        offset = (word * COLUMNS + index * self.isa.lanes) * 4
        first = self.b.mul(strip.first, I64(self.isa.lanes * 4))
        return emit.read(self.b, self.octets, self.b.add(strip.group.planes[plane], first), offset)

    def _field(self, word: Value, field: BitField) -> Value:
        mask = emit.constant(self.octets, (1 << field.width) - 1 << field.position)
        return self.b.and_(self.shifted(word, field.shift - field.position), mask)

    def shifted(self, word: Value, count: int) -> Value:
        """Each byte, moved down. What comes in at its top does not matter."""
        return self.b.lshr(word, emit.constant(self.octets, count))


class Plain(Multiplier):
    """For any processor, in whatever instructions LLVM finds."""

    def sums(self, strip: Strip, quads: range) -> Sums:
        b, sums = self.b, self.zeros(strip)
        kind = self.shorts if self.encoding is KEYS else self.octets
        wide = vector(I32, kind.count)
        for quad in quads:
            columns = [b.sext(b.bitcast(each, kind), wide) for each in self.operands(strip, quad)]
            for row, source in enumerate(self.inputs):
                items = b.sext(b.bitcast(self.spread(I32, source, 4 * quad), kind), wide)
                for index, column in enumerate(columns):
                    products = self._by_lane(b.mul(items, column))
                    sums[row, index] = b.add(sums[row, index], products)
        return sums

    def _by_lane(self, products: Value) -> Value:
        while (count := products.type.count) > self.isa.lanes:
            even, odd = (emit.pick(self.b, products, range(first, count, 2)) for first in (0, 1))
            products = self.b.add(even, odd)
        return products

    def look_up(self, table: Sequence[int], codes: Value) -> Value:
        """Each bit of the code, from the lowest, chooses between neighbouring entries."""
        b, zero = self.b, emit.constant(self.octets, 0)
        entries = [emit.constant(self.octets, entry) for entry in table]
        for bit in (1, 2, 4, 8):
            is_set = b.icmp_unsigned("!=", b.and_(codes, emit.constant(self.octets, bit)), zero)
            pairs = zip(entries[::2], entries[1::2], strict=True)
            entries = [b.select(is_set, odd, even) for even, odd in pairs]
        return entries[0]
