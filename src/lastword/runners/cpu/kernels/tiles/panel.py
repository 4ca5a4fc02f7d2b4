"""Where a tile finds its panel's groups, and what it prefetches meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from lastword.checkpoints.codings import SUPERBLOCK, Coding
from lastword.runners.cpu.kernels import emit
from lastword.runners.cpu.kernels.emit import I64, Builder, Value
from lastword.runners.cpu.layout import COLUMNS, LINE, VALUES, Encoding


class PanelGroup(NamedTuple):
    """The addresses of one panel group's parts."""

    planes: Sequence[Value]
    plane_words: int
    numbers: Value
    """Its scales, and then any minimums."""
    coding: Coding | None = None
    """With none, its words are multiplied as they are, and its numbers are float32."""
    factors: Value = None

    @classmethod
    def plain(cls, b: Builder, address: Value, words: int) -> "PanelGroup":
        return cls([address], words, b.add(address, I64(words * COLUMNS * 4)))


class Strip(NamedTuple):
    """Some neighbouring columns of a panel group."""

    group: PanelGroup
    first: Value
    """How many vectors of columns come before it."""
    vectors: int


class CachePanel(NamedTuple):
    """The arguments that place keys or values."""

    address: Value
    ahead: Value
    """Where to prefetch from, `lines` cache lines for each group."""
    lines: Value

    def group(self, b: Builder, encoding: Encoding, number: Value) -> PanelGroup:
        if encoding is VALUES:
            address = emit.read(b, I64, b.add(self.address, b.mul(number, I64(8))))
        else:
            address = b.add(self.address, b.mul(number, I64(encoding.panel_group)))
        return PanelGroup.plain(b, address, encoding.bits)

    def prefetch(self, b: Builder, encoding: Encoding, number: Value) -> None:
        with emit.repeat(b, self.lines) as line:
            lines_done = b.add(b.mul(number, self.lines), line)
            emit.prefetch(b, b.add(self.ahead, b.mul(lines_done, I64(LINE))))


class MatrixPanel(NamedTuple):
    """The arguments that place a panel of weights. They count groups from the matrix's start."""

    address: Value
    all_groups: Value
    first: Value
    ahead: Value
    """The first group to prefetch. One is fetched for every `2**shift` that are multiplied."""
    shift: Value

    def group(self, b: Builder, encoding: Encoding, number: Value) -> PanelGroup:
        index = b.add(self.first, number)
        *planes, last = self._planes(b, encoding)
        planes = [b.add(plane, b.mul(index, I64(encoding.planes[0]))) for plane in planes]
        size = COLUMNS * encoding.scale_bytes
        if not encoding.factor_bytes:
            numbers = b.add(last, b.mul(index, I64(size)))
            return PanelGroup(planes, encoding.plane_words, numbers, encoding.coding)
        place = b.urem(index, I64(SUPERBLOCK))
        factors = b.add(last, b.mul(b.sub(index, place), I64(encoding.planes[-1])))
        numbers = b.add(b.add(factors, I64(encoding.factor_bytes)), b.mul(place, I64(size)))
        return PanelGroup(planes, encoding.plane_words, numbers, encoding.coding, factors)

    def prefetch(self, b: Builder, encoding: Encoding, number: Value) -> None:
        fetched = b.lshr(number, self.shift)
        with b.if_then(b.icmp_unsigned("==", b.shl(fetched, self.shift), number)):
            for plane, size in zip(self._planes(b, encoding), encoding.planes, strict=True):
                start = b.add(plane, b.mul(b.add(self.ahead, fetched), I64(size)))
                for offset in range(0, size, LINE):
                    emit.prefetch(b, b.add(start, I64(offset)))

    def _planes(self, b: Builder, encoding: Encoding) -> list[Value]:
        size = b.mul(self.all_groups, I64(encoding.planes[0]))
        return [b.add(self.address, b.mul(size, I64(n))) for n in range(len(encoding.planes))]


def panel_type(encoding: Encoding) -> type[CachePanel] | type[MatrixPanel]:
    return MatrixPanel if encoding.coding else CachePanel
