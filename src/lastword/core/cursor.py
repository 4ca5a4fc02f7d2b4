"""Reading text that has not all arrived yet.

Each reading method is a generator that yields when it needs more text. So a parser built on them
reads as if it had the whole text, and cannot depend on how the text was cut:

    if (yield from cursor.accept("{")):  # Suspended until the next character has arrived.

Positions count characters from the start of all the text. Only the unread text is searched, and
what has been read is set aside in `_past`, from where `rewind` can bring it back. So the cost of a
push does not grow with the length of the text.
"""

import re
import sys
from collections.abc import Callable, Collection, Generator
from functools import lru_cache
from typing import TypeAlias, TypeVar

from lastword.core.matcher import Matcher
from lastword.core.syntax import ID, INDEX

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
"""Yields when it needs more text, and returns what it has read."""
Sink: TypeAlias = Callable[[str, int], None]
"""Takes a piece of text and the position at which it starts."""

NEWLINES = re.compile(r"\n*")
SPACE = re.compile(r"[ \t\r\n]*")

_SLOT_WORD = re.compile(r"[\w-]*")
_ANY_NUMBER = sys.maxsize
_matcher = lru_cache(maxsize=256)(Matcher)


class Cursor:
    def __init__(self, token_markers: Collection[str] = ()) -> None:
        """`token_markers` count only where they were pushed as a token, not where spelled out.

        So does a longer marker that holds one, such as `<|channel>thought`.
        """
        self.exhausted = False
        """A read has run into the end of the whole text."""
        self.marker_start = 0
        """Where the marker that `until` last found begins, with the newlines that it dropped."""
        self._is_closed = False
        self._token_markers = token_markers
        self._tokens: dict[int, str] = {}
        """The markers that were pushed as tokens, by their positions."""
        self._past: list[str] = []
        self._text = ""
        self._base = 0
        """The position of `_text`'s first character."""
        self._at = 0
        """The index in `_text` of the next character to read."""

    @property
    def position(self) -> int:
        return self._base + self._at

    @property
    def is_closed(self) -> bool:
        return self._is_closed

    def unread(self, most: int) -> str:
        """The next characters, of those that have arrived."""
        return self._text[self._at : self._at + most]

    def push(self, text: str, *, token: bool = False) -> None:
        if self._at:
            self._past.append(self._text[: self._at])
        self._base, self._text, self._at = self.position, self._text[self._at :], 0
        if token:
            self._tokens[self._base + len(self._text)] = text
        self._text += text

    def close(self) -> None:
        """No more text will come."""
        self._is_closed = True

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

    def has_marker_since(self, marker: str, position: int) -> tuple[bool, int]:
        """Whether a marker has come from a position on, and from where to ask the next time."""
        text = self.since(position)
        at = text.find(marker)
        while at >= 0 and not self._has_its_tokens(marker, position + at):
            at = text.find(marker, at + 1)
        return at >= 0, position + max(len(text) - len(marker) + 1, 0)

    def take(self, count: int) -> str:
        """Pass over characters that have arrived."""
        self._at += count
        return self._text[self._at - count : self._at]

    def skip_rest(self) -> None:
        self._at = len(self._text)

    def peek(self) -> Parser[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text):
            if self._is_closed:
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
            if character in (ID, INDEX):
                yield from self.skip(_SLOT_WORD)
                continue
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
            while len(self._text) - self._at < len(marker) and not self._is_closed:
                if not marker.startswith(self._text[self._at :]):
                    break
                yield
            if self._ends_within(marker, self._at):
                self.skip_rest()
                return True
            found = self._text.startswith(marker, self._at)
            found = found and self._has_its_tokens(marker, self.position)
        if found:
            self._at += len(marker)
        return found

    def until(self, markers: tuple[str, ...], sink: Sink) -> Parser[str]:
        """Send text to the sink up to a marker, and take and return that; or return "" at the end.

        Newlines just before a marker only separate it from the text, and are dropped.
        """
        return self._until(markers, sink, _ANY_NUMBER if markers else 0, is_value=False)

    def value_until(self, marker: str, sink: Sink, newlines: int) -> Parser[str]:
        """The same for a value, which must reach its marker, and has at most so many newlines dropped.

        If the text ends first, the value was cut, and what may have begun the marker is not sent.
        """
        return self._until((marker,), sink, newlines, is_value=True)

    def _until(
        self, markers: tuple[str, ...], sink: Sink, droppable: int, *, is_value: bool
    ) -> Parser[str]:
        spelled = _matcher(tuple(each for each in markers if each not in self._token_markers))
        as_tokens = [each for each in markers if each in self._token_markers]
        held_newlines = 0
        while True:
            is_flushing = self._is_closed and not is_value
            end, marker = self._find_spelled(spelled, final=is_flushing)
            if is_flushing and not marker and self._tokens:
                held, _ = self._find_spelled(spelled, final=False)
                end = held if any(self._ends_within(each, held) for each in markers) else end
            for candidate in as_tokens:
                if 0 <= (index := self._find_token(candidate)) <= end:
                    end, marker = index, candidate
            start = self.position - held_newlines
            piece = self.take(end - self._at)
            # Held newlines are only counted, so that a long run of them is not copied at each push.
            body = piece.rstrip("\n")
            trailing = len(piece) - len(body) if body else len(piece) + held_newlines
            marker_may_follow = bool(marker) or not is_flushing
            to_hold = min(trailing, droppable) if marker_may_follow else 0
            if (to_send := held_newlines + len(piece) - to_hold) > 0:
                sink(("\n" * held_newlines + piece)[:to_send], start)
            held_newlines = to_hold
            if marker:
                self.marker_start = self.position - held_newlines
                return self.take(len(marker))
            if self._is_closed:
                self.exhausted = True
                if is_flushing:
                    self.skip_rest()
                return ""
            yield

    def _find_spelled(self, matcher: Matcher, *, final: bool) -> tuple[int, str | None]:
        at, marker = matcher.find(self._text, self._at, final=final)
        while marker and not self._has_its_tokens(marker, self._base + at):
            at, marker = matcher.find(self._text, at + 1, final=final)
        return at, marker

    def _has_its_tokens(self, marker: str, position: int) -> bool:
        """Whether each token that a marker holds came as that token."""
        return all(
            self._tokens.get(position + marker.index(token)) == token
            for token in self._token_markers
            if token in marker
        )

    def _ends_within(self, marker: str, at: int) -> bool:
        """Whether all the text ends part of the way through a marker, after one of its tokens."""
        if not self._is_closed or len(self._text) - at >= len(marker):
            return False
        rest, position = self._text[at:], self._base + at
        has_token = any(position + offset in self._tokens for offset in range(len(rest)))
        return has_token and marker.startswith(rest)

    def _find_token(self, marker: str) -> int:
        at = self._text.find(marker, self._at)
        while at >= 0 and self._tokens.get(self._base + at) != marker:
            at = self._text.find(marker, at + 1)
        return at
