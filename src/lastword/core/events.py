"""What a reply is made of. Every backend produces these, and every protocol is written from them.

Each choice is a run of events closed by one `End`. A `Usage` follows the last `End`.
"""

from enum import StrEnum
from typing import Any, Literal, TypeAlias

from msgspec import Struct

from lastword.core.errors import RequestError

Json: TypeAlias = dict[str, Any]


class Cause(StrEnum):
    END_OF_TURN = "end_of_turn"
    STOP_TOKEN = "stop_token"
    STOP_SEQUENCE = "stop_sequence"
    MAX_TOKENS = "max_tokens"
    CONTEXT_FULL = "context_full"
    REPETITION = "repetition"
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

    @property
    def is_cut(self) -> bool:
        """Whether the model was stopped for going on too long."""
        return self.at_limit or self is Cause.REPETITION


class EmptyBecause(StrEnum):
    REASONING_HIT_LIMIT = "reasoning_hit_limit"
    REASONING_NEVER_CLOSED = "reasoning_never_closed"
    STOP_AT_ANSWER_START = "stop_at_answer_start"
    CONTROL_TOKENS_ONLY = "control_tokens_only"
    CALL_CUT_BEFORE_NAME = "call_cut_before_name"


class Violation(Struct, frozen=True, omit_defaults=True):
    """A way in which a finished answer or call breaks its schema."""

    path: str
    """A JSON Pointer into the value. A key that the schema does not name is written as `*`."""
    keyword: str
    call_index: int | None = None
    """None for the answer."""


class Ending(Struct, frozen=True, omit_defaults=True):
    cause: Cause
    matched: str | int | None = None
    """The stop sequence or the stop token."""
    empty_because: EmptyBecause | None = None
    reasoning_closed: bool | None = None
    """None on a turn without reasoning."""
    reasoning_looped: bool = False
    """The reasoning went into a loop, and was closed or cut for that."""
    unenforced: tuple[str, ...] = ()
    """Schema keywords that the grammar could not enforce."""
    violations: tuple[Violation, ...] = ()
    upstream_reason: str | None = None
    inferred: bool = False
    usage_estimated: bool = False
    resumed: bool = False
    """A replica died, and another went on with the reply."""
    unchecked: tuple[str, ...] = ()
    """Detectors that failed, and that the operator has set to fail open."""

    def __post_init__(self) -> None:
        if (self.cause is Cause.ERROR) != isinstance(self, Failure):
            raise ValueError("an ending has the cause `error` just if it is a Failure")


class Failure(Ending, frozen=True, kw_only=True):
    """The ending of a choice that went wrong. No other ending can have the cause `error`."""

    error: RequestError

    @classmethod
    def of(cls, error: RequestError, **details: Any) -> "Failure":
        return cls(Cause.ERROR, error=error, **details)


class _Event(Struct, frozen=True, tag=True):
    pass


class Usage(_Event, frozen=True):
    """The whole request's counts so far. Each one replaces the one before."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    details: dict[str, Json] = {}
    """An upstream's own usage object, by its protocol, for clients of that protocol."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class TokenLogprob(Struct, frozen=True):
    token: bytes
    logprob: float | None
    """None for the first token of an echoed prompt."""
    top: tuple[tuple[bytes, float], ...] = ()


class Token(_Event, frozen=True):
    """A generated id, before any trimming. Sent only to callers that ask for ids."""

    choice: int
    id: int


class Logprobs(_Event, frozen=True):
    """Entries for the text that follows."""

    choice: int
    entries: tuple[TokenLogprob, ...]


class Reasoning(_Event, frozen=True):
    choice: int
    text: str


class Text(_Event, frozen=True):
    choice: int
    text: str


class CallStart(_Event, frozen=True):
    choice: int
    index: int
    id: str
    name: str


class CallArguments(_Event, frozen=True):
    choice: int
    index: int
    text: str


class ReasoningSignature(_Event, frozen=True):
    """An upstream's signature for the reasoning just before, which it wants back in history."""

    choice: int
    signature: str
    redacted: bool = False
    """It stands for reasoning that the upstream did not show."""


class Refusal(_Event, frozen=True):
    choice: int
    text: str


class Extra(_Event, frozen=True):
    """Fields of an upstream's reply that have no event. Only its own protocol can carry them."""

    choice: int
    protocol: str
    place: Literal["reply", "choice", "message", "block", "call"]
    fields: Json
    call_index: int | None = None
    """For a call that has begun. Without it, a call's fields are for the next one."""
    is_opaque: bool = False
    """The fields hold nothing that the model wrote in the clear, as with a signature."""


class Detection(Struct, frozen=True, omit_defaults=True):
    """Offsets are code points in the field's whole text, before any redaction. A verdict has none."""

    detection: str
    detection_type: str
    score: float
    start: int | None = None
    end: int | None = None
    text: str | None = None
    details: Json | None = None
    """Whatever else a remote detector said."""
    detector_id: str = ""
    field: str | None = None
    """None for a message's own text."""
    call_index: int | None = None
    action: str | None = None
    """`redact` or `block`. None if the text was only reported."""


class Detections(_Event, frozen=True):
    """What was found in the text that follows; or in the input, if it has a `message_index`."""

    choice: int
    results: tuple[Detection, ...]
    message_index: int | None = None
    text_start: int | None = None
    """Where that text starts in its field. None if it is a whole text that has already been sent."""


class Notice(_Event, frozen=True):
    """A warning about the whole reply: part of the request could not be used as it was sent."""

    code: str
    message: str
    choice: int = 0


class End(_Event, frozen=True):
    choice: int
    ending: Ending

    @property
    def error(self) -> RequestError | None:
        return self.ending.error if isinstance(self.ending, Failure) else None


Content: TypeAlias = (
    Reasoning
    | ReasoningSignature
    | Text
    | Refusal
    | CallStart
    | CallArguments
    | Logprobs
    | Extra
    | Detections
    | Notice
)
Event: TypeAlias = Content | Token | End | Usage
