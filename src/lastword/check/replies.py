"""What a probe asks and what it gets back, in no API's terms."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from lastword.core.events import Json

SCHEMA: Json = {
    "type": "object",
    "properties": {"town": {"type": "string"}, "country": {"type": "string"}},
    "required": ["town", "country"],
    "additionalProperties": False,
}
"""Both the answer's schema and the tool's."""
TOOL = {"name": "get_weather", "description": "The weather in a town."}


class Finish(StrEnum):
    STOP = "stop"
    LIMIT = "limit"
    CALLS = "calls"


class Ask(NamedTuple):
    prompt: str
    limit: int
    stream: bool = False
    stop: tuple[str, ...] = ()
    n: int = 1
    schema: bool = False
    tool: str | None = None
    """`auto` or `required`."""
    thinking: bool = False


@dataclass
class Call:
    name: str = ""
    arguments: str = ""


@dataclass
class Choice:
    """As it was sent: nothing is repaired."""

    text: str = ""
    reasoning: str = ""
    calls: dict[object, Call] = field(default_factory=dict)
    reasons: list[str] = field(default_factory=list)
    """Every finish reason, in the API's own word."""
    finish: Finish | None = None
    late: bool = False
    """Something was written after a finish reason."""
    names_stop: bool = False
    matched: object = None

    def add(self, text: str | None = None, reasoning: str | None = None) -> None:
        self.late |= bool(self.reasons and (text or reasoning))
        self.text += text or ""
        self.reasoning += reasoning or ""

    def add_to_call(self, key: object, name: str | None, arguments: str | None) -> None:
        call = self.calls.setdefault(key, Call())
        call.name += name or ""
        call.arguments += arguments or ""

    def end(self, reason: str | None, meanings: dict[str, Finish]) -> None:
        if reason:
            self.reasons.append(str(reason))
            self.finish = meanings.get(reason)


@dataclass
class Reply:
    choices: dict[int, Choice] = field(default_factory=dict)
    prompt_tokens: int | None = None
    tokens: int | None = None
    total_tokens: int | None = None
    closed: bool = False
    """The stream ended with its API's last event."""

    def choice(self, index: int = 0) -> Choice:
        return self.choices.setdefault(index, Choice())

    def settle_counts(self) -> None:
        """Raises for one that is no number."""
        counts = self.prompt_tokens, self.tokens, self.total_tokens
        self.prompt_tokens, self.tokens, self.total_tokens = (
            c if c is None else int(c) for c in counts
        )

    @property
    def text(self) -> str:
        return self.choice().text
