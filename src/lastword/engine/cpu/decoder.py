"""The one decoder: an architecture, written out as the operations that the kernels run."""

import mmap
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from lastword.core.errors import ModelError
from lastword.engine.cpu import layout
from lastword.engine.cpu.architecture import Architecture, padded
from lastword.engine.cpu.layout import BLOCK, GROUP, KEYS, LINE, QUERIES, WEIGHTS, Kind
from lastword.engine.cpu.logits import HostLogits
from lastword.engine.cpu.native import Kernels
from lastword.engine.cpu.threads import Team
from lastword.engine.cpu.weights import Weights, advise_huge_pages
from lastword.engine.runner import Segment

MAX_ROWS = 256
_WARM_BYTES = 192 << 20
_LOG2_E = 1.4426950408889634


class CpuRunner:
    """Implements `Runner`."""

    block_size = BLOCK
    max_rows = MAX_ROWS

    def __init__(
        self, model: Architecture, weights: Weights, kernels: Kernels, threads: int, kv_bytes: int
    ) -> None:
        self._model = model
        self._weights = weights
        self._memory: list[NDArray[Any]] = []
        head = padded(model.head_size)
        self._layer_bytes = model.kv_heads * layout.head_bytes(head)
        block_bytes = model.layers * self._layer_bytes
        self.vocabulary_size = model.vocabulary_size
        self.block_count = kv_bytes // block_bytes
        self.context = min(model.context, self.block_count * BLOCK)
        if not self.block_count:
            raise ModelError(f"the KV cache needs at least {block_bytes} bytes, not {kv_bytes}")

        self._cache = self._allocate(np.uint8, self.block_count, block_bytes)
        self._hidden = self._allocate(np.float32, MAX_ROWS, padded(model.hidden_size))
        self._angles = self._allocate(np.float32, MAX_ROWS, 2, head // 2)
        self._rows = self._allocate(np.int64, 2, MAX_ROWS)
        self._bundles = self._allocate(np.int64, 2 * MAX_ROWS * model.heads)
        logits = self._allocate(np.float32, MAX_ROWS, padded(model.vocabulary_size))
        self._logits = HostLogits(kernels, logits)
        exponents = np.arange(0, model.head_size, 2, dtype=np.float32) / model.head_size
        self._frequencies = 1 / np.float32(model.rope_theta) ** exponents

        operations = np.array(list(self._operations()), layout.OPERATION)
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
            "head_bytes": layout.head_bytes(head),
            "block_bytes": block_bytes,
            "row_capacity": MAX_ROWS,
            "positions": self._rows[0].ctypes.data,
            "tables": self._rows[1].ctypes.data,
            "bundles": self._bundles.ctypes.data,
            "epoch_at": self._reserve(LINE),
            "epsilon": model.epsilon,
            "query_scale": model.attention_scale * _LOG2_E,
        }
        plan = np.array([tuple(fields[name] for name in layout.PLAN.names or ())], layout.PLAN)
        self._memory += [operations, plan]
        self._team = Team(kernels, plan.ctypes.data, threads)

    def _allocate(self, dtype: DTypeLike, *shape: int) -> NDArray[Any]:
        """Zeroed, page-aligned memory that the system provides only once it is touched."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        advise_huge_pages(memory)
        self._memory.append(np.frombuffer(memory, dtype).reshape(shape))
        return self._memory[-1]

    def _reserve(self, size: int) -> int:
        return self._allocate(np.uint8, size).ctypes.data

    def _operations(self) -> Iterator[tuple[int, ...]]:
        """Rows of (kind, source, target, weights, inputs, outputs, cache, wanted_only)."""
        model, at = self._model, self._weights.address
        width, mlp = padded(model.hidden_size), padded(model.mlp_size)
        attention = model.heads * padded(model.head_size)
        qkv = attention + 2 * model.kv_heads * padded(model.head_size)
        hidden, logits = self._hidden.ctypes.data, self._logits.rows
        projected = self._reserve(MAX_ROWS * qkv * 4)
        queries = self._reserve(MAX_ROWS * attention // GROUP * KEYS.row_group)
        normed = self._reserve(MAX_ROWS * width // GROUP * WEIGHTS.row_group)
        mixed = self._reserve(MAX_ROWS * max(attention, mlp) // GROUP * WEIGHTS.row_group)
        for layer, rotated in enumerate(model.rotated):
            cache = self._cache.ctypes.data + layer * self._layer_bytes
            angles = self._angles.ctypes.data if rotated else 0
            # Once the last layer has its keys and values, a row matters only for its own logits.
            last = layer == model.layers - 1
            yield Kind.NORM, hidden, normed, at[f"{layer}.attention_norm"], width, width, 0, False
            yield Kind.PROJECT, normed, projected, at[f"{layer}.qkv"], width, qkv, 0, False
            yield Kind.ROTATE, projected, queries, angles, qkv, attention, cache, False
            yield Kind.ATTEND, queries, mixed, 0, attention, attention, cache, last
            yield Kind.ADD, mixed, hidden, at[f"{layer}.out"], attention, width, 0, last
            yield Kind.NORM, hidden, normed, at[f"{layer}.mlp_norm"], width, width, 0, last
            yield Kind.GATE, normed, mixed, at[f"{layer}.gate"], width, mlp, 0, last
            yield Kind.ADD, mixed, hidden, at[f"{layer}.down"], mlp, width, 0, last
        yield Kind.NORM, hidden, normed, at["norm"], width, width, 0, True
        yield Kind.PROJECT, normed, logits.ctypes.data, at["head"], width, logits.shape[1], 0, True

    def forward(self, segments: Sequence[Segment]) -> HostLogits:
        model = self._model
        sharing = model.heads // model.kv_heads
        tokens: list[int] = []
        positions: list[int] = []
        tables: list[int] = []
        bundles: list[int] = []

        def add_rows(segment: Segment, start: int, end: int) -> None:
            first, last = len(tokens) * sharing, (len(tokens) + end - start) * sharing
            for query in range(first, last, QUERIES):
                bundles.extend((query, min(QUERIES, last - query)))
            tokens.extend(segment.tokens[start:end])
            positions.extend(range(segment.start + start, segment.start + end))
            tables.extend([segment.blocks.buffer_info()[0]] * (end - start))

        for segment in segments:
            # The kernels check no bounds.
            assert len(segment.blocks) * BLOCK >= segment.start + len(segment.tokens)
            add_rows(segment, len(segment.tokens) - segment.wanted, len(segment.tokens))
        wanted_rows, wanted_bundles = len(tokens), len(bundles) // 2
        for segment in segments:
            if segment.wanted < len(segment.tokens):
                add_rows(segment, 0, len(segment.tokens) - segment.wanted)

        rows = len(tokens)
        self._rows[:, :rows] = positions, tables
        self._bundles[: len(bundles)] = bundles
        hidden = self._hidden[:rows, : model.hidden_size]
        hidden[:] = self._weights.embedding[tokens]
        hidden *= model.embedding_scale
        angles = (self._rows[0, :rows, None].astype(np.float32) * self._frequencies).astype(float)
        self._angles[:rows, 0, : angles.shape[1]] = np.cos(angles)
        self._angles[:rows, 1, : angles.shape[1]] = np.sin(angles)
        self._team.run(rows, wanted_rows, len(bundles) // 2, wanted_bundles)
        self._logits.rows[:wanted_rows, model.vocabulary_size :] = -np.inf
        return self._logits

    def warm_up(self, tokens: int) -> None:
        """Read the weights in, and touch the first KV blocks: a page's first use is slow."""
        blocks = min(tokens // BLOCK, _WARM_BYTES // self._cache.shape[1])
        self._cache[:blocks, :: mmap.PAGESIZE] = 0
        self.forward([Segment([0] * 8, 0, array("i", [0]), 8)])

    def close(self) -> None:
        self._team.close()
