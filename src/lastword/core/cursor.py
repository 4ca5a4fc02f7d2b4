"""Reading text that has not all arrived yet.

Each reading method is a generator that yields when it needs more text. So a parser built on them
reads as if it had the whole text, and cannot depend on how the text was cut.
"""

import re
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from lastword.core.matcher import Matcher

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
Sink: TypeAlias = Callable[[str, int], None]
"""Takes a piece of text and the position at which it starts."""

NEWLINES = re.compile(r"\n*")
SPACE = re.compile(r"[ \t\r\n]*")

_matcher = lru_cache(maxsize=256)(Matcher)


class Cursor:
    def __init__(self, token_markers: Collection[str] = ()) -> None:
        """`token_markers` count only where they were pushed as a token, not where spelled out."""
        self.ended = False
        self.exhausted = False
        """A read has run into the end of the text."""
        self.gap = 0
        """Where the newlines before the marker that `until` last found begin."""
        self._token_markers = token_markers
        self._tokens: dict[int, str] = {}
        self._past: list[str] = []
        self._base = self._at = 0
        self._text = ""

    @property
    def position(self) -> int:
        return self._base + self._at

    def push(self, text: str, *, token: bool = False) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._base, self._text, self._at = self.position, self._text[self._at :], 0
        if token:
            self._tokens[self._base + len(self._text)] = text
        self._text += text

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._base > position:
            pieces.append(self._past.pop())
            self._base -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._base
        self.exhausted = False

    def since(self, position: int) -> str:
        """All the text that has come from a position on."""
        here, exhausted = self.position, self.exhausted
        self.rewind(position)
        text = self._text[self._at :]
        self._at, self.exhausted = here - self._base, exhausted
        return text

    def has_since(self, marker: str, position: int) -> tuple[bool, int]:
        """Whether a marker has come from a position on, and from where to ask the next time."""
        text = self.since(position)
        found = marker in text
        if found and marker in self._token_markers:
            found = any(self._tokens.get(position + at) == marker for at in range(len(text)))
        return found, position + max(len(text) - len(marker) + 1, 0)

    def take(self, count: int) -> str:
        """Pass over characters that have arrived."""
        self._at += count
        return self._text[self._at - count : self._at]

    def peek(self) -> Parser[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text):
            if self.ended:
                self.exhausted = True
                return ""
            yield
        return self._text[self._at]

    def match(self, pattern: re.Pattern[str]) -> str:
        """Take what a pattern matches here, within the text that has arrived."""
        found = pattern.match(self._text, self._at)
        return self.take(found.end() - self._at) if found else ""

    def skip(self, run: re.Pattern[str]) -> Parser[None]:
        while (yield from self.peek()) and self.match(run):
            pass

    def accept(self, literal: str) -> Parser[bool]:
        """Take a literal, whatever whitespace it is written with. On a mismatch, take nothing."""
        start = self.position
        for character in "".join(literal.split()):
            yield from self.skip(SPACE)
            if (yield from self.peek()) != character:
                exhausted = self.exhausted
                self.rewind(start)
                self.exhausted = exhausted
                return False
            self._at += 1
        return True

    def accept_marker(self, marker: str) -> Parser[bool]:
        """Take a marker if it comes next."""
        if not (yield from self.peek()):
            return False
        if marker in self._token_markers:
            found = self._tokens.get(self.position) == marker
        else:
            while len(self._text) - self._at < len(marker) and not self.ended:
                if not marker.startswith(self._text[self._at :]):
                    break
                yield
            found = self._text.startswith(marker, self._at)
        self._at += len(marker) * found
        return found

    def until(self, markers: tuple[str, ...], sink: Sink, drop: int | None = None) -> Parser[str]:
        """Send text to the sink up to a marker, and take and return that; or return "" at the end.

        Newlines just before the marker are dropped. For a value, which must reach its marker, `drop`
        says how many at most; and if the text ends first, what may have begun the marker is not sent.
        """
        flush = drop is None
        if not markers:
            drop = 0
        matcher = _matcher(tuple(m for m in markers if m not in self._token_markers))
        as_tokens = [marker for marker in markers if marker in self._token_markers]
        newlines = 0
        while True:
            at, marker = matcher.find(self._text, self._at, final=self.ended and flush)
            for candidate in as_tokens:
                if 0 <= (where := self._find_token(candidate)) <= at:
                    at, marker = where, candidate
            start = self.position - newlines
            piece = self.take(at - self._at)
            body = piece.rstrip("\n")
            trailing = len(piece) - len(body) + (0 if body else newlines)
            held = 0 if self.ended and flush and not marker else trailing
            held = held if drop is None else min(held, drop)
            if held < newlines + len(piece):
                sink(("\n" * newlines + piece)[: newlines + len(piece) - held], start)
            newlines = held
            if marker:
                self.gap = self.position - newlines
                return self.take(len(marker))
            if self.ended:
                self.exhausted = True
                return ""
            yield

    def _find_token(self, marker: str) -> int:
        at = self._text.find(marker, self._at)
        while at >= 0 and self._tokens.get(self._base + at) != marker:
            at = self._text.find(marker, at + 1)
        return at
