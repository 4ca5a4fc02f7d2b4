"""Arguments in Python's notation or Gemma's, sent to a sink as JSON text as they arrive.

The text is only ever parsed. `f(a='x', b=[1, None])` and `f{a:<|"|>x<|"|>,b:[1,null]}` both give
`{"a": "x", "b": [1, null]}`. Models mix JSON's words and quotes into either, so all are read in both.
"""

import math
import re

from lastword.core.cursor import SPACE, Cursor, Parser, Sink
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
from lastword.core.syntax import PYTHON, Literals

MAX_DEPTH = 100
"""Each level is a suspended generator, which every push has to resume."""

_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]+") for quote in "'\""}
_KEY_RUNS = {assign: re.compile(rf"[^{assign},(){{}}\[\]<\n]+") for assign in ":="}
_SHORT_ESCAPES = dict(zip("\\'\"/abfnrtv\n", [*"\\'\"/\a\b\f\n\r\t\v", ""], strict=True))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_HEX = re.compile(r"[0-9a-fA-F]+")
_OCTAL = frozenset("01234567")


def python_as_json(text: str) -> str | None:
    """One whole Python literal as JSON, or None if the text is anything else."""
    cursor, pieces = Cursor(), list[str]()
    cursor.push(text)
    cursor.close()
    try:
        next(LiteralReader(cursor, lambda piece, _: pieces.append(piece), PYTHON).value(0), None)
    except MalformedError:
        return None
    return "".join(pieces) if cursor.position == len(text) else None


class LiteralReader:
    def __init__(self, cursor: Cursor, sink: Sink, notation: Literals) -> None:
        self._cursor = cursor
        self._sink = sink
        self._notation = notation

    def arguments(self) -> Parser[None]:
        notation = self._notation
        yield from expect(self._cursor, notation.opener)
        yield from self._items("{}", notation.closer, notation.assign, 0)

    def value(self, depth: int) -> Parser[None]:
        cursor = self._cursor
        yield from cursor.skip(SPACE)
        first = yield from next_character(cursor)
        if depth > MAX_DEPTH:
            raise MalformedError
        if first == "{":
            cursor.take(1)
            yield from self._items("{}", "}", ":", depth)
        elif first in "[(":
            cursor.take(1)
            yield from self._items("[]", "]" if first == "[" else ")", None, depth)
        elif quote := (yield from self._opening_quote()):
            self._send('"')
            yield from self._string(quote, escaping(self._sink))
            self._send('"')
        else:
            start = cursor.position
            self._sink(_scalar((yield from take_run(cursor, SCALAR))), start)

    def _send(self, text: str) -> None:
        self._sink(text, self._cursor.position - 1)

    def _items(self, brackets: str, closer: str, assign: str | None, depth: int) -> Parser[None]:
        """What follows an opening bracket: members if `assign` is given, else an array's items."""
        cursor, separator = self._cursor, ""
        self._send(brackets[0])
        while not (yield from cursor.accept(closer)):
            if cursor.exhausted:
                raise MalformedError
            if assign:
                self._send(f"{separator}{quoted((yield from self._key(assign)))}: ")
            elif separator:
                self._send(separator)
            yield from self.value(depth + 1)
            separator = ", "
            if not (yield from cursor.accept(",")):
                yield from expect(cursor, closer)
                break
        self._send(brackets[1])

    def _key(self, assign: str) -> Parser[str]:
        cursor, pieces = self._cursor, list[str]()
        yield from cursor.skip(SPACE)
        if quote := (yield from self._opening_quote()):
            yield from self._string(quote, lambda piece, _: pieces.append(piece))
            key = "".join(pieces)
        elif not (key := (yield from take_run(cursor, _KEY_RUNS[assign])).rstrip()):
            raise MalformedError
        yield from expect(cursor, assign)
        return key

    def _opening_quote(self) -> Parser[str]:
        """Take the quote that comes next, if one does."""
        cursor, raw = self._cursor, self._notation.quote
        first = yield from next_character(cursor)
        if first in _UNESCAPED:
            return 3 * first if (yield from cursor.accept_marker(3 * first)) else cursor.take(1)
        if not raw.startswith(first):
            return ""
        yield from expect(cursor, raw)
        return raw

    def _string(self, quote: str, sink: Sink) -> Parser[None]:
        """The text that a string stands for, once its opening quote has been taken."""
        cursor = self._cursor
        if quote == self._notation.quote:
            if not (yield from cursor.value_until(quote, sink, 0)):
                raise MalformedError
            return
        while True:
            character = yield from next_character(cursor)
            if character == "\\":
                start = cursor.position
                if unescaped := (yield from self._escape()):
                    sink(unescaped, start)
            elif character == quote[0] and (yield from cursor.accept_marker(quote)):
                return
            else:
                yield from forward(cursor, sink, _UNESCAPED[quote[0]])

    def _escape(self) -> Parser[str]:
        cursor = self._cursor
        cursor.take(1)
        letter = yield from self._take(1)
        if letter in _OCTAL:
            while len(letter) < 3 and (yield from next_character(cursor)) in _OCTAL:
                letter += cursor.take(1)
            return chr(int(letter, 8))
        if letter not in _HEX_DIGITS:
            return _SHORT_ESCAPES.get(letter, "\\" + letter)
        code = yield from self._hex(_HEX_DIGITS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from self._take(2)) == "\\u":
            low = yield from self._hex(4)
            if 0xDC00 <= low < 0xE000:
                code = 0x10000 + ((code - 0xD800) << 10) + low - 0xDC00
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:
            raise MalformedError
        return chr(code)

    def _hex(self, count: int) -> Parser[int]:
        if not _HEX.fullmatch(digits := (yield from self._take(count))):
            raise MalformedError
        return int(digits, 16)

    def _take(self, count: int) -> Parser[str]:
        text = ""
        while len(text) < count:
            yield from next_character(self._cursor)
            text += self._cursor.take(1)
        return text


def _scalar(word: str) -> str:
    """A constant or a number as JSON. Python also has `.5`, `1_000` and `0x1f`."""
    word = PYTHON_WORDS.get(word, word)
    if _JSON_SCALAR.fullmatch(word):
        return word
    try:
        if not any(mark in word for mark in ".eE") or "x" in word:
            return str(int(word, 0))
        number = float(word)
    except ValueError:
        raise MalformedError from None
    if not math.isfinite(number):
        raise MalformedError
    return repr(number)
