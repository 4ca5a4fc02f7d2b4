"""The CPU runner: a decoder's program, over a cache of blocks."""

import mmap
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lastword.runners import memory
from lastword.runners.cpu.architecture import Architecture
from lastword.runners.cpu.executable import Executable
from lastword.runners.cpu.layout import BLOCK, MAX_DRAFTS, MAX_ROWS, padded
from lastword.runners.cpu.logits import HostLogits
from lastword.runners.cpu.native import Kernels
from lastword.runners.cpu.program import Program
from lastword.runners.cpu.weights import Weights, advise_huge_pages
from lastword.runners.interface import (
    CPU_ATTENTION_PARITY,
    Capacity,
    Predict,
    Segment,
    blocks_within,
)

_PREFILL_STRETCH = 3.0
"""At this, reading the weights is already hidden behind the arithmetic, so more would gain little."""
_WARM_BYTES = 192 << 20
"""The most of the KV cache that is touched before the first request."""


class CpuRunner:
    """Implements `Runner`."""

    def __init__(
        self,
        model: Architecture,
        program: Program,
        weights: Weights,
        kernels: Kernels,
        threads: int,
        kv_bytes: int,
    ) -> None:
        self._vocabulary_size = model.vocabulary_size
        self._predicts = bool(program.draft_operations)
        cache = program.cache
        block_count = blocks_within(kv_bytes, cache.block_bytes)
        self.capacity = Capacity(
            context=model.context,
            block_size=BLOCK,
            block_count=block_count,
            block_bytes=cache.block_bytes,
            window=cache.window,
            window_blocks=cache.window_blocks,
            state_blocks=cache.state_blocks,
            max_rows=MAX_ROWS,
            max_drafts=MAX_DRAFTS if cache.state_blocks else MAX_ROWS,
            attention_parity=CPU_ATTENTION_PARITY,
            prefill_stretch=_PREFILL_STRETCH,
            long_rope_after=model.long_rope_after,
        ).within_blocks()
        self._cache_memory = memory.reserve(block_count * cache.block_bytes)
        advise_huge_pages(self._cache_memory)
        program.blocks.memory = np.frombuffer(self._cache_memory, np.uint8)
        self._cache = program.blocks.view(np.uint8, block_count, cache.block_bytes)
        self._executable = Executable(program, weights, kernels, threads)
        logits = program.buffers["logits"].view(np.float32, MAX_ROWS, padded(model.vocabulary_size))
        self._logits = HostLogits(kernels, logits)

    def forward(self, segments: Sequence[Segment]) -> HostLogits:
        self._executable.run(segments)
        return self._logits_of(segments)

    @property
    def predict(self) -> Predict | None:
        return self._predict if self._predicts else None

    def _predict(self, segments: Sequence[Segment]) -> HostLogits:
        self._executable.run(segments, drafting=True)
        return self._logits_of(segments)

    def _logits_of(self, segments: Sequence[Segment]) -> HostLogits:
        # The vocabulary's padding must never be drawn.
        wanted = sum(segment.wanted for segment in segments)
        self._logits.rows[:wanted, self._vocabulary_size :] = -np.inf
        return self._logits

    def warm_up(self, tokens: int) -> None:
        """Read the weights in, and touch the first KV blocks: a page's first use is slow."""
        capacity = self.capacity
        wanted = capacity.cached_blocks(tokens)
        blocks = min(wanted, _WARM_BYTES // capacity.block_bytes, capacity.block_count)
        self.capacity = replace(capacity, warm_blocks=blocks)
        self._cache[:blocks, :: mmap.PAGESIZE] = 0
        table, end = array("i", range(capacity.blocks_for(1))), 1 + capacity.window_blocks
        self.forward([Segment([0] * 8, 0, table[:1], 8, window=table[1:end], state=table[end:])])

    def release(self, sequence_id: int) -> None:
        """The blocks hold all of a sequence's state, so there is nothing else to free."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for source, target in zip(sources, targets, strict=True):
            self._cache[target] = self._cache[source]

    def discard(self, blocks: Sequence[int]) -> None:
        memory.discard(self._cache_memory, self.capacity.block_bytes, blocks)

    def close(self) -> None:
        """Each mapping goes with its last view, so none can go while something still reads it."""
        self._executable.close()
        del self._executable, self._cache, self._cache_memory, self._logits
