"""Reading a run of tool calls."""

import re
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from lastword.core import arguments
from lastword.core.arguments import MalformedError, expect
from lastword.core.cursor import SPACE, Cursor, Parser
from lastword.core.limits import TOOL_NAME
from lastword.core.request import Tool, whole_object
from lastword.core.syntax import Body, CallSyntax, Tags

_ARGUMENT_KEYS = ("arguments", "parameters")
_SHORT_STRING = re.compile(r'[^"]{1,64}')


class SpanKind(Enum):
    REASONING = auto()
    ANSWER = auto()
    NAME = auto()
    ARGUMENTS = auto()


class Span(NamedTuple):
    kind: SpanKind
    text: str
    start: int
    """Where in the model's raw text it came from."""


class CallReader:
    """Reads one call at a time. `tool` is set from the moment that the call is announced."""

    def __init__(self, cursor: Cursor, syntax: CallSyntax, tools: Sequence[Tool]) -> None:
        self.syntax = syntax
        self.tools = {tool.name: tool for tool in tools}
        self.tool: Tool | None = None
        self.whole = False
        """The announced call's arguments are complete and valid."""
        self.partial_name: str | None = None
        """The name so far, while it is being read."""
        self.name_end = 0
        self.arguments_first = False
        self._cursor = cursor
        self._arguments: list[str] = []
        self._emit: Callable[[Span], None]

    def read(self, emit: Callable[[Span], None]) -> Parser[None]:
        """Raises `MalformedError` where the text stops being a call to an offered tool."""
        cursor, syntax = self._cursor, self.syntax
        self._emit, self._arguments = emit, []
        self.tool, self.partial_name, self.whole, self.arguments_first = None, None, False, False
        if syntax.body is Body.OBJECT:
            yield from self._object()
            yield from expect(cursor, syntax.after_arguments.partition("}")[2])
            return
        yield from expect(cursor, syntax.before_name)
        yield from cursor.skip(SPACE)
        tool = yield from self._name()
        yield from expect(cursor, syntax.after_name)
        if isinstance(syntax.body, Tags):
            schema = tool.parameters or {}
            yield from arguments.tagged_arguments(cursor, self._argument, syntax.body, schema)
        else:
            yield from arguments.json_arguments(cursor, self._argument)
        self._finish_arguments()
        yield from expect(cursor, syntax.after_arguments)

    def _name(self, terminator: str = "") -> Parser[Tool]:
        cursor = self._cursor
        start, self.partial_name = cursor.position, ""
        while TOOL_NAME.match(following := (yield from cursor.peek())):
            self.partial_name += cursor.match(TOOL_NAME)
            if not any(name.startswith(self.partial_name) for name in self.tools):
                raise MalformedError
        tool = self.tools.get(self.partial_name)
        if not tool or not following or not following.startswith(terminator):
            raise MalformedError
        if tool.strict and self.arguments_first:  # No grammar was there to hold them to the schema.
            raise MalformedError
        self.tool, self.partial_name, self.name_end = tool, None, cursor.position
        self._emit(Span(SpanKind.NAME, tool.name, start))
        return tool

    def _argument(self, text: str, start: int) -> None:
        self._arguments.append(text)
        if self.tool:
            self._emit(Span(SpanKind.ARGUMENTS, text, start))

    def _finish_arguments(self) -> None:
        if not self._arguments:
            self._argument("{}", self._cursor.position - 1)
        if whole_object("".join(self._arguments)) is None:
            raise MalformedError
        self.whole = True

    def _object(self) -> Parser[None]:
        cursor = self._cursor
        yield from expect(cursor, "{")
        while True:
            yield from expect(cursor, '"')
            key = ""
            while (yield from cursor.peek()) not in ('"', ""):
                key += cursor.match(_SHORT_STRING)
                if len(key) > 64:
                    raise MalformedError
            yield from expect(cursor, '":')
            if key == "name" and not self.tool:
                yield from expect(cursor, '"')
                yield from self._name('"')
                cursor.take(1)
                if self.arguments_first:
                    self._emit(
                        Span(SpanKind.ARGUMENTS, "".join(self._arguments), cursor.position - 1)
                    )
            elif key in _ARGUMENT_KEYS and not self.whole:
                self.arguments_first = not self.tool
                yield from arguments.json_arguments(cursor, self._argument)
                self._finish_arguments()
            elif self.tool or key in ("type", "id"):
                yield from arguments.json_value(cursor, lambda *_: None)
            else:
                raise MalformedError
            if not (yield from cursor.accept(",")):
                break
        yield from expect(cursor, "}")
        if not self.tool:
            raise MalformedError
        if not self.whole:
            self._finish_arguments()
