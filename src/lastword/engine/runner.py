"""What the engine needs from whatever runs the model."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lastword.core.errors import ModelError


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, to be run in a step."""

    tokens: Sequence[int]
    start: int
    """The position of the first. The cache holds all before it, or gets them in this step."""
    blocks: "array[int]"
    """The KV block of each `Runner.block_size` positions."""
    wanted: int
    """How many of the last tokens need logits."""
    far: bool = False
    """The sequence is longer than `Runner.switch_at`."""


@dataclass(frozen=True, slots=True)
class Sampler:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


class Adjustment(NamedTuple):
    """Changes to some tokens' logits, made before a draw."""

    repeated: Sequence[int]
    """Tokens that take the repetition penalty."""
    penalty: float
    added: Mapping[int, float]


class Draw(NamedTuple):
    """All that the choice of one token depends on."""

    row: int
    sampler: Sampler
    key: int = 0
    adjustment: Adjustment | None = None
    mask: bytes | None = None
    """A bit for each token, set if it is allowed."""


LOWEST_LOGPROB = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""


class Scores(NamedTuple):
    """Log probabilities as the model gave them, before any adjustment."""

    logprob: float
    top: list[tuple[int, float]]


class Logits(Protocol):
    """A step's wanted rows, in the order of its segments. Valid until the next step."""

    def foresee(self, draws: Iterable[Draw]) -> None:
        """Wait for the step to finish. A device makes these likely draws together meanwhile."""

    def draw(self, draw: Draw) -> int | None:
        """A token, or None if all are ruled out."""

    def scores(self, row: int, token: int, top: int) -> Scores: ...


@dataclass(frozen=True, kw_only=True)
class Capacity:
    context: int
    """The longest sequence that the model and the cache both allow."""
    block_size: int
    block_count: int
    max_rows: int
    """The most tokens in one step."""
    smooth_rows: int = 96
    """Prompt tokens in a step while other sequences are writing, which bounds their gap."""
    switch_at: int | None = None
    """A length past which all of a sequence's positions are encoded another way."""
    paged: bool = True
    """The blocks hold all of a sequence's state. If not, none is shared and no token is guessed."""
    reserved: bool = False
    """The blocks' memory is already taken, so past prompts may as well fill it."""


def blocks_within(budget: int, block_bytes: int) -> int:
    if budget < block_bytes:
        raise ModelError(f"the KV cache needs at least {block_bytes} bytes, not {budget}")
    return budget // block_bytes


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    def forward(self, segments: Sequence[Segment]) -> Logits:
        """Run one step. Each layer writes every segment's KV before any segment reads it.

        A `ModelError` means that no later step can succeed.
        """

    def close(self) -> None: ...


class Plan(NamedTuple):
    """A runner that suits a model, before the slow work of starting it."""

    name: str
    """Two runners of one name give the same replies."""
    vocabulary_size: int
    start: Callable[[], Runner]
