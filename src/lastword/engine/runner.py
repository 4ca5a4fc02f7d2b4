"""What the engine needs from whatever runs the model."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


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


class Scores(NamedTuple):
    """Log probabilities as the model gave them, before any adjustment."""

    logprob: float
    top: list[tuple[int, float]]


class Logits(Protocol):
    """A step's wanted rows, in the order of its segments. Valid until the next step."""

    def draw(
        self,
        row: int,
        sampler: Sampler,
        key: int,
        adjustment: Adjustment | None = None,
        mask: bytes | None = None,
    ) -> int | None:
        """A token that depends on these arguments alone, or None if all are ruled out.

        `mask` has a bit for each token, set if it is allowed.
        """

    def scores(self, row: int, token: int, top: int) -> Scores: ...


class Runner(Protocol):
    @property
    def vocabulary_size(self) -> int: ...

    @property
    def context(self) -> int:
        """The longest sequence that the model and the cache both allow."""

    @property
    def block_size(self) -> int: ...

    @property
    def block_count(self) -> int: ...

    @property
    def max_rows(self) -> int:
        """The most tokens in one step."""

    @property
    def switch_at(self) -> int | None:
        """A length past which all of a sequence's positions are encoded another way."""

    def forward(self, segments: Sequence[Segment]) -> Logits:
        """Run one step. Each layer writes every segment's KV before any segment reads it."""

    def close(self) -> None: ...
