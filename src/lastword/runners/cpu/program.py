"""A model's forward pass, written out as the operations that the kernels run.

Each layer calls the methods here in the order of its arithmetic. A call that names a checkpoint's
tensor adds it to the packed file, so a step reads that file from start to end. Nothing is read or
allocated meanwhile: every pointer is into a `Region`, which `Weights` or `Executable` fills later.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.checkpoints.experts import ExpertCheckpoint
from lastword.runners.cpu import layout
from lastword.runners.cpu.batch import Batch
from lastword.runners.cpu.cache import CacheLayout
from lastword.runners.cpu.layout import COLUMNS, GROUP, MAX_ROWS, padded
from lastword.runners.cpu.operations import (
    NO_FLOATS,
    AddNormalized,
    KvCache,
    Matrix,
    Norm,
    Normalize,
    Project,
    States,
)
from lastword.runners.cpu.packing import (
    PackedTensor,
    Packer,
    Source,
    concatenated,
    gather,
    padded_range,
)
from lastword.runners.cpu.pointers import (
    ByteGroups,
    BytePointer,
    FloatPointer,
    Int64Pointer,
    Pointer,
    Region,
)

AnyPointer = TypeVar("AnyPointer", bound=Pointer)
_NO_LIMIT = 1 << 20


class Stream(NamedTuple):
    """The residual stream, and how the model's norms work."""

    size: int
    epsilon: float
    gain_offset: float = 0.0
    """Added to each norm's stored gains."""


class Rows(NamedTuple):
    """Quantised rows, as a product reads them. `columns` is the index map of what they hold."""

    groups: ByteGroups
    columns: Array


class Output(NamedTuple):
    """Where a layer's result goes. It is multiplied by `scale`, which is folded into the weights."""

    target: FloatPointer
    add: bool
    scale: float = 1.0


class Tasks(NamedTuple):
    """How an operation is cut up: see `operations.Stage`. By default, its units are rows."""

    per_unit: int = 1
    limit: int = _NO_LIMIT
    units: Int64Pointer | None = None
    matrix: Matrix | None = None


class Scheduled(NamedTuple):
    operation: tuple[Any, ...]
    rows: Int64Pointer
    tasks: Tasks


class Lookup(NamedTuple):
    """Before a step, each token's row of a table is put in `target`, times `scale`."""

    table: Matrix
    scale: float
    target: Region


