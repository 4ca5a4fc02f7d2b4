"""A layer: a mixer, which looks at earlier tokens, and then a feed-forward, which does not."""

from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np

from lastword.runners.cpu.cache import State
from lastword.runners.cpu.layout import GROUP
from lastword.runners.cpu.operations import Scale
from lastword.runners.cpu.pointers import FloatPointer
from lastword.runners.cpu.program import Output, Program, Rows


class Body(Protocol):
    def forward(self, p: Program, rows: Rows, output: Output) -> None:
        """Add the operations that take the normalised rows to the output."""


class Mixer(Body, Protocol):
    @property
    def state(self) -> State | None:
        """What it keeps of earlier tokens."""


AnyBody = TypeVar("AnyBody", bound=Body, covariant=True)


@dataclass(frozen=True)
class Block(Generic[AnyBody]):
    """A body that reads the residual stream, with the modules of the norms around it."""

    input_norm: str | None
    body: AnyBody
    output_norm: str | None = None

    def forward(self, p: Program, output: Output) -> None:
        rows = p.normalize(p.hidden, self.input_norm, p.columns)
        if not self.output_norm:
            self.body.forward(p, rows, output)
            return
        result = p.buffer("block", FloatPointer, p.width)
        self.body.forward(p, rows, Output(result, add=False))
        p.add_normalized(result, self.output_norm, output)


@dataclass(frozen=True)
class Parallel:
    """Blocks that read the same stream. Their sum is normalised."""

    blocks: tuple[Block[Body], ...]
    output_norm: str

    def forward(self, p: Program, output: Output) -> None:
        summed = p.buffer("blocks", FloatPointer, p.width)
        for index, block in enumerate(self.blocks):
            block.forward(p, Output(summed, add=index > 0))
        p.add_normalized(summed, self.output_norm, output)


@dataclass(frozen=True)
class Layer:
    mixer: Block[Mixer] | None
    feed_forward: Block[Body] | Parallel | None
    residual_scale: float = 1.0
    embedding: Block[Body] | None = None
    """Adds the token's embedding for this layer."""
    scalar: str | None = None
    """A tensor of one number, which multiplies the stream at the end."""

    def forward(self, p: Program) -> None:
        for block in (self.mixer, self.feed_forward, self.embedding):
            if block:
                block.forward(p, Output(p.hidden, add=True, scale=self.residual_scale))
        if self.scalar:
            p.run(Scale(p.hidden, p.width, p.vector(self.scalar, np.zeros(GROUP, int))))
