"""A step's rows, written where the kernels read them.

A step has a row for each token, and the rows whose logits are wanted come first. Segments
`a1 a2 a3` and `b1 b2` that each want one row become `a3 b2 a1 a2 b1`. The end of the forward pass
can then run on the first rows alone. The order changes no result: each row carries its own position
and block tables, and a recurrent layer follows a list of each sequence's rows.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lastword.runners.cpu.layout import BLOCK, MAX_DRAFTS, QUERIES
from lastword.runners.cpu.operations import Run
from lastword.runners.cpu.pointers import FloatPointer, Int64Pointer
from lastword.runners.cpu.rope import Rope
from lastword.runners.interface import Segment


class _Angles:
    """Each row's cosines and then its sines. Dimensions that RoPE leaves alone turn by nothing."""

    def __init__(self, rope: Rope, head_size: int, max_rows: int) -> None:
        self.table = np.zeros((max_rows, 2, head_size // 2), np.float32)
        self.table[:, 0] = 1
        self.query_scales = np.ones(max_rows, np.float32)
        self._rope = rope
        self._frequencies = np.array([rope.frequencies, rope.long_frequencies], np.float32)

    def fill(self, positions: NDArray[np.int64], long_rope: NDArray[np.int64]) -> None:
        # The product is rounded to float32, as it is in transformers.
        rounded = positions[:, None].astype(np.float32) * self._frequencies[long_rope]
        angles, rope = rounded.astype(float), self._rope
        rows, pairs = angles.shape
        self.table[:rows, 0, :pairs] = np.cos(angles) * rope.amplitude
        self.table[:rows, 1, :pairs] = np.sin(angles) * rope.amplitude
        if rope.query_growth:
            growth = np.log1p(positions // rope.original_context)
            self.query_scales[:rows] = 1 + rope.query_growth * growth


class Batch:
    """Its pointers hold for every step. A count is a pair: for all rows, and for the wanted ones."""

    def __init__(self, max_rows: int) -> None:
        self._max_rows = max_rows
        self._counts = np.zeros(3, np.int64)
        self._columns = np.zeros((5, max_rows), np.int64)
        self._runs = np.zeros((max_rows, len(Run._fields)), np.int64)
        self._angles: dict[tuple[Rope, int], _Angles] = {}
        self._bundles: dict[int, NDArray[np.int64]] = {}
        self.rows = Int64Pointer.to(self._counts)
        self.run_count = self.rows + 2
        self.runs = Int64Pointer.to(self._runs)
        self.positions, _, self.tables, self.window_tables, self.order = (
            Int64Pointer.to(column) for column in self._columns
        )

    def angles(self, rope: Rope, head_size: int) -> tuple[FloatPointer, FloatPointer]:
        """The rows' angles, and the scales of their queries."""
        if (rope, head_size) not in self._angles:
            self._angles[rope, head_size] = _Angles(rope, head_size, self._max_rows)
        angles = self._angles[rope, head_size]
        return FloatPointer.to(angles.table), FloatPointer.to(angles.query_scales)

    def bundles(self, sharing: int) -> tuple[Int64Pointer, Int64Pointer]:
        """The count and the list of `Attend`'s bundles, with `sharing` queries for each KV head."""
        words = self._bundles.setdefault(
            sharing, np.zeros(2 + 2 * self._max_rows * sharing, np.int64)
        )
        return Int64Pointer.to(words), Int64Pointer.to(words) + 2

    def fill(self, segments: Sequence[Segment], *, recurrent: bool) -> list[int]:
        """Describe a step, and return its tokens in the order of their rows."""
        wanted = [(s, len(s.tokens) - s.wanted, len(s.tokens)) for s in segments]
        others = [(s, 0, len(s.tokens) - s.wanted) for s in segments if s.wanted < len(s.tokens)]
        tokens: list[int] = []
        rows: list[tuple[int, bool, int, int]] = []
        for segment, start, end in wanted + others:
            assert len(segment.blocks) * BLOCK >= segment.start + end
            tables = segment.blocks.buffer_info()[0], segment.window.buffer_info()[0]
            long_rope = segment.variant.long_rope
            tokens += segment.tokens[start:end]
            rows += [(segment.start + index, long_rope, *tables) for index in range(start, end)]
        self._columns.T[: len(rows), :4] = rows
        self._counts[:] = len(rows), sum(segment.wanted for segment in segments), len(segments)
        for angles in self._angles.values():
            angles.fill(self._columns[0, : len(rows)], self._columns[1, : len(rows)])
        for sharing, words in self._bundles.items():
            first = _bundled(0, [(end - start) * sharing for _, start, end in wanted])
            start = int(self._counts[1]) * sharing
            pairs = first + _bundled(start, [end * sharing for _, _, end in others])
            words[: 2 + len(pairs)] = [len(pairs) // 2, len(first) // 2, *pairs]
        if recurrent:
            self._fill_runs(segments)
        return tokens

    def _fill_runs(self, segments: Sequence[Segment]) -> None:
        order: list[int] = []
        next_wanted, next_other = 0, int(self._counts[1])
        for run, segment in zip(self._runs, segments, strict=False):
            count = len(segment.tokens)
            assert segment.state and segment.drafts <= min(MAX_DRAFTS, count)
            run[:] = (
                len(order),
                count,
                segment.start,
                segment.drafts,
                segment.state.buffer_info()[0],
            )
            order += range(next_other, next_other + count - segment.wanted)
            order += range(next_wanted, next_wanted + segment.wanted)
            next_other += count - segment.wanted
            next_wanted += segment.wanted
        self._columns[4, : len(order)] = order


def _bundled(first: int, counts: list[int]) -> list[int]:
    """Cut consecutive runs of queries into (first, count) pairs, flattened."""
    pairs: list[int] = []
    for count in counts:
        for query in range(first, first + count, QUERIES):
            pairs += (query, min(QUERIES, first + count - query))
        first += count
    return pairs
