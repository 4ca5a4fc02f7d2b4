"""An encoder's program, with the texts of a step end to end in its rows."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np

from lastword.checkpoints.checkpoint import Array, Checkpoint
from lastword.runners import memory
from lastword.runners.cpu.encoder.architecture import EncoderArchitecture
from lastword.runners.cpu.encoder.program import EncoderProgram
from lastword.runners.cpu.layout import BLOCK
from lastword.runners.cpu.startup import bits_of, executable_of
from lastword.runners.encoding import STEP_ROWS, Tokens
from lastword.runners.interface import Segment
from lastword.settings import EngineSettings


class CpuEncoder:
    """Implements `EncoderRunner`. Each text has KV blocks of its own, for the one layer in hand."""

    def __init__(
        self,
        model: EncoderArchitecture,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        head: Sequence[Callable[[Array], Array]],
        longest: int,
    ) -> None:
        self._model, self._head = model, head
        state, max_rows = model.layers[0].attention.state, max(longest, STEP_ROWS)
        assert state
        self._program = p = EncoderProgram(
            checkpoint, bits_of(settings), model.stream, state, max_rows
        )
        model.write(p)
        block_count = STEP_ROWS + max_rows // BLOCK  # A step of many texts has at most STEP_ROWS.
        p.blocks.memory = np.frombuffer(memory.reserve(block_count * p.cache.block_bytes), np.uint8)
        self._positions = self._table(checkpoint, model.family.positions, model.positions.stop)
        self._types = self._table(checkpoint, model.family.types, model.type_count)
        self._executable = executable_of(p, ("encoder", model.stream, model.layers), settings)
        self._hidden = p.buffers["hidden"].view(np.float32, max_rows, p.width)[
            :, : model.stream.size
        ]

    def forward(self, texts: Sequence[Tokens]) -> list[Array]:
        lengths = [len(text.ids) for text in texts]
        positions = np.concatenate([np.arange(length) for length in lengths])
        hidden = self._hidden[: len(positions)]
        assert len(hidden) == len(positions)
        segments = list(_segments(texts))  # The kernels read their tables.
        self._program.describe(lengths, positions)
        self._executable.describe(segments)
        if self._positions is not None:
            hidden += self._positions[positions + self._model.positions.start]
        if self._types is not None:
            types = np.concatenate([text.types for text in texts])
            hidden += self._types.take(types, axis=0, mode="clip")
        self._executable.step()
        states = np.split(hidden, list(accumulate(lengths[:-1])))
        return [reduce(lambda rows, step: step(rows), self._head, each) for each in states]

    def close(self) -> None:
        self._executable.close()
        del self._executable, self._program, self._hidden, self._positions, self._types

    def _table(self, checkpoint: Checkpoint, module: str | None, height: int) -> Array | None:
        if module is None:
            return None
        name, shape = f"{self._model.prefix}{module}.weight", (height, self._model.stream.size)
        return checkpoint.tensor(name, shape).values(slice(None)).astype(np.float32)


def _segments(texts: Sequence[Tokens]) -> Iterator[Segment]:
    end = 0
    for text in texts:
        start, end = end, end - (-len(text.ids) // BLOCK)
        yield Segment(text.ids.tolist(), 0, array("i", range(start, end)), wanted=len(text.ids))
