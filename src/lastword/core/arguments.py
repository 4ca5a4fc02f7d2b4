"""Readers for a call's arguments. Each sends them to a sink as JSON text, as they arrive."""

import re

import msgspec

from lastword.core.cursor import SPACE, Cursor, Parser, Sink
from lastword.core.events import Json
from lastword.core.literals import python_as_json
from lastword.core.scanning import (
    PYTHON_WORDS,
    SCALAR,
    MalformedError,
    escaping,
    expect,
    forward,
    next_character,
    quoted,
    take_run,
)
from lastword.core.schemas.alternatives import Alternatives, type_of
from lastword.core.schemas.schema import TYPES, schema_of
from lastword.core.syntax import TYPE, Tags

_STRING_RUN = re.compile(r'[^"\\]+')
_OUTSIDE_STRINGS = re.compile(r'[^"{}\[\]<`]+')
_KEY_END = re.compile(f"[^>{TYPE}]*>?")


def json_value(cursor: Cursor, sink: Sink) -> Parser[None]:
    """One value as it is written. This finds its end; it does not check what is inside."""
    yield from cursor.skip(SPACE)
    if (yield from next_character(cursor)) not in '"{[':
        while SCALAR.match((yield from next_character(cursor))):
            yield from forward(cursor, sink, SCALAR)
        return
    depth = 0
    while True:
        if (yield from next_character(cursor)) in "<`":  # Markup: the value was never closed.
            raise MalformedError
        piece = yield from forward(cursor, sink, _OUTSIDE_STRINGS)
        if piece in ("{", "["):
            depth += 1
        elif piece in ("}", "]"):
            depth -= 1
        elif piece == '"':
            yield from _rest_of_string(cursor, sink)
        if not depth:
            return


def _rest_of_string(cursor: Cursor, sink: Sink) -> Parser[None]:
    while (piece := (yield from forward(cursor, sink, _STRING_RUN))) != '"':
        if piece == "\\":
            yield from forward(cursor, sink)


def unescaped_string(cursor: Cursor, sink: Sink) -> Parser[None]:
    """The text that a JSON string stands for."""
    yield from expect(cursor, '"')
    while (character := (yield from next_character(cursor))) != '"':
        if character != "\\":
            yield from forward(cursor, sink, _STRING_RUN)
            continue
        start, escape = cursor.position, ""
        while len(escape) < _escape_length(escape):
            yield from next_character(cursor)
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
    match (yield from next_character(cursor)):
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
        key, type_word = yield from _tagged_key(cursor, tags)
        sink(f"{before_member}{quoted(key)}: ", cursor.position - 1)
        types = _as_marked(alternatives.argument_types(key), tags, type_word)
        yield from _tagged_value(cursor, sink, tags, types)
        before_member = ", "
    if cursor.exhausted:
        raise MalformedError
    sink("{}" if before_member == "{" else "}", cursor.position - 1)


def _tagged_key(cursor: Cursor, tags: Tags) -> Parser[tuple[str, str]]:
    """A key, and the word for its value's type. The key ends at the first tag that follows it."""
    key_end: str = _KEY_END.findall(tags.before_value)[0]
    key = yield from _collect(cursor, key_end, 0)
    rest, type_word = tags.before_value.removeprefix(key_end), ""
    if rest.startswith(TYPE):
        rest, type_word = rest[1:], (yield from take_run(cursor, SCALAR))
    yield from expect(cursor, rest)
    if tags.before_value.endswith("\n") and (yield from next_character(cursor)) == "\n":
        cursor.take(1)
    return key, type_word


def _as_marked(types: set[str], tags: Tags, type_word: str) -> set[str]:
    """Where the schema allows several types, the model's own word chooses among them."""
    return types & {kind for kind, word in tags.type_words if word == type_word} or types


def _tagged_value(cursor: Cursor, sink: Sink, tags: Tags, types: set[str]) -> Parser[None]:
    """A value that can only be a string is streamed. Any other must be whole to show its type."""
    closer = tags.after_value.strip("\n")
    newlines = 1 if tags.after_value.startswith("\n") else 0
    if tags.escape and (yield from cursor.accept_marker(tags.escape[0])):
        closer, newlines, types = tags.escape[1] + closer, 0, {"string"}
    if types != {"string"}:
        start = cursor.position
        sink(_typed((yield from _collect(cursor, closer, newlines)), types), start)
        return
    sink('"', cursor.position - 1)
    if not (yield from cursor.value_until(closer, escaping(sink), newlines)):
        raise MalformedError
    sink('"', cursor.position - 1)


def _collect(cursor: Cursor, closer: str, newlines: int) -> Parser[str]:
    pieces: list[str] = []
    if not (yield from cursor.value_until(closer, lambda text, _: pieces.append(text), newlines)):
        raise MalformedError
    return "".join(pieces)


def _typed(raw: str, types: set[str]) -> str:
    """A raw value as JSON: itself if it reads as a type that the schema allows, else a string."""
    text = PYTHON_WORDS.get(raw.strip(), raw.strip())
    kind = _type_in(text)
    if not kind and text.startswith(("[", "{")):  # Some templates print these as Python does.
        text = python_as_json(text) or text
        kind = _type_in(text)
    if not kind:
        return quoted(raw)
    is_untyped = types == set(TYPES)
    if is_untyped or "string" not in types:
        return text
    return text if kind in types and kind != "string" else quoted(raw)


def _type_in(text: str) -> str | None:
    """None if the text is not JSON."""
    try:
        return type_of(msgspec.json.decode(text))
    except (msgspec.DecodeError, RecursionError):
        return None
