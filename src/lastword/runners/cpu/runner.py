"""The CPU runner: its buffers, and a step's rows laid out for the kernels.

The kernels know buffers only by address and check no bounds. So every buffer is allocated once, for
the largest step, and lives as long as the runner.

A step has a row for each token, and the rows whose logits are wanted come first. Segments
`a1 a2 a3` and `b1 b2` that each want one row become `a3 b2 a1 a2 b1`. The end of the forward pass
can then run on the first rows alone. The order changes no result, since each row carries its own
position and block table.
"""

import mmap
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lastword.runners import memory
from lastword.runners.cpu import layout
from lastword.runners.cpu.architecture import Architecture, padded
from lastword.runners.cpu.layout import BLOCK, LINE, QUERIES
from lastword.runners.cpu.logits import HostLogits
from lastword.runners.cpu.native import Kernels
from lastword.runners.cpu.program import Buffers, Program
from lastword.runners.cpu.rope import Rope
from lastword.runners.cpu.threads import Team
from lastword.runners.cpu.weights import Weights, advise_huge_pages
from lastword.runners.interface import CPU_ATTENTION_PARITY, Capacity, Segment, blocks_within

MAX_ROWS = 256
_WARM_BYTES = 192 << 20
"""The most of the KV cache that is touched before the first request."""
_LOG2_E = 1.4426950408889634
"""Queries are scaled by this too, since the kernels' softmax uses powers of two."""


def _records(rows: Sequence[Mapping[str, float]], dtype: np.dtype[np.void]) -> NDArray[np.void]:
    """An array of records, in which the fields that are not given are zero."""
    assert dtype.names
    return np.array([tuple(row.get(name, 0) for name in dtype.names) for row in rows], dtype)


class _Angles:
    """Each row's cosines and then its sines. Dimensions that RoPE leaves alone turn by nothing."""

    def __init__(self, rope: Rope, table: NDArray[np.float32]) -> None:
        self.table = table
        self._amplitude = rope.amplitude
        self._frequencies = np.array([rope.frequencies, rope.long_frequencies], np.float32)
        table[:, 0] = 1

    def fill(self, positions: NDArray[np.int64], long_rope: NDArray[np.int64]) -> None:
        # The product is rounded to float32, as it is in transformers.
        rounded = positions[:, None].astype(np.float32) * self._frequencies[long_rope]
        angles = rounded.astype(float)
        rows, pairs = angles.shape
        self.table[:rows, 0, :pairs] = np.cos(angles) * self._amplitude
        self.table[:rows, 1, :pairs] = np.sin(angles) * self._amplitude


class _Batch:
    """A step's rows, with the wanted ones first."""

    def __init__(self, segments: Sequence[Segment], heads_per_kv_head: int) -> None:
        self._heads_per_kv_head = heads_per_kv_head
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.tables: list[int] = []
        self.long_rope: list[bool] = []
        self.bundles: list[int] = []
        """Pairs of (first query, count), flattened. See `layout.PLAN`."""
        for segment in segments:
            length = len(segment.tokens)
            assert len(segment.blocks) * BLOCK >= segment.start + length
            self._add_rows(segment, length - segment.wanted, length)
        self.wanted_rows = len(self.tokens)
        self.wanted_bundles = len(self.bundles) // 2
        for segment in segments:
            if segment.wanted < len(segment.tokens):
                self._add_rows(segment, 0, len(segment.tokens) - segment.wanted)

    def _add_rows(self, segment: Segment, start: int, end: int) -> None:
        count = end - start
        first_query = len(self.tokens) * self._heads_per_kv_head
        end_query = first_query + count * self._heads_per_kv_head
        for query in range(first_query, end_query, QUERIES):
            self.bundles.extend((query, min(QUERIES, end_query - query)))
        table_address, _ = segment.blocks.buffer_info()
        self.tokens.extend(segment.tokens[start:end])
        self.positions.extend(range(segment.start + start, segment.start + end))
        self.tables.extend([table_address] * count)
        self.long_rope.extend([segment.variant.long_rope] * count)


