"""A program for whole texts. It takes the decoder's layers as they are, and changes two things.

- A query sees both ways: all of its own text, or as far as the window on each side.
- A step can have thousands of rows, since every token of a text must be through one layer before
  any can start the next. So a product's tasks are cut by rows as well as by panels, which keeps
  each thread's rows in its own cache from one operation to the next.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lastword.checkpoints.checkpoint import Checkpoint
from lastword.runners.cpu.cache import CacheLayout, KvState
from lastword.runners.cpu.layout import SLICE_ROWS
from lastword.runners.cpu.operations import (
    NO_FLOATS,
    Attend,
    Expand,
    ExpandSlices,
    LayerNormalize,
    Norm,
    Project,
    ProjectSlices,
)
from lastword.runners.cpu.pointers import Int64Pointer
from lastword.runners.cpu.program import Program, Rows, Stream, Tasks


class EncoderProgram(Program):
    def __init__(
        self, checkpoint: Checkpoint, bits: int, stream: Stream, state: KvState, max_rows: int
    ) -> None:
        super().__init__(checkpoint, bits, stream, CacheLayout({0: state}), max_rows)
        self._slices = np.zeros(1, np.int64)
        self._sights: dict[int, NDArray[np.int64]] = {}
        """For each window, the first and the last position that each row sees."""

    def layer_norm(self, module: str, *, in_place: bool) -> Rows:
        """The stream's rows, normalised and quantised. `in_place` also makes them the stream."""
        has = self.checkpoint.has
        gains, biases = ("gamma", "beta") if has(f"{module}.gamma") else ("weight", "bias")
        size, epsilon, _ = self.stream
        rows = self.rows("normed", self.columns)
        operation = LayerNormalize(
            source=self.hidden,
            norm=Norm(self.vector(f"{module}.{gains}", self.columns), self.width, size, epsilon),
            biases=self.vector(f"{module}.{biases}", self.columns)
            if has(f"{module}.{biases}")
            else NO_FLOATS,
            in_place=in_place,
            target=rows.groups,
        )
        self.run(operation)
        return rows

    def run(self, operation: tuple[Any, ...], tasks: Tasks | None = None, scratch: int = 0) -> None:
        if isinstance(operation, Project | Expand):
            assert tasks
            tasks = Tasks(tasks.per_unit, units=Int64Pointer.to(self._slices))
            operation = (
                ProjectSlices(operation)
                if isinstance(operation, Project)
                else ExpandSlices(operation)
            )
        elif isinstance(operation, Attend):
            blank = np.zeros((2, self.max_rows), np.int64)
            firsts, lasts = map(Int64Pointer.to, self._sights.setdefault(operation.window, blank))
            operation = operation._replace(first_positions=firsts, positions=lasts)
        super().run(operation, tasks, scratch)

    def describe(self, lengths: Sequence[int], positions: NDArray[np.int64]) -> None:
        """Note a step's texts, by their lengths and each row's position in its own."""
        rows = len(positions)
        self._slices[0] = -(-rows // SLICE_ROWS)
        ends = np.repeat(lengths, lengths) - 1
        for window, (firsts, lasts) in self._sights.items():
            firsts[:rows] = np.maximum(positions - window, 0) if window else 0
            lasts[:rows] = np.minimum(positions + window, ends) if window else ends
