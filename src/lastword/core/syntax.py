"""How a model marks its reasoning and writes its calls. One record drives reader and grammar."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from lastword.core.request import ToolCall
from lastword.core.schemas.alternatives import type_of

MARKER = re.compile(r"</?[\w|｜▁:]+>|<\|[^<>\s]+>|\[/?[A-Z_]+\]")
"""Markup that a tokenizer may have a token of its own for."""

ID, INDEX, TYPE = "\ue000", "\ue001", "\ue002"
"""Slots in a literal, for a word that varies: a call's id, its number, and a value's type."""
NAME = "\ue003"
"""Where a header has the tool's name."""
_SAMPLE_ID = "a1b2c3d4e"
_TOKEN_LIKE = re.compile(r"(?=.*[<>\[\]|｜◁▷])(?=.*\w)\S{3,}")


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
    type_words: tuple[tuple[str, str], ...] = ()
    """For each JSON Schema type, what fills the `TYPE` slot of `before_value`."""
    escape: tuple[str, str] | None = None
    """What may enclose a string that holds markup, as CDATA does."""

    @property
    def literals(self) -> tuple[str, ...]:
        return self.before_key, self.before_value, self.after_value

    def write(self, arguments: dict[str, Any]) -> str:
        return "".join(self._member(key, value) for key, value in arguments.items())

    def _member(self, key: str, value: Any) -> str:
        before_value = self.before_value.replace(
            TYPE, dict(self.type_words).get(type_of(value), "")
        )
        raw = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return self.before_key + key + before_value + raw + self.after_value


@dataclass(frozen=True)
class Literals:
    """The name is bare, and so are the arguments' keys. Values are nested, much as in JSON."""

    opener: str
    assign: str
    comma: str
    closer: str
    quote: str = ""
    """Encloses a raw string, and then nested keys are bare too. Without it, values are Python's."""

    @property
    def literals(self) -> tuple[str, ...]:
        return self.opener, self.assign, self.comma, self.closer, self.quote

    @cached_property
    def bare_key(self) -> str:
        """The pattern of a key that needs no quotes."""
        other = rf"""[^{self.assign},(){{}}\[\]<"'\s]"""
        return f"{other}(?:{other}| )*"

    def write(self, arguments: dict[str, Any]) -> str:
        members = (
            self.key(key) + self.assign + self._value(value) for key, value in arguments.items()
        )
        return self.opener + self.comma.join(members) + self.closer

    def key(self, key: str) -> str:
        return key if re.fullmatch(self.bare_key, key) and key == key.strip() else self._value(key)

    def _value(self, value: Any) -> str:
        if not self.quote:
            return json.dumps(value, ensure_ascii=False) if isinstance(value, str) else repr(value)
        match value:
            case str():
                return self.quote + value + self.quote
            case dict():
                return self.write(value)
            case list():
                return f"[{self.comma.join(map(self._value, value))}]"
            case _:
                return json.dumps(value)


PYTHON = Literals("(", "=", ", ", ")")


@dataclass(frozen=True)
class CallSyntax:
    """A run of calls is: opener, head, the calls with `between` them, closer.

    A call is: before_name, NAME, label, after_name, ARGUMENTS, after_arguments.
    """

    opener: str
    before_name: str
    after_name: str
    body: Body | Tags | Literals
    after_arguments: str
    between: str
    head: str = ""
    closer: str = ""
    label: str = ""
    """The call's id or number, which a model may leave out."""
    bare: bool = False
    """The opener is optional at the start of an answer."""
    has_name: bool = True
    """If not, only the header of the call's message names the tool."""

    @property
    def start(self) -> str:
        return ("" if self.bare else self.opener) + self.head

    @property
    def literals(self) -> tuple[str, ...]:
        inside = () if isinstance(self.body, Body) else self.body.literals
        around = (self.before_name, self.label, self.after_name, self.after_arguments)
        return (self.opener, self.head, *around, *inside, self.between, self.closer)

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (self._call(call, index) for index, call in enumerate(calls))
        return self.start + self.between.join(written) + self.closer

    def _call(self, call: ToolCall, index: int) -> str:
        def filled(literal: str) -> str:
            return literal.replace(INDEX, str(index)).replace(ID, call.id or _SAMPLE_ID)

        name = call.name if self.has_name else ""
        heading = filled(self.before_name) + name + filled(self.label + self.after_name)
        if isinstance(self.body, Body) or (arguments := call.parsed()) is None:
            return heading + call.arguments + filled(self.after_arguments)
        return heading + self.body.write(arguments) + filled(self.after_arguments)


