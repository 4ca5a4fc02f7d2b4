"""A decoder as an encoder: its last hidden states, in place of its logits.

Attention looks only back, so the texts are run as prompts are, a step's worth of tokens at a time.
"""

from array import array
from collections.abc import Iterator, Sequence
from itertools import accumulate, count, islice

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.runners import memory
from lastword.runners.cpu.architecture import Architecture
from lastword.runners.cpu.layout import BLOCK, MAX_ROWS
from lastword.runners.cpu.program import Output
from lastword.runners.cpu.startup import bits_of, executable_of
from lastword.runners.encoding import STEP_ROWS, Tokens
from lastword.runners.interface import Segment
from lastword.settings import EngineSettings

_KEPT_BYTES = 192 << 20
"""The KV memory that stays between steps. A long text's is given back."""


class CpuDecoderStates:
    """Implements `EncoderRunner`."""

    def __init__(
        self, model: Architecture, checkpoint: Checkpoint, settings: EngineSettings, longest: int
    ) -> None:
        p = model.body(checkpoint, bits_of(settings))
        p.add_normalized(p.hidden, model.final_norm, Output(p.hidden, add=False))
        self._cache = cache = p.cache
        whole_blocks = STEP_ROWS + longest // BLOCK
        self._block_count = (
            whole_blocks * (1 + cache.window_blocks) + STEP_ROWS * cache.state_blocks
        )
        self._blocks = memory.reserve(self._block_count * cache.block_bytes)
        p.blocks.memory = np.frombuffer(self._blocks, np.uint8)
        self._executable = executable_of(p, ("states", model), settings)
        self._hidden = p.buffers["hidden"].view(np.float32, MAX_ROWS, p.width)[
            :, : model.stream.size
        ]

    def forward(self, texts: Sequence[Tokens]) -> list[Array]:
        lengths, free, done = [len(text.ids) for text in texts], count(), 0
        states = np.empty((sum(lengths), self._hidden.shape[1]), np.float32)
        for step in self._steps(texts, free):
            self._executable.run(step)
            rows = sum(segment.wanted for segment in step)
            states[done : done + rows] = self._hidden[:rows]
            done += rows
        block_bytes = self._cache.block_bytes
        memory.discard(self._blocks, block_bytes, range(_KEPT_BYTES // block_bytes, next(free)))
        return list(np.split(states, list(accumulate(lengths[:-1]))))

    def close(self) -> None:
        self._executable.close()
        del self._executable, self._blocks, self._hidden

    def _steps(self, texts: Sequence[Tokens], free: Iterator[int]) -> Iterator[list[Segment]]:
        step: list[Segment] = []
        room = MAX_ROWS
        for text in texts:
            needed = -(-len(text.ids) // BLOCK)
            sizes = needed, needed * self._cache.window_blocks, self._cache.state_blocks
            blocks, window, state = (array("i", islice(free, size)) for size in sizes)
            start = 0
            while tokens := text.ids[start : start + room].tolist():
                step.append(Segment(tokens, start, blocks, len(tokens), window=window, state=state))
                start, room = start + len(tokens), room - len(tokens)
                if not room:
                    yield step
                    step, room = [], MAX_ROWS
        if step:
            yield step
