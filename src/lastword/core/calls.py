"""Reading tool calls: one call, and a run of them."""

import re
from collections.abc import Callable, Sequence

from lastword.core.arguments import json_arguments, json_value, tagged_arguments
from lastword.core.cursor import SPACE, Cursor, Parser
from lastword.core.limits import TOOL_NAME
from lastword.core.literals import LiteralReader
from lastword.core.request import Tool, whole_object
from lastword.core.scanning import MalformedError, expect
from lastword.core.spans import Span, SpanKind
from lastword.core.states import AfterArguments, BeforeName, InArguments, InName, State
from lastword.core.syntax import Body, CallSyntax, Literals, Tags

_ARGUMENT_KEYS = ("arguments", "parameters")
_HARMLESS_KEYS = ("type", "id")
"""Keys that may come before the name in an object that is still a call."""
_LONGEST_KEY = 64
_KEY_RUN = re.compile(rf'[^"]{{1,{_LONGEST_KEY}}}')


class CallReader:
    """Reads what follows an opener. It raises `MalformedError` where the text stops being a call."""

    def __init__(
        self,
        cursor: Cursor,
        syntax: CallSyntax,
        tools: Sequence[Tool],
        emit: Callable[[Span], None],
        enter: Callable[[State], None],
    ) -> None:
        """`emit` takes names and arguments, and `enter` each state that the reader reaches."""
        self._cursor = cursor
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._emit = emit
        self._enter = enter
        # These three describe the call that is being read.
        self._tool: Tool | None = None
        self._arguments: list[str] = []
        self._has_arguments = False

    def run(self) -> Parser[None]:
        """All the calls that one opener introduces."""
        cursor, syntax = self._cursor, self._syntax
        self._enter(BeforeName())
        yield from expect(cursor, syntax.head)
        yield from self._call()
        yield from self._later_calls()

    def message(self, tool: Tool) -> Parser[None]:
        """The text of a message whose header has named a tool."""
        cursor, syntax = self._cursor, self._syntax
        self._arguments, self._has_arguments = [], False
        self._announce(tool, cursor.position - 1)
        name = tool.name if syntax.has_name else ""
        yield from expect(cursor, syntax.start + syntax.before_name + name)
        yield from self._after_name(tool)
        yield from self._later_calls()

    def _later_calls(self) -> Parser[None]:
        syntax = self._syntax
        each_call_has_an_opener = syntax.between.endswith(syntax.opener)
        while not each_call_has_an_opener and (yield from self._has_next_call()):
            self._enter(BeforeName())
            yield from self._call()

    def _has_next_call(self) -> Parser[bool]:
        cursor, syntax = self._cursor, self._syntax
        if syntax.closer:
            if (yield from cursor.accept(syntax.closer)):
                return False
            yield from expect(cursor, syntax.between)
            return True
        # With no closer, only the start of another call shows that the separator is not text.
        start, call = cursor.position, "{" if syntax.body is Body.OBJECT else syntax.before_name
        if (yield from cursor.accept(syntax.between + call)):
            cursor.rewind(start)
            return (yield from cursor.accept(syntax.between))
        if cursor.exhausted:
            raise MalformedError
        return False

    def _call(self) -> Parser[None]:
        cursor, syntax = self._cursor, self._syntax
        self._tool, self._arguments, self._has_arguments = None, [], False
        if syntax.body is Body.OBJECT:
            yield from self._object()
            yield from expect(cursor, syntax.after_arguments.partition("}")[2])
            return
        yield from expect(cursor, syntax.before_name)
        yield from cursor.skip(SPACE)
        yield from self._after_name((yield from self._name()))

    def _after_name(self, tool: Tool) -> Parser[None]:
        cursor, syntax = self._cursor, self._syntax
        yield from cursor.accept(syntax.label)
        yield from expect(cursor, syntax.after_name)
        match syntax.body:
            case Tags() as tags:
                yield from tagged_arguments(cursor, self._argument, tags, tool.parameters or {})
            case Literals() as notation:
                yield from LiteralReader(cursor, self._argument, notation).arguments()
            case Body():
                yield from json_arguments(cursor, self._argument)
        self._finish_arguments()
        yield from expect(cursor, syntax.after_arguments)

    def _name(self, terminator: str = "") -> Parser[Tool]:
        """Read an offered tool's name, and announce the call."""
        cursor = self._cursor
        start, name, candidates = cursor.position, "", list(self._tools)
        self._enter(InName(name, self._has_arguments))
        while TOOL_NAME.match(following := (yield from cursor.peek())):
            candidates = [offered for offered in candidates if offered.startswith(name + following)]
            if not candidates and self._syntax.label.startswith(following):
                break
            name += cursor.take(1)
            self._enter(InName(name, self._has_arguments))
            if not candidates:
                raise MalformedError
        tool = self._tools.get(name)
        is_terminated = bool(following) and following.startswith(terminator)
        if not tool or not is_terminated:
            raise MalformedError
        if tool.strict and self._has_arguments:  # No grammar was there to hold them to the schema.
            raise MalformedError
        self._announce(tool, start)
        return tool

    def _announce(self, tool: Tool, start: int) -> None:
        self._tool = tool
        in_arguments = InArguments(tool.name, self._cursor.position)
        self._enter(AfterArguments() if self._has_arguments else in_arguments)
        self._emit(Span(SpanKind.NAME, tool.name, start))

    def _argument(self, text: str, start: int) -> None:
        self._arguments.append(text)
        if self._tool:
            self._emit(Span(SpanKind.ARGUMENTS, text, start))

    def _finish_arguments(self) -> None:
        if not self._arguments:
            self._argument("{}", self._cursor.position - 1)
        if whole_object("".join(self._arguments)) is None:
            raise MalformedError
        self._has_arguments = True
        if self._tool:
            self._enter(AfterArguments())

    def _object(self) -> Parser[None]:
        """A call that is one JSON object, whose keys can come in any order."""
        cursor = self._cursor
        yield from expect(cursor, "{")
        yield from self._member()
        while (yield from cursor.accept(",")):
            yield from self._member()
        yield from expect(cursor, "}")
        if not self._tool:
            raise MalformedError
        if not self._has_arguments:
            self._finish_arguments()

    def _member(self) -> Parser[None]:
        cursor = self._cursor
        key = yield from self._key()
        if key == "name" and not self._tool:
            yield from expect(cursor, '"')
            yield from self._name('"')
            cursor.take(1)
            if self._has_arguments:
                self._emit(Span(SpanKind.ARGUMENTS, "".join(self._arguments), cursor.position - 1))
        elif key in _ARGUMENT_KEYS and not self._has_arguments:
            yield from json_arguments(cursor, self._argument)
            self._finish_arguments()
        elif self._tool or key in _HARMLESS_KEYS:
            yield from json_value(cursor, lambda *_: None)
        else:
            raise MalformedError

    def _key(self) -> Parser[str]:
        cursor, key = self._cursor, ""
        yield from expect(cursor, '"')
        while (yield from cursor.peek()) not in ('"', ""):
            key += cursor.match(_KEY_RUN)
            if len(key) > _LONGEST_KEY:
                raise MalformedError
        yield from expect(cursor, '":')
        return key