@dataclass(frozen=True)
class ReasoningSyntax:
    """The markers, with the newlines that the model writes around them.

    If there is no opening, every turn begins in reasoning.
    """

    opening: str
    closing: str
    recurs: bool = False
    """A block can open anywhere in a turn, and not only at its start."""

    @property
    def opener(self) -> str:
        return self.opening.strip("\n")

    @property
    def closer(self) -> str:
        return self.closing.strip("\n")


@dataclass(frozen=True)
class Wrapper:
    """Markup around an answer. A model may leave out either side."""

    opener: str
    closers: tuple[str, ...]
    is_prompted: bool = False
    """It is plain text, which the prompt asks for along with reasoning, and an answer could hold.

    So it counts only after a reasoning block, and its closer only where the answer ends.
    """


@dataclass(frozen=True)
class Channels:
    """A turn is a run of messages, and each one's header says who it is for.

    A message is: start, HEADER, TEXT, end. The prompt has written the first start. A header is read
    by patterns, since models vary it, and is written in the spellings that are listed here.
    """

    start: str
    header_ends: tuple[str, ...]
    ends: tuple[str, ...]
    """The first closes a message that another follows."""
    recipient: str
    """A pattern that finds a tool's name in a header."""
    public: str
    """A pattern for a header whose text is answer. Text under any other header is reasoning."""
    answer_headers: tuple[str, ...]
    call_headers: tuple[str, ...]

    @property
    def separator(self) -> str:
        return self.ends[0] + self.start

    @property
    def literals(self) -> tuple[str, ...]:
        return (self.start, *self.header_ends, *self.ends, *self.answer_headers, *self.call_headers)

    def headers_for(self, name: str) -> list[str]:
        return [header.replace(NAME, name) for header in self.call_headers]


@dataclass(frozen=True)
class Format:
    name: str
    reasoning: ReasoningSyntax | None
    calls: CallSyntax | None
    wrapper: Wrapper | None = None
    channels: Channels | None = None
    """With these, `reasoning` is one message's header and end, and `calls` one message's text."""
    signs: tuple[str, ...] = ()
    """Text by which to know a template that lists tools, but writes no calls."""
    tokens: tuple[str, ...] = ()
    """Those of one tokenizer's added tokens that the markup holds, and that `MARKER` may miss."""

    @property
    def literals(self) -> list[str]:
        literals = list(self.calls.literals) if self.calls else []
        if self.reasoning:
            literals += [self.reasoning.opener, self.reasoning.closer]
        if self.wrapper:
            literals += [self.wrapper.opener, *self.wrapper.closers]
        if self.channels:
            literals += self.channels.literals
        return literals

    @property
    def markers(self) -> set[str]:
        markup = "\n".join(self.literals)
        return {*MARKER.findall(markup), *(token for token in self.tokens if token in markup)}

    def with_tokens(self, added: Collection[str]) -> "Format":
        markup = "\n".join(self.literals)
        held = [token for token in added if token in markup and _TOKEN_LIKE.fullmatch(token)]
        return replace(self, tokens=tuple(sorted(held)))

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        assert self.calls
        if not (channels := self.channels):
            return self.calls.write(calls)
        messages = (channels.headers_for(c.name)[0] + self.calls.write([c]) for c in calls)
        return channels.separator.join(messages)