class Program:
    def __init__(
        self,
        checkpoint: Checkpoint,
        bits: int,
        stream: Stream,
        cache: CacheLayout,
        max_rows: int = MAX_ROWS,
    ) -> None:
        self.checkpoint = checkpoint
        self.bits = bits
        self.packer = Packer(checkpoint, bits)
        self.stream = stream
        self.cache = cache
        self.max_rows = max_rows
        self.batch = Batch(max_rows)
        self.blocks = Region()
        self.operations: list[Scheduled] = []
        self.draft_operations: list[Scheduled] = []
        """Those of a pass through a multi-token prediction head alone."""
        self.last_state_written = 0
        """How many operations it takes to write all of a step's state."""
        self.tensors: list[tuple[Region, PackedTensor]] = []
        self.lookups: dict[str, Lookup] = {}
        """By the name of the table in the checkpoint."""
        self.buffers: dict[str, Region] = {}
        self.scratch_bytes = layout.EXPAND_SCRATCH
        self.wanted_only = False
        """From here on, operations take only the rows whose logits are wanted."""
        self.width = padded(stream.size)
        self.columns = padded_range(stream.size)
        self.hidden = self.buffer("hidden", FloatPointer, self.width)

    def buffer(self, name: str, kind: type[AnyPointer], items: int) -> AnyPointer:
        """Memory with `items` for each row. All the layers that ask for one name share it."""
        region = self.buffers.setdefault(name, Region())
        region.size = max(region.size, self.max_rows * items * kind.stride)
        return kind(region)

    def rows(self, name: str, columns: Array) -> Rows:
        return Rows(self.buffer(name, ByteGroups, len(columns) // GROUP), columns)

    def look_up(self, buffer: str, name: str, height: int, columns: Array, scale: float) -> None:
        """The table is packed as a matrix, so that a tied head can be the same memory."""
        table = self.matrix([Source(name, height, padded_range(height), sensitive=True)], columns)
        self.buffer(buffer, FloatPointer, len(columns))
        self.lookups[name] = Lookup(table, scale, self.buffers[buffer])

    def read(self, name: str, *shape: int) -> Array:
        """A checkpoint's tensor in float32. Call it only while packing, as from `floats`."""
        values = self.checkpoint.tensor(name, shape).values(slice(None))
        return values.astype(np.float32).reshape(shape)

    def floats(self, name: str, count: int, compute: Callable[[], Array]) -> FloatPointer:
        """Floats in the packed file, which are computed only when it is built."""

        def chunks() -> Iterator[Sequence[Array]]:
            yield [np.ascontiguousarray(compute(), np.float32)]

        return FloatPointer(self._store(PackedTensor(name, count * 4, chunks)))

    def vector(
        self, name: str, indices: Array, offset: float = 0, scale: float = 1
    ) -> FloatPointer:
        """A whole vector of the checkpoint in the order of an index map, as `(x + offset) * scale`."""
        source = Source(name, int(indices.max()) + 1, indices)
        return FloatPointer(self._store(self.packer.vector(name, [source], offset, scale)))

    def norm(self, module: str | None, indices: Array, scale: float = 1) -> Norm:
        """With no module, it has no gains."""
        gains = NO_FLOATS
        if module:
            gains = self.vector(f"{module}.weight", indices, self.stream.gain_offset, scale)
        return Norm(gains, len(indices), int(indices.max()) + 1, self.stream.epsilon)

    def matrix(
        self,
        sources: Sequence[Source],
        columns: Array,
        scale: float = 1,
        *,
        biased: bool = False,
        experts: int = 1,
    ) -> Matrix:
        """Each expert's sources have its number in place of `{expert}` in their names."""
        checkpoint = ExpertCheckpoint(self.checkpoint, experts)
        packer = Packer(checkpoint, self.bits)

        def sources_of(expert: int) -> list[Source]:
            return [each._replace(name=each.name.format(expert=expert)) for each in sources]

        def packed(expert: int) -> PackedTensor:
            return packer.matrix(sources[0].name, sources_of(expert), columns, scale)

        def chunks() -> Iterator[Sequence[Array]]:
            for expert in range(experts):
                yield from packed(expert).chunks()

        def biases() -> Array:
            return np.array([_biases(checkpoint, sources_of(e)) * scale for e in range(experts)])

        first, groups = packed(0), len(columns) // GROUP
        assert first.coding
        encoding = layout.encoding_of(first.coding)
        panels = self._store(first._replace(nbytes=first.nbytes * experts, chunks=chunks))
        matrix = Matrix(
            BytePointer(panels),
            encoding=layout.MATRICES.index(encoding),
            group_bytes=encoding.panel_group,
            groups=groups,
            all_groups=experts * first.outputs // COLUMNS * groups,
            outputs=first.outputs,
        )
        if biased:
            return matrix._replace(biases=self.floats(first.name, experts * first.outputs, biases))
        return matrix

    def run(self, operation: tuple[Any, ...], tasks: Tasks | None = None, scratch: int = 0) -> None:
        rows = self.batch.rows + self.wanted_only
        self.operations.append(Scheduled(operation, rows, tasks or Tasks()))
        self.scratch_bytes = max(self.scratch_bytes, scratch)

    def normalize(
        self, source: FloatPointer, module: str | None, columns: Array, scale: float = 1
    ) -> Rows:
        """With no module, the rows are only quantised."""
        rows, norm = self.rows("normed", columns), self.norm(module, columns, scale)
        self.run(Normalize(source, rows.groups, norm), scratch=norm.size * 4)
        return rows

    def add_normalized(self, source: FloatPointer, module: str, output: Output) -> None:
        norm = self.norm(module, self.columns, output.scale)
        self.run(AddNormalized(source, output.target, norm, output.add))

    def project(
        self, rows: Rows, sources: Sequence[Source], output: Output, *, biased: bool = False
    ) -> None:
        """Put the products with several sources side by side. Each matrix has one precision."""
        target, width = output.target, sum(len(source.rows) for source in sources)
        for _, alike in groupby(sources, self.packer.coding_for):
            matrix = self.matrix(
                concatenated(list(alike)), rows.columns, output.scale, biased=biased
            )
            self.multiply(rows, matrix, target, width, add=output.add)
            target += matrix.outputs

    def multiply(
        self, rows: Rows, matrix: Matrix, target: FloatPointer, width: int, *, add: bool = False
    ) -> None:
        panels = matrix.outputs // COLUMNS
        tasks = Tasks(panels, panels, matrix=matrix)
        self.run(Project(rows.groups, matrix, target, width, add), tasks)

    def project_in(
        self, rows: Rows, sources: Sequence[Source], *, biased: bool = False
    ) -> tuple[list[FloatPointer], int]:
        """A mixer's inputs: where each source's products start, and the width of their rows."""
        sizes = [len(source.rows) for source in sources]
        start = self.buffer("projected", FloatPointer, sum(sizes))
        self.project(rows, sources, Output(start, add=False), biased=biased)
        return [start + sum(sizes[:index]) for index in range(len(sizes))], sum(sizes)

    def project_out(self, rows: Rows, module: str, output: Output, *, biased: bool = False) -> None:
        """A layer's last product, which is as wide as the residual stream."""
        source = Source(f"{module}.weight", self.stream.size, self.columns)
        self.project(rows, [source], output, biased=biased)

    def kv_cache(self, layer: int, head_bytes: int) -> KvCache:
        cache, slides = self.cache, layer in self.cache.sliding
        entry, offset = divmod(cache.places[layer][0], cache.block_bytes)
        tables = self.batch.window_tables if slides else self.batch.tables
        entries = cache.window_blocks if slides else 1
        start = BytePointer(self.blocks, offset)
        return KvCache(start, cache.block_bytes, head_bytes, tables, entries, entry)

    def states(self, layer: int, pieces: slice) -> States:
        places = np.array(self.cache.places[layer][pieces], np.int64)
        blocks, batch = BytePointer(self.blocks), self.batch
        return States(
            blocks,
            self.cache.block_bytes,
            Int64Pointer.to(places),
            len(places),
            batch.runs,
            batch.order,
        )

    def state_is_written(self, layer: int) -> None:
        """Once the last state is written, a row matters only for its own logits."""
        if layer == self.cache.last_layer:
            self.wanted_only, self.last_state_written = True, len(self.operations)

    def _store(self, tensor: PackedTensor) -> Region:
        self.tensors.append((Region(tensor.nbytes), tensor))
        return self.tensors[-1][0]


def _biases(checkpoint: Checkpoint, sources: Sequence[Source]) -> Array:
    summed = np.zeros(len(sources[0].rows), np.float32)
    for name, height, rows, _ in sources:
        stored = checkpoint.tensor(name.removesuffix("weight") + "bias", (height,))
        summed += gather(stored.values(slice(None)).reshape(-1), rows)
    return summed