class CpuRunner:
    """Implements `Runner`."""

    def __init__(
        self, model: Architecture, weights: Weights, kernels: Kernels, threads: int, kv_bytes: int
    ) -> None:
        self._model = model
        self._weights = weights
        self._memory: list[NDArray[Any]] = []
        head = padded(model.head_size)
        layer_bytes = model.kv_heads * layout.head_bytes(head)
        block_bytes = len(model.layers) * layer_bytes
        block_count = blocks_within(kv_bytes, block_bytes)

        self._cache_memory = memory.reserve(block_count * block_bytes)
        advise_huge_pages(self._cache_memory)
        self._cache = np.frombuffer(self._cache_memory, np.uint8).reshape(block_count, block_bytes)
        self._hidden = self._allocate(np.float32, MAX_ROWS, padded(model.hidden_size))
        ropes = {layer.rope for layer in model.layers if layer.rope}
        self._angles = {
            rope: _Angles(rope, self._allocate(np.float32, MAX_ROWS, 2, head // 2))
            for rope in ropes
        }
        self.capacity = Capacity(
            context=min(model.context, block_count * BLOCK),
            block_size=BLOCK,
            block_count=block_count,
            block_bytes=block_bytes,
            max_rows=MAX_ROWS,
            attention_parity=CPU_ATTENTION_PARITY,
            long_rope_after=next((rope.long_rope_after for rope in ropes), None),
        )
        self._positions, self._tables, self._long_rope = self._allocate(np.int64, 3, MAX_ROWS)
        self._bundles = self._allocate(np.int64, 2 * MAX_ROWS * model.heads)
        logits = self._allocate(np.float32, MAX_ROWS, padded(model.vocabulary_size))
        self._logits = HostLogits(kernels, logits)

        caches = [
            self._cache.ctypes.data + layer * layer_bytes for layer in range(len(model.layers))
        ]
        angles = {rope: each.table.ctypes.data for rope, each in self._angles.items()}
        buffers = Buffers(self._hidden.ctypes.data, logits.ctypes.data, angles, caches)
        program = Program(model, weights, buffers, lambda size: self._reserve(MAX_ROWS * size))
        plan = self._plan(program, threads, block_bytes)
        self._team = Team(kernels, plan.ctypes.data, threads)

    def _plan(self, program: Program, threads: int, block_bytes: int) -> NDArray[np.void]:
        """The record through which the kernels find everything else."""
        model, head = self._model, padded(self._model.head_size)
        operations = _records(list(program.operations()), layout.OPERATION)
        scratch_bytes = layout.scratch_bytes(head, MAX_ROWS)
        fields = {
            "operations": operations.ctypes.data,
            "operation_count": len(operations),
            "threads": threads,
            "cursors": self._reserve(threads * (len(operations) * 8 + LINE)),
            "unfinished": self._reserve(len(operations) * LINE),
            "scratch": self._reserve(threads * scratch_bytes),
            "scratch_bytes": scratch_bytes,
            "hidden_size": model.hidden_size,
            "heads": model.heads,
            "kv_heads": model.kv_heads,
            "head_size": head,
            "unpadded_head_size": model.head_size,
            "head_bytes": layout.head_bytes(head),
            "block_bytes": block_bytes,
            "row_capacity": MAX_ROWS,
            "positions": self._positions.ctypes.data,
            "tables": self._tables.ctypes.data,
            "bundles": self._bundles.ctypes.data,
            "epoch_at": self._reserve(LINE),
            "epsilon": model.epsilon,
            "query_scale": model.attention_scale * _LOG2_E,
        }
        plan = _records([fields], layout.PLAN)
        self._memory += [operations, plan]
        return plan

    def _allocate(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """Zeroed, page-aligned memory that the system provides only once it is touched."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        reserved = memory.reserve(size)
        advise_huge_pages(reserved)
        self._memory.append(np.frombuffer(reserved, dtype).reshape(shape))
        return self._memory[-1]

    def _reserve(self, size: int) -> int:
        """The address of `size` bytes that only the kernels use."""
        return self._allocate(np.uint8, size).ctypes.data

    def forward(self, segments: Sequence[Segment]) -> HostLogits:
        model = self._model
        batch = _Batch(segments, model.heads // model.kv_heads)
        rows = len(batch.tokens)
        self._positions[:rows] = batch.positions
        self._tables[:rows] = batch.tables
        self._long_rope[:rows] = batch.long_rope
        self._bundles[: len(batch.bundles)] = batch.bundles
        hidden = self._hidden[:rows, : model.hidden_size]
        hidden[:] = self._weights.embedding[batch.tokens]
        hidden *= model.embedding_scale
        for angles in self._angles.values():
            angles.fill(self._positions[:rows], self._long_rope[:rows])
        self._team.run(rows, batch.wanted_rows, len(batch.bundles) // 2, batch.wanted_bundles)
        # The vocabulary's padding must never be drawn.
        self._logits.rows[: batch.wanted_rows, model.vocabulary_size :] = -np.inf
        return self._logits

    def warm_up(self, tokens: int) -> None:
        """Read the weights in, and touch the first KV blocks: a page's first use is slow."""
        blocks = min(tokens // BLOCK, _WARM_BYTES // self._cache.shape[1], len(self._cache))
        self.capacity = replace(self.capacity, warm_blocks=blocks)
        self._cache[:blocks, :: mmap.PAGESIZE] = 0
        self.forward([Segment(tokens=[0] * 8, start=0, blocks=array("i", [0]), wanted=8)])

    def release(self, sequence_id: int) -> None:
        """The blocks hold all of a sequence's state, so there is nothing else to free."""

    def discard(self, blocks: Sequence[int]) -> None:
        memory.discard(self._cache_memory, self.capacity.block_bytes, blocks)

    def close(self) -> None:
        """Each mapping goes with its last view, so none can go while something still reads it."""
        self._team.close()
        del self._team, self._weights, self._memory, self._cache, self._cache_memory, self._logits
        del self._hidden, self._angles
