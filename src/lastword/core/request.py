"""The one request that every protocol is read into.

It has four parts, by who may read what. `Input` and `Generation` decide the reply, and are all that
a model's fingerprint needs. `Delivery` says how the caller wants it, and cannot change it.
`Envelope` says who asked, and of whom.

Nothing in a request changes once it is made: a stage that needs another request makes a copy. What
does change while a reply is being made is in the `Control` that travels beside it.
"""

import secrets
import time
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal, TypeAlias

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from lastword.core.events import Json
from lastword.core.repetition.settings import RepetitionSetting
from lastword.core.retrieval import Task

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]
Prompt: TypeAlias = str | tuple[int, ...]

ANY_OBJECT: Json = {"type": "object"}
"""The schema of JSON mode."""
_TRACE_HEADERS = ("x-request-id", "traceparent", "tracestate")


def whole_object(text: str) -> Json | None:
    """JSON text as an object, or None if it is not a whole one."""
    try:
        return msgspec.json.decode(text, type=Json)
    except (msgspec.DecodeError, RecursionError):
        return None


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    """JSON text, or the start of it if the call was cut."""

    def parsed(self) -> Json | None:
        return whole_object(self.arguments)

    def as_object(self) -> Json:
        """For an upstream, which would refuse a cut call in history."""
        if (parsed := self.parsed()) is not None:
            return parsed
        return {"unfinished_arguments": self.arguments} if self.arguments.strip() else {}


class Attachment(Struct, frozen=True):
    """A part of a message that is not text. An image has its URL, which may be a data URL."""

    kind: str
    url: str | None = None


class Thought(Struct, frozen=True):
    text: str
    signature: str = ""
    redacted: bool = False


class Message(Struct, frozen=True):
    role: Role
    parts: tuple[str | Attachment, ...] = ()
    thoughts: tuple[Thought, ...] = ()
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """The call that a tool message answers."""
    name: str | None = None

    @property
    def reasoning(self) -> str:
        return "".join(thought.text for thought in self.thoughts)

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool = False
    declared: Json | None = None
    """The caller's own Chat-style declaration, which a template prints key by key."""
    freeform: bool = False
    """It takes raw text. The schema is ours, and only wraps that text for the model."""

    def declaration(self) -> Json:
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        function = {key: value for key, value in fields.items() if value is not None}
        return self.declared or {"type": "function", "function": function}


class ToolChoice(StrEnum):
    AUTO = "auto"
    NONE = "none"
    REQUIRED = "required"
    NAMED = "named"
    """Exactly one call, to the one allowed tool."""

    @property
    def forced(self) -> bool:
        return self in (ToolChoice.REQUIRED, ToolChoice.NAMED)


class Constraint(Struct, frozen=True):
    """What the answer must match: a JSON Schema, a regular expression, choices or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    source: Any
    strict: bool = False
    param: str = "response_format"
    """The request field that it came from, for errors."""


class Sampling(Struct, frozen=True, omit_defaults=True):
    """None leaves a setting to the model's generation config, or to the upstream."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None


class Input(Struct, frozen=True, kw_only=True):
    """What the model reads: a conversation (`messages`), or raw `prompts` to continue. Never both."""

    messages: tuple[Message, ...] = ()
    prompts: tuple[Prompt, ...] = ()
    suffix: str = ""
    """What follows each of the prompts. The model writes what goes between."""
    query: str = ""
    """What the prompts are to be ranked for."""
    tools: tuple[Tool, ...] = ()
    template_arguments: Mapping[str, Any] = {}
    prefill: bool = False
    """Continue the last message, which is the assistant's."""
    open_turn: bool = True
    """End the prompt with the start of an assistant turn."""
    add_special_tokens: bool = True
    """For raw text prompts: add what the tokenizer adds, such as BOS."""

    @property
    def texts_param(self) -> str:
        """The field that holds the prompts of a request with a task."""
        return "documents" if self.query else "input"

    @property
    def continued_text(self) -> str:
        """The start of the reply, if the caller has written one."""
        return self.messages[-1].text if self.prefill else ""


