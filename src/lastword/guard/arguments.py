"""A call's JSON as the text that it stands for, so that no escape hides anything from a detector."""

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

_IN_STRING = re.compile(
    r'(?P<plain>[^"\\]+)|(?P<quote>")|(?P<escape>\\u[dD][89abAB]\w\w\\u\w{4}|\\u(?![dD][89abAB])\w{4}|\\[^u])'
)
_OUTSIDE = re.compile(r'(?P<quote>")|(?P<structure>[\s{}\[\]:,]+)|(?P<scalar>[^"\s{}\[\]:,]+)')
_LONGEST_ESCAPE = 12


class Shape(Enum):
    PLAIN = auto()
    """Its text is what is written, and can be cut anywhere."""
    ESCAPE = auto()
    SCALAR = auto()
    """A number or a word, which must become a string if it is redacted."""
    STRUCTURE = auto()
    """Never redacted. It reads as a line break where it ends a value."""


class Atom(NamedTuple):
    shape: Shape
    text: str
    written: str


class Unescaper:
    def __init__(self) -> None:
        self._held = ""
        self._in_string = False

    def push(self, piece: str, *, final: bool = False) -> Iterator[Atom]:
        text, at = self._held + piece, 0
        while at < len(text):
            match = (_IN_STRING if self._in_string else _OUTSIDE).match(text, at)
            if not match:  # An escape that is unfinished, or broken.
                if not final and len(text) - at < _LONGEST_ESCAPE:
                    break
                yield Atom(Shape.ESCAPE, "\\", "\\")
                at += 1
                continue
            if match.lastgroup == "scalar" and match.end() == len(text) and not final:
                break
            written, at = match[0], match.end()
            match match.lastgroup:
                case "plain":
                    yield Atom(Shape.PLAIN, written, written)
                case "escape":
                    yield Atom(Shape.ESCAPE, _unescaped(written), written)
                case "scalar":
                    yield Atom(Shape.SCALAR, written, written)
                    yield Atom(Shape.STRUCTURE, "" if at == len(text) else "\n", "")
                case kind:
                    yield Atom(
                        Shape.STRUCTURE, "\n" * (kind == "quote" and self._in_string), written
                    )
                    self._in_string ^= kind == "quote"
        self._held = text[at:]


def _unescaped(escape: str) -> str:
    try:
        return str(json.loads(f'"{escape}"')).encode(errors="replace").decode()
    except ValueError:
        return escape
