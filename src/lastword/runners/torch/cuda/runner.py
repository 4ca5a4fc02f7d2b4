"""The paged runner on CUDA. A step is padded to one of a few sizes, and each size has a graph."""

import warnings
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from threading import get_ident
from typing import Any

import numpy as np
import torch

from lastword.core.errors import ModelError
from lastword.runners.interface import Segment
from lastword.runners.torch.attention import BLOCK, Tile
from lastword.runners.torch.cuda.attention import PROGRAMS, KernelPaging, tile_size
from lastword.runners.torch.cuda.fusion import compiled_layers, fuse_projections
from lastword.runners.torch.model import Model
from lastword.runners.torch.paged import PagedRunner, lay_out
from lastword.runners.torch.survey import AttentionShape

_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384, 512, 768, 1024, 1536, 2048)
_ONE_ROW = {"coordinate_descent_tuning": True}
"""This turns a product with one row into a tuned reduction, which fuses with its neighbours."""
_GRAPHED_LOGITS = 256
"""Only a prompt that is being scored wants more rows of logits."""


def _aligned(count: int) -> int:
    """Compiled kernels assume that their inputs start at a multiple of 16 bytes."""
    return count + -count % 4


class CudaRunner(PagedRunner):
    """A step's inputs go to the device in one copy, into one int32 buffer.

    For each padded size, the buffer's sections start at fixed places, as a graph requires:

        tokens | positions | slots | wanted rows | tiles (4 numbers each) | block tables
    """

    def __init__(
        self, model: Model, shapes: Mapping[Any, AttentionShape], kv_bytes: int, max_batch: int
    ) -> None:
        super().__init__(model, shapes, kv_bytes, max_batch)
        self._sequences = max(max_batch, 2)
        self._group = max(shape.heads // shape.kv_heads for shape in shapes.values())
        tables = self._sequences * (self.capacity.context // BLOCK + 1)
        self._numbers = torch.zeros(9 * _SIZES[-1] + tables, dtype=torch.int32, device=model.device)
        self._arrivals = torch.zeros(PROGRAMS, dtype=torch.int32, device=model.device)
        self._sections = {size: self._sections_of(size) for size in _SIZES}

    def _sections_of(self, size: int) -> list[int]:
        """Room for tokens, positions, slots, wanted rows and tiles. The tables follow."""
        tiles = min(size, self._sequences + 1 + size // tile_size(size, self._group))
        return [*[_aligned(size)] * 4, 4 * tiles]

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        size, wanted = self._send(segments)
        return self._compute(size, wanted)

    def _send(self, segments: Sequence[Segment], least: int = 0) -> tuple[int, int]:
        """Copy a step to the device. Returns its padded size, and how many rows need logits."""
        long_rope = any(segment.variant.long_rope for segment in segments)
        count = sum(len(segment.tokens) for segment in segments)
        # The long encoding is selected by a row of padding, so there must be one.
        needed = count + 1 if long_rope else count
        size = _SIZES[bisect_left(_SIZES, max(needed, least))]
        stride = tile_size(size, self._group)
        rows = lay_out(segments, stride)
        self._pad(rows, size, long_rope=long_rope)
        for row in range(count, size, stride):
            # A tile that ends at position 0 attends to nothing.
            height = min(stride, size - row)
            rows.tiles.append(Tile(row, height, position=-height, table=0))
        numbers: list[int] = []
        tiles = list(chain.from_iterable(rows.tiles))
        lists = rows.tokens, rows.positions, rows.slots, rows.wanted, tiles
        for section, room in zip(lists, self._sections[size], strict=True):
            numbers += section
            numbers += [0] * (room - len(section))
        data = np.concatenate([np.array(numbers, np.int32), np.frombuffer(rows.tables, np.int32)])
        self._numbers[: len(data)].copy_(torch.from_numpy(data), non_blocking=True)
        return size, len(rows.wanted)

    def _compute(self, size: int, wanted: int) -> torch.Tensor:
        sections = self._sections[size]
        *lists, tiles, tables = self._numbers.tensor_split(np.cumsum(sections).tolist())
        tokens, positions, slots, rows = (each[:size] for each in lists)
        paging = KernelPaging(slots, tables, tiles.view(-1, 4), self._arrivals, self._group)
        state = {"use_cache": False, "paging": paging}
        return self._model.run(tokens, positions.long(), rows[:wanted], **state)[0]


class GraphRunner(CudaRunner):
    """Each size is recorded at the start, so no request waits for the compiler."""

    def __init__(
        self, model: Model, shapes: Mapping[Any, AttentionShape], kv_bytes: int, max_batch: int
    ) -> None:
        fuse_projections(model.module)
        super().__init__(model, shapes, kv_bytes, max_batch)
        with ExitStack() as undo:
            undo.callback(super().close)
            self._check_no_synchronization()
            undo.enter_context(compiled_layers(model.module))
            torch.cuda.empty_cache()
            # Graphs share memory only if they are recorded on one stream.
            pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            # One row is compiled as a case of its own, and all other sizes together.
            with torch._dynamo.config.patch(recompile_limit=256):
                with torch._inductor.config.patch(_ONE_ROW):
                    self._graphs = {1: self._record(1, pool)}
                self._graphs |= {size: self._record(size, pool) for size in reversed(_SIZES[1:])}
            self._undo = undo.pop_all()

    def _check_no_synchronization(self) -> None:
        """Refuse a model whose pass makes the host wait for the device.

        A graph cannot record that, and a recording that fails can damage torch's allocator.
        """
        self._send([], 2)
        self._compute(2, 2)
        warned = []
        with warnings.catch_warnings(action="always"):
            # The mode is the whole process's, and another model may be at work in its own thread.
            warnings.showwarning = lambda text, *_: warned.append((get_ident(), str(text)))
            torch.cuda.set_sync_debug_mode("warn")
            try:
                self._compute(2, 2)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        own_warnings = [text for thread, text in warned if thread == get_ident()]
        if any("called a synchronizing" in text for text in own_warnings):
            raise ModelError("its pass waits for the device, which a graph cannot record")

    def _record(self, size: int, pool: Any) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        self._send([], size)
        self._compute(size, wanted := min(size, _GRAPHED_LOGITS))
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                logits = self._compute(size, wanted)
            finally:
                graph.capture_end()
        return graph, logits

    def _run(self, segments: Sequence[Segment]) -> torch.Tensor:
        size, wanted = self._send(segments)
        if wanted > _GRAPHED_LOGITS:
            return self._compute(size, wanted)
        graph, logits = self._graphs[size]
        graph.replay()
        return logits[:wanted]

    def close(self) -> None:
        self._graphs.clear()
        self._undo.close()
