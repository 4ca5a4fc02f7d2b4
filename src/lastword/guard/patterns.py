"""Scanning for an operator's regex."""

from collections.abc import Iterator, Sequence

import re2

from lastword.core.errors import LastwordError
from lastword.core.events import Detection
from lastword.guard.detector import Context, found

_CONTEXT = 4
"""Characters kept before the held text, for lookbehinds."""


class OperatorPattern:
    """RE2, so that no pattern can take more than linear time."""

    def __init__(self, source: str, key: str) -> None:
        options = re2.Options()
        options.log_errors = False
        try:
            self._regex = re2.compile(source, options)
        except re2.error as error:
            raise LastwordError(f"in the settings, {key} is not an RE2 pattern: {error}") from None

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        return (m.span() for m in self._regex.finditer(text, start) if m.end() > m.start())

    def detections(self, text: str) -> list[Detection]:
        return [found("regex", "regex", a, b, text[a:b]) for a, b in self.spans(text, 0)]

    async def judge(self, texts: Sequence[str], _: Context) -> list[list[Detection]]:
        return list(map(self.detections, texts))


class BoundedScanner:
    """For a pattern whose matches are said to have `longest` characters at most.

    Only that much is held back. A match that proves longer is still followed to its end.
    """

    def __init__(self, pattern: OperatorPattern, longest: int) -> None:
        self.settled = 0
        self._pattern = pattern
        self._longest = longest
        self._text = ""
        self._base = 0
        """The position of `_text`'s first character."""
        self._resume = 0
        """The end of the last match, which may lie past what is settled."""
        self._wait_for = 0
        """The length of `_text` before which a growing match is not searched again."""

    def push(self, text: str) -> list[Detection]:
        self._text += text
        return (
            self._scan(len(self._text) - self._longest) if len(self._text) >= self._wait_for else []
        )

    def close(self, *, cut: bool) -> list[Detection]:
        return self._scan(len(self._text))

    def _scan(self, hold: int) -> list[Detection]:
        text, base, hits = self._text, self._base, []
        if base + hold <= self.settled:
            return []
        self._wait_for = 0
        for start, end in self._pattern.spans(text, max(self._resume, self.settled) - base):
            if start >= hold:
                break
            if end - start > self._longest and end > hold:
                hold, self._wait_for = start, 2 * (len(text) - start)
                break
            hits.append(found("regex", "regex", base + start, base + end, text[start:end]))
            self._resume = base + end
        drop = max(hold - _CONTEXT, 0)
        self._text, self._base, self.settled = text[drop:], base + drop, base + hold
        return hits


class WholeScanner:
    """For a pattern with no known bound: nothing is settled before the end."""

    def __init__(self, pattern: OperatorPattern) -> None:
        self.settled = 0
        self._pattern = pattern
        self._pieces: list[str] = []

    def push(self, text: str) -> list[Detection]:
        self._pieces.append(text)
        return []

    def close(self, *, cut: bool) -> list[Detection]:
        text = "".join(self._pieces)
        self.settled = len(text)
        return self._pattern.detections(text)
