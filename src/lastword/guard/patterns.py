"""Scanning for patterns whose longest match is known, and for an operator's regex."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import re2

from lastword.core.errors import LastwordError
from lastword.core.events import Detection
from lastword.guard.detector import Context, found

_CONTEXT = 4
"""Characters kept before the held text, for lookbehinds."""


@dataclass(frozen=True)
class Pattern:
    label: str
    regex: re.Pattern[str]
    length: Callable[[str], int] = len
    """How much of a candidate is real, going by its checksum: 0 for none of it."""
    unfinished: re.Pattern[str] | None = None
    """Matches up to the end of a text that was cut just short of a whole one."""

    def spans(self, text: str, start: int) -> Iterator[tuple[int, int]]:
        while match := self.regex.search(text, start):
            if length := self.length(match[0]):
                yield match.start(), match.start() + length
            start = match.start() + (length or 1)


@dataclass(frozen=True)
class Family:
    kind: str
    patterns: Sequence[Any]
    hold: Callable[[str], int]
    """Where a match that could still begin or grow may start."""
    trigger: re.Pattern[str] | None = None
    """Every match holds this, so most text needs no other search."""


class PatternScanner:
    def __init__(self, family: Family) -> None:
        self.settled = 0
        self._family = family
        self._text = ""
        self._base = 0
        self._resume = [0] * len(family.patterns)

    def push(self, text: str) -> list[Detection]:
        self._text += text
        return self._scan(self._family.hold(self._text), cut=False)

    def close(self, *, cut: bool) -> list[Detection]:
        return self._scan(len(self._text), cut=cut)

    def _scan(self, hold: int, *, cut: bool) -> list[Detection]:
        family, text, base = self._family, self._text, self._base
        if base + hold <= self.settled:
            return []
        hits = []
        if not family.trigger or family.trigger.search(text):
            for index, pattern in enumerate(family.patterns):
                resume = max(self._resume[index], self.settled) - base
                for start, end in pattern.spans(text, resume):
                    if start >= hold:
                        break
                    hits.append((pattern.label, start, end))
                    self._resume[index] = base + (resume := end)
                if cut and pattern.unfinished and (rest := pattern.unfinished.search(text, resume)):
                    hits.append((pattern.label, *rest.span()))
        drop = max(hold - _CONTEXT, 0)
        self._text, self._base, self.settled = text[drop:], base + drop, base + hold
        return [found(label, family.kind, base + a, base + b, text[a:b]) for label, a, b in hits]


class OperatorPattern:
    """RE2, so that no pattern can take more than linear time."""

    label = "regex"
    unfinished = None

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
