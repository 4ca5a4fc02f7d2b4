"""How a checkpoint's tensors become the vectors and matrices of the packed file.

The kernels want sizes that are whole groups, several projections in one matrix, and rows in an
order of their own. All three are described by an *index map*: an integer array with an entry for
each row (or column) of the packed tensor. The entry is the checkpoint's index for that row, or
`PADDING` for a row that this tensor does not supply.

For example, with groups of 4, two tensors of 3 rows each become one matrix of 8 rows:

    packed row     0  1  2  3  4  5  6  7
    first's map    0  1  2  .  .  .  .  .     "." is PADDING
    second's map   .  .  .  .  0  1  2  .

The sources of one matrix have maps of the same length, and at most one of them supplies each row.
A row or column that none supplies is zero, so it adds nothing to a product.

Describing a tensor reads no weights. They are read when its `chunks` is called, so the file's size
and layout are known without packing it. `layers` says which tensors a model has.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint, QuantizedTensor, Tensor
from lastword.checkpoints.codings import INT8, UINT4, Coding, Groups
from lastword.runners.cpu import quantization
from lastword.runners.cpu.layout import COLUMNS, GROUP, encoding_of, padded

PADDING = -1
_CHUNK_ROWS = 8 * COLUMNS
"""Matrix rows quantised at once: few enough to stay in the processor's cache."""


class PackedTensor(NamedTuple):
    """A tensor of the packed file. `coding` and `outputs` are for a quantised matrix."""

    name: str
    nbytes: int
    chunks: Callable[[], Iterator[Sequence[Array]]]
    """Reads the checkpoint, and yields the next bytes of each plane. A vector is a single plane."""
    coding: Coding | None = None
    outputs: int = 0

    @property
    def plane_starts(self) -> list[int]:
        shares = encoding_of(self.coding).planes if self.coding else (1,)
        return [self.nbytes // sum(shares) * sum(shares[:index]) for index in range(len(shares))]


class Source(NamedTuple):
    """A checkpoint's tensor, and where its rows go in a packed one."""

    name: str
    height: int
    """How many rows it must have in the checkpoint."""
    rows: Array
    """An index map."""
    sensitive: bool = False
    """It is worth 8 bits even at 4-bit precision."""


def padded_range(size: int) -> Array:
    """The index map that keeps the order, and pads to a whole number of groups."""
    return np.pad(np.arange(size), (0, padded(size) - size), constant_values=PADDING)


def shifted(indices: Array, offset: int) -> Array:
    """The same map, for rows that start at `offset` in the checkpoint's tensor."""
    return np.where(indices == PADDING, PADDING, indices + offset)


def concatenated(sources: Sequence[Source]) -> list[Source]:
    """Pad each source's map so that their rows follow one another in a single matrix."""
    lengths = [len(source.rows) for source in sources]
    placed = []
    for index, source in enumerate(sources):
        before, after = sum(lengths[:index]), sum(lengths[index + 1 :])
        rows = np.pad(source.rows, (before, after), constant_values=PADDING)
        placed.append(source._replace(rows=rows))
    return placed


def gather(values: Array, indices: Array) -> Array:
    """Apply an index map to the last axis."""
    return np.where(indices == PADDING, 0, values[..., indices].astype(np.float32))


class Packer:
    """Makes the packed tensors of one checkpoint, at a precision of 4 or 8 bits."""

    def __init__(self, checkpoint: Checkpoint, bits: int) -> None:
        self._checkpoint = checkpoint
        self._coding = {8: INT8, 4: UINT4}[bits]

    def coding_for(self, source: Source) -> Coding:
        """A tensor that is already quantised keeps its coding, so that it is not rounded twice."""
        return self._checkpoint.coding(source.name) or (INT8 if source.sensitive else self._coding)

    def vector(
        self, name: str, sources: Sequence[Source], offset: float = 0, scale: float = 1
    ) -> PackedTensor:
        """The sources one after another in float32, each value as `(value + offset) * scale`."""

        def chunks() -> Iterator[Sequence[Array]]:
            for source in sources:
                tensor = self._checkpoint.tensor(source.name, (source.height,))
                values = gather(tensor.values(slice(None)).reshape(-1), source.rows)
                yield [(values + offset) * np.float32(scale)]

        length = sum(len(source.rows) for source in sources)
        return PackedTensor(name, length * 4, chunks)

    def matrix(
        self, name: str, sources: Sequence[Source], columns: Array, scale: float = 1
    ) -> PackedTensor:
        """The sources times `scale`, as panels. `columns` is the index map of their inputs."""
        coding, *others = {self.coding_for(source) for source in sources}
        # Column maps never reorder, so one without padding leaves the checkpoint's groups whole.
        is_regrouped = PADDING in columns and any(self._checkpoint.coding(s.name) for s in sources)
        if others or is_regrouped:
            coding = INT8
        outputs = len(sources[0].rows)
        panels, groups = outputs // COLUMNS, len(columns) // GROUP
        nbytes = panels * groups * encoding_of(coding).panel_group
        matrix = _Matrix(self._checkpoint, sources, columns, scale, coding)
        return PackedTensor(name, nbytes, matrix.chunks, coding, outputs)


class _Matrix(NamedTuple):
    checkpoint: Checkpoint
    sources: Sequence[Source]
    columns: Array
    scale: float
    coding: Coding

    @property
    def width(self) -> int:
        """How many columns each source has in the checkpoint."""
        return int(self.columns.max()) + 1

    def chunks(self) -> Iterator[Sequence[Array]]:
        # Sources may be parts of one fused tensor, which is then read only once.
        shapes = {source.name: (source.height, self.width) for source in self.sources}
        tensors = {name: self.checkpoint.tensor(name, shape) for name, shape in shapes.items()}
        outputs = len(self.sources[0].rows)
        for start in range(0, outputs, _CHUNK_ROWS):
            end = min(start + _CHUNK_ROWS, outputs)
            yield quantization.planes(self._merged(tensors, start, end), self.coding)

    def _merged(self, tensors: dict[str, Tensor], start: int, end: int) -> Groups:
        """Packed rows `start` to `end`, each from the source that supplies it."""
        shape = (end - start, len(self.columns) // GROUP)
        merged = Groups(
            codes=np.zeros((*shape, GROUP), np.uint8),
            scales=np.zeros((*shape, self.coding.scales), np.float32),
            minimums=np.zeros((*shape, 1), np.float32),
            factors=np.zeros((*shape, 2), np.float32),
        )
        for source in self.sources:
            rows = source.rows[start:end]
            supplied = rows != PADDING
            if supplied.any():
                part = self._quantized(source.name, tensors[source.name], rows[supplied])
                for whole, values in zip(merged, part, strict=True):
                    whole[supplied] = values
        return merged

    def _quantized(self, name: str, tensor: Tensor, rows: Array) -> Groups:
        unpadded = self.width == len(self.columns)
        if unpadded and self.checkpoint.coding(name) == self.coding:
            groups = cast(QuantizedTensor, tensor).groups(rows)
            return groups._replace(factors=groups.factors * self.scale)
        values = tensor.values(rows).astype(np.float32) * np.float32(self.scale)
        if not unpadded:
            values = gather(values, self.columns)
        return quantization.quantize(values, self.coding)
