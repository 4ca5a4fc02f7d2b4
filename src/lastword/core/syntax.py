"""How a model marks its reasoning and writes its calls. One record drives reader and grammar."""

import json
import re
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from enum import Enum, auto
from typing import Any

from lastword.core.request import ToolCall

MARKER = re.compile(r"</?[\w|｜▁]+>|\[/?[A-Z_]+\]")
"""Markup that a tokenizer may have a token of its own for."""


class Body(Enum):
    OBJECT = auto()
    """One JSON object holds the name and the arguments, in any order."""
    JSON = auto()
    """The name is bare, and a JSON object follows."""


@dataclass(frozen=True)
class Tags:
    """The name is bare, and each argument is tagged. Strings are raw, other values JSON."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is: opener, head, the calls with `between` them, closer.

    A call is: before_name, NAME, after_name, ARGUMENTS, after_arguments.
    """

    opener: str
    before_name: str
    after_name: str
    body: Body | Tags
    after_arguments: str
    between: str
    head: str = ""
    closer: str = ""
    bare: bool = False
    """The opener is optional at the start of an answer."""

    @property
    def start(self) -> str:
        return ("" if self.bare else self.opener) + self.head

    @property
    def literals(self) -> tuple[str, ...]:
        tags = astuple(self.body) if isinstance(self.body, Tags) else ()
        around = (self.before_name, self.after_name, self.after_arguments)
        return (self.opener, self.head, *around, *tags, self.between, self.closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (
            f"{self.before_name}{call.name}{self.after_name}"
            f"{self._arguments(call)}{self.after_arguments}"
            for call in calls
        )
        return self.start + self.between.join(written) + self.closer

    def _arguments(self, call: ToolCall) -> str:
        if not isinstance(tags := self.body, Tags) or (arguments := call.parsed()) is None:
            return call.arguments
        return "".join(
            tags.before_key + key + tags.before_value + raw_value(value) + tags.after_value
            for key, value in arguments.items()
        )


def raw_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers, with the newlines that the model writes around them."""

    opening: str
    closing: str

    @property
    def opener(self) -> str:
        return self.opening.strip("\n")

    @property
    def closer(self) -> str:
        return self.closing.strip("\n")


@dataclass(frozen=True)
class Format:
    name: str
    reasoning: ReasoningSyntax | None
    calls: CallSyntax | None

    @property
    def markers(self) -> set[str]:
        literals = list(self.calls.literals) if self.calls else []
        if self.reasoning:
            literals += [self.reasoning.opener, self.reasoning.closer]
        return {marker for literal in literals for marker in MARKER.findall(literal)}
