"""What a reply is made of. Every backend produces these, and every protocol is written from them.

Each choice is a run of events closed by one `End`. A `Usage` follows the last `End`.
"""

from enum import StrEnum
from typing import Any, TypeAlias

from msgspec import Struct

from lastword.core.errors import RequestError


class Cause(StrEnum):
    END_OF_TURN = "end_of_turn"
    STOP_TOKEN = "stop_token"
    STOP_SEQUENCE = "stop_sequence"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    GUARDRAIL = "guardrail"
    ERROR = "error"
    CANCELLED = "cancelled"

    @property
    def finished(self) -> bool:
        """Whether the model got to the end of what it had to say."""
        return self in (Cause.END_OF_TURN, Cause.STOP_TOKEN, Cause.STOP_SEQUENCE)

    @property
    def at_limit(self) -> bool:
        return self in (Cause.MAX_TOKENS, Cause.CONTEXT_FULL)


class EmptyBecause(StrEnum):
    REASONING_HIT_LIMIT = "reasoning_hit_limit"
    REASONING_NEVER_CLOSED = "reasoning_never_closed"
    STOP_AT_ANSWER_START = "stop_at_answer_start"
    CONTROL_TOKENS_ONLY = "control_tokens_only"
    CALL_CUT_BEFORE_NAME = "call_cut_before_name"


class Ending(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    matched: str | int | None = None
    """The stop sequence or the stop token."""
    empty_because: EmptyBecause | None = None
    reasoning_closed: bool | None = None
    """None on a turn without reasoning."""
    unenforced: tuple[str, ...] = ()
    """Schema keywords that the grammar could not enforce."""
    upstream_reason: str | None = None
    inferred: bool = False
    usage_estimated: bool = False


class Usage(Struct, frozen=True):
    """The whole request's counts so far. Each one replaces the one before."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class TokenLogprob(Struct, frozen=True):
    token: bytes
    logprob: float | None
    """None for the first token of an echoed prompt."""
    top: tuple[tuple[bytes, float], ...] = ()


class Token(Struct, frozen=True):
    """A generated id, before any trimming. Sent only to callers that ask for ids."""

    choice: int
    id: int


class Logprobs(Struct, frozen=True):
    """Entries for the text that follows."""

    choice: int
    entries: tuple[TokenLogprob, ...]


class Reasoning(Struct, frozen=True):
    choice: int
    text: str


class Text(Struct, frozen=True):
    choice: int
    text: str


class CallStart(Struct, frozen=True):
    choice: int
    index: int
    id: str
    name: str


class CallArguments(Struct, frozen=True):
    choice: int
    index: int
    text: str


class End(Struct, frozen=True):
    choice: int
    ending: Ending
    error: RequestError | None = None


Event: TypeAlias = Token | Logprobs | Reasoning | Text | CallStart | CallArguments | End | Usage
Json: TypeAlias = dict[str, Any]
