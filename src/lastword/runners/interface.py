"""What the engine needs from whatever runs the model."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, TypeAlias

from lastword.core.errors import ModelError


class Variant(NamedTuple):
    """All that a sequence's keys and values depend on, apart from its tokens.

    It roots the prefix cache, so sequences of different variants never share a block. A sequence
    whose variant changes is computed again from its start.
    """

    long_rope: bool = False
    """The sequence is longer than `Capacity.long_rope_after`."""


class Segment(NamedTuple):
    """Consecutive tokens of one sequence, to be run in a step."""

    tokens: Sequence[int]
    start: int
    """The position of the first. The cache holds all before it, or gets them in this step."""
    blocks: "array[int]"
    """The KV block of each `Capacity.block_size` positions."""
    wanted: int
    """How many of the last tokens need logits."""
    sequence_id: int = 0
    """Names whatever a runner keeps for the sequence outside the blocks, until `Runner.release`."""
    variant: Variant = Variant()
    window: "array[int]" = array("i")
    """`Capacity.window_blocks` blocks for each KV block. Those behind the window are never read."""
    state: "array[int]" = array("i")
    """The blocks of the recurrent state."""
    drafts: int = 0
    """How many of the last tokens may be taken back: the next segment may start at any of them."""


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

    def prefetch_draws(self, draws: Iterable[Draw]) -> None:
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
    block_bytes: int = 0
    window: int = 0
    """The most positions that a sliding layer sees."""
    window_blocks: int = 0
    """Blocks that the sliding layers need for each `block_size` positions within the window."""
    state_blocks: int = 0
    """Blocks that the recurrent layers need for each sequence."""
    warm_blocks: int = 0
    """How many of the first blocks already have their memory."""
    max_rows: int
    """The most tokens in one step."""
    max_drafts: int = 256
    """The most draft tokens in one segment."""
    prefill_chunk: int = 96
    """The most prompt tokens in a step in which other sequences decode. It bounds their wait."""
    prefill_stretch: float | None = None
    """If given, those tokens may also make that step only this many times as long."""
    attention_parity: int | None = None
    """The position at which a token's attention costs about as much as the rest of its pass."""
    long_rope_after: int | None = None
    """With LongRoPE, the length past which all of a sequence's positions are encoded another way."""
    paged: bool = True
    """The blocks hold all of a sequence's state. If not, there is no prefix cache or drafting."""
    reserved: bool = False
    """The blocks' memory is already taken, so past prompts may as well fill it."""

    def row_cost(self, position: int) -> int:
        """How many of a step's rows a prompt token counts as, so that steps stay short at depth."""
        return 1 + position // self.attention_parity if self.attention_parity else 1

    def blocks_for(self, length: int) -> int:
        """The most that a sequence holds on its way to this length."""
        blocks = -(-length // self.block_size)
        in_window = min(blocks, -(-(self.window + self.max_rows) // self.block_size) + 1)
        return blocks + in_window * self.window_blocks + self.state_blocks

    def cached_blocks(self, tokens: int) -> int:
        """Those of a prefix cache for this many tokens."""
        snapshots = -(-tokens // _TOKENS_PER_SNAPSHOT)
        return tokens // self.block_size * (1 + self.window_blocks) + snapshots * self.state_blocks

    def within_blocks(self) -> "Capacity":
        """The same, with a context that one sequence has the blocks for."""
        blocks_within(self.block_count * self.block_bytes, self.blocks_for(1) * self.block_bytes)
        longest = bisect_right(range(1, self.context + 1), self.block_count, key=self.blocks_for)
        return replace(self, context=longest)

    def variant_for(self, length: int) -> Variant:
        return Variant(long_rope=self.long_rope_after is not None and length > self.long_rope_after)


CPU_ATTENTION_PARITY = 4096
_TOKENS_PER_SNAPSHOT = 1024


def blocks_within(budget: int, block_bytes: int) -> int:
    if budget < block_bytes:
        raise ModelError(f"the KV cache needs at least {block_bytes} bytes, not {budget}")
    return budget // block_bytes


Predict: TypeAlias = Callable[[Sequence[Segment]], Logits]


class Runner(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    @property
    def predict(self) -> Predict | None:
        """If the model has a multi-token prediction head, a function that runs that alone.

        Each segment is one token: a sequence's newest, or the draft after its last segment here.
        """

    def forward(self, segments: Sequence[Segment]) -> Logits:
        """Run one step. Each layer writes every segment's KV before any segment reads it.

        A `ModelError` means that no later step can succeed. After any other error, the segments'
        state blocks are as they were.
        """

    def release(self, sequence_id: int) -> None:
        """A sequence has ended or been preempted. If it comes back, it starts at a cached prefix."""

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        """Copy state blocks."""

    def discard(self, blocks: Sequence[int]) -> None:
        """Give the memory of unused blocks back to the system, until they are next written."""

    def close(self) -> None:
        """Stop any threads, and let go of the weights and the cache."""


class PreparedRunner(NamedTuple):
    """A runner that suits a model, before the slow work of starting it."""

    name: str
    """Two runners of one name give the same replies."""
    vocabulary_size: int
    start: Callable[[], Runner]
