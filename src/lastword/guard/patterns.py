"""Scanning for an operator's regex."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import re2

from lastword.core.errors import LastwordError
from lastword.core.events import Detection
from lastword.guard.detector import Context, found

_CONTEXT = 4
"""Characters kept before the held text, for lookbehinds."""


@dataclass(frozen=True)
class Family:
    kind: str
    patterns: Sequence["OperatorPattern"]
    hold: Callable[[str], int]
    """Where a match that could still begin or grow may start."""


class PatternScanner:
    """For patterns whose longest match is known."""

    def __init__(self, family: Family) -> None:
        self.settled = 0
        self._family = family
        self._text = ""
        self._base = 0
        self._resume = [0] * len(family.patterns)

    def push(self, text: str) -> list[Detection]:
        self._text += text
        return self._scan(self._family.hold(self._text))

    def close(self, *, cut: bool) -> list[Detection]:
        return self._scan(len(self._text))

    def _scan(self, hold: int) -> list[Detection]:
        family, text, base = self._family, self._text, self._base
        if base + hold <= self.settled:
            return []
        hits = []
        for index, pattern in enumerate(family.patterns):
            resume = max(self._resume[index], self.settled) - base
            for start, end in pattern.spans(text, resume):
                if start >= hold:
                    break
                hits.append((pattern.label, start, end))
                self._resume[index] = base + end
        drop = max(hold - _CONTEXT, 0)
        self._text, self._base, self.settled = text[drop:], base + drop, base + hold
        return [found(label, family.kind, base + a, base + b, text[a:b]) for label, a, b in hits]


class OperatorPattern:
    """RE2, so that no pattern can take more than linear time."""

    label = "regex"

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
        return [found(self.label, "regex", a, b, text[a:b]) for a, b in self.spans(text, 0)]

    async def judge(self, texts: Sequence[str], _: Context) -> list[list[Detection]]:
        return list(map(self.detections, texts))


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