class Generation(Struct, frozen=True, kw_only=True):
    """What the model may write, when it must stop, and what the reply holds."""

    n: int = 1
    sampling: Sampling = Sampling()

    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop: bool = False
    end_text: str = ""
    """Text that is cut off like a stop sequence, but that ends the turn as an end token would."""
    repetition_detection: RepetitionSetting = None

    constraint: Constraint | None = None
    tool_choice: ToolChoice = ToolChoice.AUTO
    allowed_tools: tuple[str, ...] | None = None
    """The tools that may be called, if not all."""
    parallel_calls: bool = True

    thinking: bool | None = None
    """None follows the template's own default."""
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    show_reasoning: bool = True

    logprobs: int | None = None
    """How many alternatives each entry lists; None for no entries."""
    echo: bool = False
    foreign: tuple[str, ...] = ()
    """Fields that would change the reply and have no place here: to be passed on or refused."""


class Delivery(Struct, frozen=True, kw_only=True):
    stream: bool = False
    """The caller wants events as they happen. It cannot change what they add up to."""
    background: bool = False
    """The reply is made and kept whether or not the caller stays connected."""
    final_usage: bool = False
    running_usage: bool = False
    as_function_call: bool = False
    """The caller declared `functions`, which came before tools, and reads a call in that form."""
    token_ids: bool = False
    """Send each generated id, where that is possible."""
    needs_token_ids: bool = False
    """The caller relies on the ids, so a guard that would hide them must refuse the request."""


class Origin(Struct, frozen=True):
    """The request as it came. An upstream of the same protocol gets this, so nothing is lost."""

    protocol: str = ""
    body: Mapping[str, Any] = {}
    headers: Mapping[str, str] = {}
    """The protocol's own."""
    passed: Mapping[str, str] = {}
    """Headers for upstreams and detectors: the operator's choice, and those that trace a request."""


class Detectors(Struct, frozen=True):
    """The caller's detectors by id, with their parameters."""

    input: Mapping[str, Json] = {}
    output: Mapping[str, Json] = {}


class Envelope(Struct, frozen=True, kw_only=True):
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    created: int = field(default_factory=lambda: int(time.time()))
    model: str = ""
    caller: str = ""
    """Who asked. Nothing cached for one caller is used for another."""
    origin: Origin = Origin()
    detectors: Detectors = Detectors()


class Request(Struct, frozen=True):
    input: Input = Input()
    generation: Generation = Generation()
    delivery: Delivery = Delivery()
    envelope: Envelope = field(default_factory=Envelope)
    task: Task | None = None
    """Given if it asks for vectors or a ranking, and not for a reply."""

    def with_generation(self, **changes: Any) -> "Request":
        return replace(self, generation=replace(self.generation, **changes))

    def with_default_repetition(self, setting: RepetitionSetting) -> "Request":
        """With a model's `repetition_detection`, unless the request has its own."""
        is_left_to_model = setting is not None and self.generation.repetition_detection is None
        return self.with_generation(repetition_detection=setting) if is_left_to_model else self

    def with_delivery(self, **changes: Any) -> "Request":
        return replace(self, delivery=replace(self.delivery, **changes))

    def with_envelope(self, **changes: Any) -> "Request":
        return replace(self, envelope=replace(self.envelope, **changes))

    def untraced(self) -> "Request":
        """Without the headers that differ for each request, and cannot change its reply."""
        origin = self.envelope.origin
        passed = {name: each for name, each in origin.passed.items() if name not in _TRACE_HEADERS}
        return self.with_envelope(origin=replace(origin, passed=passed))

    @property
    def choices(self) -> int:
        return 0 if self.task else self.generation.n * (len(self.input.prompts) or 1)

    @property
    def callable_tools(self) -> tuple[Tool, ...]:
        if self.generation.tool_choice is ToolChoice.NONE:
            return ()
        allowed = self.generation.allowed_tools
        return tuple(tool for tool in self.input.tools if allowed is None or tool.name in allowed)

    @property
    def offered_tools(self) -> tuple[Tool, ...]:
        """Those that the model is shown. One that it may never call would only tempt it."""
        is_free = self.generation.tool_choice is ToolChoice.AUTO
        return self.callable_tools if is_free else self.input.tools

    @property
    def text_stops(self) -> tuple[str, ...]:
        """The stops that apply: none to a chat's JSON answer, which they could only break."""
        return () if self.answers_in_json else self.generation.stop

    @property
    def answers_in_json(self) -> bool:
        constraint = self.generation.constraint
        return bool(self.input.messages and constraint and constraint.kind == "json")


class Control:
    """What later stages tell a model while it is replying. Any thread may use it."""

    def __init__(self) -> None:
        self._dropped: set[int] = set()

    def drop(self, choice: int) -> None:
        """Nobody wants any more of this choice, though the others go on."""
        self._dropped.add(choice)

    def is_dropped(self, choice: int) -> bool:
        return choice in self._dropped
