"""The steps that every reader of calls is made of."""

import json
import re

from lastword.core.cursor import Cursor, Parser, Sink

SCALAR = re.compile(r"[\w.+-]+")
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class MalformedError(Exception):
    """The text does not go on as a call must. It may simply have ended: see `Cursor.exhausted`."""


def expect(cursor: Cursor, literal: str) -> Parser[None]:
    if not (yield from cursor.accept(literal)):
        raise MalformedError


def next_character(cursor: Cursor) -> Parser[str]:
    if not (character := (yield from cursor.peek())):
        raise MalformedError
    return character


def forward(cursor: Cursor, sink: Sink, run: re.Pattern[str] | None = None) -> Parser[str]:
    """Pass on a run of characters if one comes next, or else one character."""
    yield from next_character(cursor)
    start = cursor.position
    piece = (run and cursor.match(run)) or cursor.take(1)
    sink(piece, start)
    return piece


def take_run(cursor: Cursor, run: re.Pattern[str]) -> Parser[str]:
    """All of a run of characters. Something must follow it, or it may have been cut."""
    pieces = []
    while run.match((yield from next_character(cursor))):
        pieces.append(cursor.match(run))
    return "".join(pieces)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """A sink that passes text on as the inside of a JSON string."""
    return lambda text, start: sink(quoted(text)[1:-1], start)
