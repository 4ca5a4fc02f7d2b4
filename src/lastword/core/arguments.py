"""Readers for a call's arguments. Each sends them to a sink as JSON text, as they arrive."""

import json
import re

import msgspec

from lastword.core.cursor import SPACE, Cursor, Parser, Sink
from lastword.core.events import Json
from lastword.core.schemas.alternatives import Alternatives, type_of
from lastword.core.schemas.schema import TYPES, schema_of
from lastword.core.syntax import Tags

_STRING_RUN = re.compile(r'[^"\\]+')
_OUTSIDE_STRINGS = re.compile(r'[^"{}\[\]<`]+')
_SCALAR = re.compile(r"[\w.+-]+")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class MalformedError(Exception):
    """The text does not go on as a call must. It may simply have ended: see `Cursor.exhausted`."""


def expect(cursor: Cursor, literal: str) -> Parser[None]:
    if not (yield from cursor.accept(literal)):
        raise MalformedError


def _next(cursor: Cursor) -> Parser[str]:
    if not (character := (yield from cursor.peek())):
        raise MalformedError
    return character


def _forward(cursor: Cursor, sink: Sink, run: re.Pattern[str] | None = None) -> Parser[str]:
    """Pass on a run of characters if one comes next, or else one character."""
    yield from _next(cursor)
    start = cursor.position
    piece = (run and cursor.match(run)) or cursor.take(1)
    sink(piece, start)
    return piece


def json_value(cursor: Cursor, sink: Sink) -> Parser[None]:
    """One value as it is written. This finds its end; it does not check what is inside."""
    yield from cursor.skip(SPACE)
    if (yield from _next(cursor)) not in '"{[':
        while _SCALAR.match((yield from _next(cursor))):
            yield from _forward(cursor, sink, _SCALAR)
        return
    depth = 0
    while True:
        if (yield from _next(cursor)) in "<`":  # Markup: the value was never closed.
            raise MalformedError
        piece = yield from _forward(cursor, sink, _OUTSIDE_STRINGS)
        if piece in ("{", "["):
            depth += 1
        elif piece in ("}", "]"):
            depth -= 1
        elif piece == '"':
            yield from _rest_of_string(cursor, sink)
        if not depth:
            return


def _rest_of_string(cursor: Cursor, sink: Sink) -> Parser[None]:
    while (piece := (yield from _forward(cursor, sink, _STRING_RUN))) != '"':
        if piece == "\\":
            yield from _forward(cursor, sink)


def unescaped_string(cursor: Cursor, sink: Sink) -> Parser[None]:
    """The text that a JSON string stands for."""
    yield from expect(cursor, '"')
    while (character := (yield from _next(cursor))) != '"':
        if character != "\\":
            yield from _forward(cursor, sink, _STRING_RUN)
            continue
        start, escape = cursor.position, ""
        while len(escape) < _escape_length(escape):
            yield from _next(cursor)
            escape += cursor.take(1)
        try:
            sink(msgspec.json.decode(f'"{escape}"'), start)
        except msgspec.DecodeError:
            raise MalformedError from None
    cursor.take(1)


def _escape_length(start: str) -> int:
    if not start.startswith("\\u"):
        return 2
    return 12 if "d8" <= start[2:4].lower() <= "db" else 6  # A surrogate needs its partner.


def json_arguments(cursor: Cursor, sink: Sink) -> Parser[None]:
    """An object, or a string that holds one."""
    yield from cursor.skip(SPACE)
    match (yield from _next(cursor)):
        case '"':
            yield from unescaped_string(cursor, sink)
        case "{":
            yield from json_value(cursor, sink)
        case _:
            yield from expect(cursor, "null")


def tagged_arguments(cursor: Cursor, sink: Sink, tags: Tags, schema: Json) -> Parser[None]:
    """Tagged values, typed by the tool's schema. A raw value ends at the first closing tag."""
    alternatives = Alternatives(schema_of(schema))
    before_member = "{"
    while (yield from cursor.accept(tags.before_key)):
        key = yield from _tagged_key(cursor, tags)
        sink(f"{before_member}{_quoted(key)}: ", cursor.position - 1)
        yield from _tagged_value(cursor, sink, tags, alternatives.argument_types(key))
        before_member = ", "
    if cursor.exhausted:
        raise MalformedError
    sink("{}" if before_member == "{" else "}", cursor.position - 1)


def _tagged_key(cursor: Cursor, tags: Tags) -> Parser[str]:
    """A key, and the markup up to its value. The key ends at the first tag of that markup."""
    first_tag, bracket, rest = tags.before_value.partition(">")
    key = yield from _collect(cursor, first_tag + bracket, 0)
    yield from expect(cursor, rest)
    if tags.before_value.endswith("\n") and (yield from _next(cursor)) == "\n":
        cursor.take(1)
    return key


def _tagged_value(cursor: Cursor, sink: Sink, tags: Tags, types: set[str]) -> Parser[None]:
    """A value that can only be a string is streamed. Any other must be whole to show its type."""
    closer = tags.after_value.strip("\n")
    newlines = 1 if tags.after_value.startswith("\n") else 0
    if types != {"string"}:
        start = cursor.position
        sink(_typed((yield from _collect(cursor, closer, newlines)), types), start)
        return

    def escaping(text: str, start: int) -> None:
        sink(_quoted(text)[1:-1], start)

    sink('"', cursor.position - 1)
    if not (yield from cursor.value_until(closer, escaping, newlines)):
        raise MalformedError
    sink('"', cursor.position - 1)


def _collect(cursor: Cursor, closer: str, newlines: int) -> Parser[str]:
    pieces: list[str] = []
    if not (yield from cursor.value_until(closer, lambda text, _: pieces.append(text), newlines)):
        raise MalformedError
    return "".join(pieces)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _typed(raw: str, types: set[str]) -> str:
    """A raw value as JSON: itself if it reads as a type that the schema allows, else a string."""
    text = PYTHON_WORDS.get(raw.strip(), raw.strip())
    try:
        kind = type_of(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return _quoted(raw)
    is_untyped = types == set(TYPES)
    if is_untyped or "string" not in types:
        return text
    return text if kind in types and kind != "string" else _quoted(raw)
