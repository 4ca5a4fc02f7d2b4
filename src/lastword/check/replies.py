"""What a probe sends and what it gets back, in terms that are the same for every API."""

from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Literal, NamedTuple

from lastword.core.events import Json


def _object_schema(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


class Schema(Enum):
    """The JSON schemas that an answer can be asked to follow."""

    PLACE = _object_schema(town={"type": "string"}, country={"type": "string"})
    RATE = _object_schema(rate={"type": "number", "minimum": 0, "maximum": 10})


TOOL = {"name": "get_weather", "description": "The weather in a town."}
TOOL_SCHEMA = Schema.PLACE.value


class Finish(StrEnum):
    """What a finish reason means, whichever word the API has for it."""

    STOP = "stop"
    LIMIT = "limit"
    CALLS = "calls"


class ProbeRequest(NamedTuple):
    """It is hashable, so that probes which send the same request can share its reply."""

    prompt: str
    limit: int
    """The most output tokens for each choice."""
    stream: bool = False
    stop: tuple[str, ...] = ()
    n: int = 1
    schema: Schema | None = None
    tool_choice: Literal["auto", "required"] | None = None
    """`TOOL` is offered only when this is set."""
    reasoning: bool = False
    history: tuple[str, ...] = ()
    """The messages before the prompt: the user's and the assistant's in turn."""
    limit_field: str | None = None
    """The name to send the limit under, in place of the first one that the server accepted."""


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass
class Choice:
    """One choice exactly as the server sent it, with nothing repaired."""

    text: str = ""
    reasoning: str = ""
    calls: dict[object, Call] = field(default_factory=dict)
    finish_reasons: list[str] = field(default_factory=list)
    """Every finish reason that came, in the API's own words. A sound server sends one."""
    finish: Finish | None = None
    """What the last finish reason means, or None if it is not a standard one."""
    has_text_after_finish: bool = False
    reports_matched_stop: bool = False
    """Whether the reply has a field for the matched stop, even one that is null."""
    matched_stop: object = None

    def add_text(self, text: str | None = None, reasoning: str | None = None) -> None:
        if self.finish_reasons and (text or reasoning):
            self.has_text_after_finish = True
        self.text += text or ""
        self.reasoning += reasoning or ""

    def add_to_call(self, key: object, name: str | None, arguments: str | None) -> None:
        call = self.calls.setdefault(key, Call())
        call.name += name or ""
        call.arguments += arguments or ""

    def add_finish(self, reason: str | None, finishes: dict[str, Finish]) -> None:
        if reason:
            self.finish_reasons.append(str(reason))
            self.finish = finishes.get(reason)

    def set_matched_stop(self, stop: object) -> None:
        self.reports_matched_stop = True
        self.matched_stop = stop


@dataclass
class Reply:
    choices: dict[int, Choice] = field(default_factory=dict)
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    has_last_event: bool = False
    """Whether the stream ended with its API's last event, such as `[DONE]`."""

    def choice(self, index: int = 0) -> Choice:
        """The choice with this index, which is empty if the server has not sent it."""
        return self.choices.setdefault(index, Choice())

    def normalize_usage(self) -> None:
        """Make each count an integer, since some servers send `9.0`. Raises for a non-number."""
        self.prompt_tokens = _as_count(self.prompt_tokens)
        self.completion_tokens = _as_count(self.completion_tokens)
        self.total_tokens = _as_count(self.total_tokens)

    @property
    def text(self) -> str:
        return self.choice().text


def _as_count(value: float | None) -> int | None:
    return None if value is None else int(value)
