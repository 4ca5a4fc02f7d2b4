"""Which characters of a text are the syntax of some JSON in it, and so must survive a redaction.

JSON can be the whole text, lie within prose, or lie within a string of other JSON, to any depth.
The depth shows in a quote's backslashes: none in the outermost JSON, one in JSON within a string,
three within that, and so on. A bracket is taken to open JSON until something follows that JSON
cannot hold. A wrong guess only leaves punctuation unredacted, or puts quotes around a placeholder.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

_ESCAPE = r'\\++(?:u[dD][89abAB]\w\w\\++u\w{4}|u\w{4}|[^"])'
_SHARED = rf'(?P<quote>\\*+")|(?P<escape>{_ESCAPE})|(?P<opener>[{{\[])'
_IN_TEXT = re.compile(rf'{_SHARED}|(?P<text>[^"\\{{\[]+|\\+)')
_IN_JSON = re.compile(
    rf"{_SHARED}|(?P<closer>[}}\]])|(?P<separator>[ \t\r\n,:]+)"
    r"|(?P<word>[\w.+-]{1,400})|(?P<text>\\+|.)",
    re.S,
)
_MAY_GROW = re.compile(r"\\[\\u0-9a-fA-F]{0,64}\Z")
_SCALAR = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][+-]?[0-9]*)?|true|false|null")


class TokenKind(Enum):
    TEXT = auto()
    """It can be cut anywhere."""
    ESCAPE = auto()
    """It is kept whole or removed whole."""
    SCALAR = auto()
    """A number or a word. If it is redacted, it becomes a string."""
    SYNTAX = auto()


class JsonToken(NamedTuple):
    kind: TokenKind
    text: str
    opened_at: int = -1
    """Where its JSON began within other text. -1 if the JSON is all of its text or string."""
    depth: int = 0
    """How many strings it is inside."""


@dataclass
class _Level:
    """The whole text, or the inside of one string."""

    brackets: int = 0
    """How many are open. With none, this level is plain text."""
    opened_at: int = -1
    is_blank: bool = True


class JsonTokens:
    def __init__(self, *, is_json: bool) -> None:
        """`is_json` says that even a bare string or number is JSON."""
        self._levels = [_Level(brackets=1 if is_json else 0)]
        self._held = ""
        self._position = 0

    def push(self, piece: str, *, final: bool) -> Iterator[JsonToken]:
        """Tokens that join to the text. One that may still grow waits, unless this is `final`."""
        text, at = self._held + piece, 0
        while at < len(text):
            match = (_IN_JSON if self._levels[-1].brackets else _IN_TEXT).match(text, at)
            assert match
            is_open_word = match.lastgroup == "word" and match.end() == len(text)
            if not final and (is_open_word or _MAY_GROW.match(text, at)):
                break
            yield from self._tokens(match.lastgroup, match[0], self._position + at)
            at = match.end()
        self._held = text[at:]
        self._position += at

    def _tokens(self, group: str | None, text: str, position: int) -> Iterator[JsonToken]:
        level = self._levels[-1]
        is_space = text[-1] in "nrt" if group == "escape" else text.isspace()
        if group == "quote":
            yield from self._quote(text)
        elif group == "opener":
            if not level.brackets:
                level.opened_at = -1 if level.is_blank else position
            level.brackets += 1
            yield self._in_json(TokenKind.SYNTAX, text)
        elif group == "closer":
            level.brackets -= 1
            yield self._in_json(TokenKind.SYNTAX, text)
        elif level.brackets and (group == "separator" or (group == "escape" and is_space)):
            yield self._in_json(TokenKind.SYNTAX, text)
        elif group == "word" and _SCALAR.fullmatch(text):
            yield self._in_json(TokenKind.SCALAR, text)
        else:
            level.brackets = 0
            yield JsonToken(TokenKind.ESCAPE if group == "escape" else TokenKind.TEXT, text)
        level.is_blank = level.is_blank and is_space

    def _quote(self, text: str) -> Iterator[JsonToken]:
        """A quote at depth d has 2^d - 1 backslashes. Any others before it are escaped backslashes."""
        backslashes = len(text) - 1
        depth = ((backslashes + 1) & ~backslashes).bit_length() - 1
        current = len(self._levels) - 1
        if escaped := text[: backslashes - (2**depth - 1)]:
            yield JsonToken(TokenKind.ESCAPE, escaped)
        quote = text[len(escaped) :]
        if depth < current:
            del self._levels[depth + 1 :]
            yield self._in_json(TokenKind.SYNTAX, quote)
        elif depth == current and self._levels[-1].brackets:
            yield self._in_json(TokenKind.SYNTAX, quote)
            self._levels.append(_Level())
        else:
            self._levels[-1].brackets = 0
            yield JsonToken(TokenKind.ESCAPE, quote)

    def _in_json(self, kind: TokenKind, text: str) -> JsonToken:
        return JsonToken(kind, text, self._levels[-1].opened_at, len(self._levels) - 1)
