"""Replacing flagged stretches of a text, so that any JSON in it stays valid."""

from collections import deque
from dataclasses import dataclass

from lastword.guard.json_tokens import JsonToken, JsonTokens, TokenKind

PLACEHOLDER = "[REDACTED]"


@dataclass
class _Stretch:
    start: int
    end: int
    needs_placeholder: bool = True
    """None has been written for it yet, within the current string."""


class Redactor:
    """It is given stretches in order of their starts, each before any of the text that it covers.

    JSON's own punctuation is never removed, unless a stretch covers that JSON from before its first
    bracket. So a stretch across several strings leaves a placeholder in each.
    """

    def __init__(self, *, is_json: bool, start: int = 0) -> None:
        """`start` is the position of the text's first character."""
        self.position = start
        """Where the text that has not been returned yet starts."""
        self.has_stretches = False
        self._origin = start
        self._tokens = JsonTokens(is_json=is_json)
        self._stretches: deque[_Stretch] = deque()

    def add(self, start: int, end: int) -> None:
        self.has_stretches = True
        if self._stretches and start < self._stretches[-1].end:
            self._stretches[-1].end = max(self._stretches[-1].end, end)
        else:
            self._stretches.append(_Stretch(start, end))

    def push(self, text: str, *, final: bool) -> str:
        """The text as it may be shown. A last number or escape waits, unless this is `final`."""
        shown = []
        for token in self._tokens.push(text, final=final):
            start, stretches = self.position, self._stretches
            self.position += len(token.text)
            while stretches and stretches[0].end <= start:
                stretches.popleft()
            is_touched = stretches and stretches[0].start < self.position
            shown.append(self._redacted(token, start) if is_touched else token.text)
        return "".join(shown)

    def _redacted(self, token: JsonToken, start: int) -> str:
        stretch = self._stretches[0]
        json_survives = token.opened_at < 0 or self._origin + token.opened_at < stretch.start
        if token.kind is TokenKind.SYNTAX and json_survives:
            stretch.needs_placeholder = True
            return token.text
        if token.kind is TokenKind.SCALAR and json_survives:
            stretch.needs_placeholder = False
            quote = "\\" * (2**token.depth - 1) + '"'
            return f"{quote}{PLACEHOLDER}{quote}"
        shown, at = [], start
        for stretch in self._stretches:
            if stretch.start >= self.position:
                break
            if token.kind is TokenKind.TEXT:
                shown.append(token.text[at - start : max(stretch.start, at) - start])
            if stretch.needs_placeholder:
                shown.append(PLACEHOLDER)
            stretch.needs_placeholder, at = False, stretch.end
        if token.kind is TokenKind.TEXT:
            shown.append(token.text[at - start :])
        return "".join(shown)
